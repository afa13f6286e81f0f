from pathlib import Path

import pytest

from bundles.metrics.score_table import read_score_table
from bundles.utils.errors import InputError

CSV_TEXT = """case,class,dice,hd95,group,trained_on
Müller,liver,0.875,12.5,Müller,False
Müller,spleen,,,Müller,False
'=b,liver,1e-05,0.0,b,False
c,liver,1.0,0.0,c,True
"""
SEMICOLON_TEXT = CSV_TEXT.replace(",", ";").replace(".", ",")
EXPECTED_SCORES = {("Müller", "liver"): (0.875, 12.5), ("Müller", "spleen"): (None, None), ("=b", "liver"): (1e-5, 0)}
SPREADSHEET_VARIANTS = {
    "original": CSV_TEXT,
    "byte_order_mark": "\ufeff" + CSV_TEXT,
    "crlf": CSV_TEXT.replace("\n", "\r\n"),
    "cr": CSV_TEXT.replace("\n", "\r"),
    "uppercase_booleans": CSV_TEXT.replace("False", "FALSE").replace("True", "TRUE"),
    "numeric_booleans": CSV_TEXT.replace("False", "0").replace("True", "1"),
    "semicolons": SEMICOLON_TEXT,
    "tabs": CSV_TEXT.replace(",", "\t"),
    "quoted_decimal_commas": "\n".join('"' + line.replace(";", '","') + '"' for line in SEMICOLON_TEXT.splitlines()),
    "separator_line": "sep=;\n" + SEMICOLON_TEXT,
    "blank_rows": CSV_TEXT + ",,,,,\n\n",
    "total_row": CSV_TEXT + "Mean,,0.9,4,,\n",
    "capitalized_class": CSV_TEXT.replace("liver", "Liver", 1),
    "repeated_rows": CSV_TEXT + CSV_TEXT,
    "unescaped_formula": CSV_TEXT.replace("'=", "="),
}


def read_text_as_table(text, encoding="utf-8"):
    path = Path("scores.csv")
    path.write_bytes(text.encode(encoding))
    return read_score_table(path, ["dice", "hd95"], ["liver", "spleen", "left kidney"])


@pytest.mark.parametrize("variant", SPREADSHEET_VARIANTS)
def test_spreadsheet_variant_gives_original_scores(variant):
    table = read_text_as_table(SPREADSHEET_VARIANTS[variant])

    assert {key: (row["dice"], row["hd95"]) for key, row in table.items()} == EXPECTED_SCORES


@pytest.mark.parametrize(
    ("original", "replacement", "expected_message"),
    [
        ("0.875", "#DIV/0!", r"'#DIV/0!' for a score in line 2 \(column dice\)"),
        ("liver", "liver (checked)", "class 'liver .checked.' in line 2, expected one of liver, spleen"),
        ("spleen", "liver", "second row for liver of 'Müller' in line 3"),
        ("0.875", "nan", "'nan' for a score"),
        ("0.875", "875", "'875' .* expected a number from 0 to 1"),
        ("12.5", "-1", "'-1' .* expected a nonnegative number"),
        ("12.5", '"1,250"', "Use one decimal separator"),
        ("True", "WAHR", "'WAHR' for trained_on in line 5"),
        ("hd95", "distance", "lacks the columns hd95"),
    ],
)
def test_invalid_cell_is_named(original, replacement, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_text_as_table(CSV_TEXT.replace(original, replacement))


def test_no_break_space_in_name_is_read_as_space():
    table = read_text_as_table(CSV_TEXT.replace("spleen", "left\N{NO-BREAK SPACE}kidney"))

    assert ("Müller", "left kidney") in table


@pytest.mark.parametrize("cell", ["70", "70.0", "70,00"])
def test_label_size_is_read_without_decimals(cell):
    table = read_text_as_table(f"case;class;dice;hd95;group;trained_on;true_size\na;liver;1;0;a;False;{cell}")

    assert table["a", "liver"]["true_size"] == "70"


def test_legacy_encoding_is_rejected():
    with pytest.raises(InputError, match="CSV UTF-8"):
        read_text_as_table(CSV_TEXT, "cp1252")

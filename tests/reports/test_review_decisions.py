"""How `review.csv` fills the column `review_decision`."""

import csv
import io
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundles.reports.review_decisions import ReviewRow, read_review_rows
from bundles.utils.files import write_csv
from tests.utils.output_directories import (
    erase_half_of_mask,
    read_cases,
    read_review_cases,
    run_segment,
    save_2d_inputs,
)
from tests.utils.phantoms import create_2d_phantom, save_image

NAMES = ("007", "Größe", "undecided")


@pytest.fixture(scope="module")
def segmented_directory(tiny_bundles, tmp_path_factory):
    directory = tmp_path_factory.mktemp("segmented")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        save_2d_inputs(*NAMES)
        run_segment(tiny_bundles["busi"])
    return directory


@pytest.fixture
def rows(segmented_directory):
    """Copy the segmented cases to the working directory, and return review rows for two of them."""
    shutil.copytree(segmented_directory, ".", dirs_exist_ok=True)
    cases = read_review_cases()
    return [
        ReviewRow("007", "fm_unet_busi", "accept", "", cases["007"]["digest"]),
        ReviewRow("Größe", "fm_unet_busi", "reject", "zu groß; a, b\nc", cases["Größe"]["digest"]),
    ]


def save_review_rows(rows, delimiter=",", encoding="utf-8-sig", first_line=""):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([ReviewRow._fields, *rows])
    Path("out/review.csv").write_bytes((first_line + text.getvalue()).encode(encoding))


def read_decisions():
    return [read_cases()[name]["review_decision"] for name in NAMES]


@pytest.mark.parametrize("dialect", [(",", "utf-8"), (";", "cp1252"), ("\t", "utf-8"), (";", "utf-8-sig", "sep=;\r\n")])
def test_file_saved_by_spreadsheet_fills_decisions(dialect, rows, tiny_bundles):
    save_review_rows([rows[1], ReviewRow(*[""] * 5), rows[0]._replace(case="7", decision="Accepted ")], *dialect)

    run_segment(tiny_bundles["busi"])

    assert read_decisions() == ["accept", "reject", ""]


@pytest.mark.parametrize("input_path", ["in", "in/undecided.png"])
def test_decision_lapses_when_mask_changes(input_path, rows, tiny_bundles, capsys):
    save_review_rows(rows)
    erase_half_of_mask("out/007_seg.png")

    run_segment(tiny_bundles["busi"], input_path)

    assert read_decisions() == ["", "reject", ""]
    assert "need another review: 007." in "".join(capsys.readouterr())


def test_decision_survives_identical_mask_from_other_options(rows, tiny_bundles):
    save_review_rows(rows)

    run_segment(tiny_bundles["busi"], "in", "--tta")

    assert read_decisions() == ["accept", "reject", ""]


def test_decision_does_not_apply_to_rejected_image_of_same_name(rows, tiny_bundles):
    save_review_rows(rows)
    save_image("in/007.png", create_2d_phantom(9)[0])

    run_segment(tiny_bundles["busi"], expected_status=1)

    assert read_decisions() == ["", "reject", ""]


def test_unknown_or_contradictory_decisions_are_reported(rows, tiny_bundles, capsys):
    save_review_rows([rows[0]._replace(decision="maybe"), rows[1], rows[1]._replace(decision="accept")])

    run_segment(tiny_bundles["busi"])

    assert read_decisions() == ["", "", ""]
    assert "007 (maybe), Größe (accept and reject)" in "".join(capsys.readouterr())


@pytest.mark.parametrize("content", [b"", b"case,decision\n007,accept\n", b"PK\3\4\0\xff"])
def test_file_without_expected_columns_is_reported(content, rows, tiny_bundles, capsys):
    Path("out/review.csv").write_bytes(content)

    run_segment(tiny_bundles["busi"])

    assert "review.csv: lacks the columns" in "".join(capsys.readouterr())
    assert Path("out/review.csv").read_bytes() == content


@given(st.text('=+-@ ,;\t"\n\ré胸a'))
def test_comment_survives_round_trip(comment):
    row = ReviewRow("a", "bundle", "accept", comment, "sha256:0")
    write_csv(Path("review.csv"), [row._asdict()])

    assert read_review_rows(Path("review.csv")) == [row._replace(comment=comment.strip())]

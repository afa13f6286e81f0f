"""The records of an output directory after moved masks, edited tables and damaged files."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.utils.output_directories import list_backups, read_cases, read_table, run_segment, save_2d_inputs
from tests.utils.phantoms import create_2d_phantom, create_ct_phantom, load_array, save_image

NO_PREVIEWS = ("--previews", False)


def test_rows_of_moved_masks_are_reported_with_backup_of_tables(tiny_bundles, capsys):
    save_2d_inputs("a", "b")
    run_segment(tiny_bundles["busi"])
    rows = read_table("measurements.csv")
    shutil.move("out/a_seg.png", "a_seg.png")

    for _ in range(2):
        run_segment(tiny_bundles["busi"], "in/b.png")

    assert "".join(capsys.readouterr()).count("their masks were moved or deleted: a.") == 1
    assert list(read_cases()) == ["b"]
    assert read_table("measurements-earlier.csv") == rows
    assert list_backups() == ["cases-earlier.csv", "measurements-earlier.csv"]


def test_added_repeated_or_corrected_cases_cause_no_backup(tiny_bundles):
    save_2d_inputs("a", "=1", "007", "line\nbreak", "not utf-8 \udcff")
    run_segment(tiny_bundles["busi"])
    run_segment(tiny_bundles["synapse"], save_image("ct.nii.gz", create_ct_phantom()[0]))
    save_image("out/a_seg.png", create_2d_phantom(5)[1][::2].repeat(2, 0) * 255)
    run_segment(tiny_bundles["busi"], "in", "--skip_finished", False)

    assert len(read_cases()) == 6
    assert list_backups() == []


@pytest.mark.parametrize(("delimiter", "encoding"), [(";", "cp1252"), (",", "utf-8-sig"), ("\t", "utf-16")])
def test_table_saved_by_spreadsheet_is_regenerated_with_backup(delimiter, encoding, tiny_bundles):
    save_2d_inputs("007", "Größe", "=1")
    run_segment(tiny_bundles["busi"])
    rows = read_table("measurements.csv")
    path = Path("out/measurements.csv")
    edited_content = path.read_text("utf-8-sig").replace("007", "7").replace(",", delimiter).encode(encoding)
    path.write_bytes(edited_content)

    run_segment(tiny_bundles["busi"], save_image("new.png", create_2d_phantom(3)[0]))

    assert [row for row in read_table("measurements.csv") if row["case"] != "new"] == rows
    assert Path("out/measurements-earlier.csv").read_bytes() == edited_content


@pytest.fixture(scope="module")
def corrected_directory(tiny_bundles, tmp_path_factory):
    """A directory with `in` and `out`, in which one of two masks was edited after it was measured."""
    directory = tmp_path_factory.mktemp("corrected")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        save_2d_inputs("corrected", "unmodified")
        run_segment(tiny_bundles["busi"], "in", *NO_PREVIEWS)
        save_image("out/corrected_seg.png", np.pad(np.full((4, 4), 255, np.uint8), 30))
        Path("out/.medseg/unsegmented.json").write_text("[]")
    return directory


@pytest.mark.parametrize("content", [b"", b'{"case": "a", "st', b"\0\xff\xfe", b'{"cases.csv": 1}', b"[1]", None])
@pytest.mark.parametrize("pattern", ["case-*.json", "tables.json", "*.json"])
def test_damaged_records_lose_neither_rows_nor_corrections(pattern, content, corrected_directory, tiny_bundles):
    shutil.copytree(corrected_directory, ".", dirs_exist_ok=True)
    expected_area = read_cases()["unmodified"]["lesion_area_pixels"]
    correction = load_array("out/corrected_seg.png")
    for path in Path("out/.medseg").glob(pattern):
        if content is None:
            path.unlink()
        else:
            path.write_bytes(content)

    run_segment(tiny_bundles["busi"], "in/corrected.png", "--skip_finished", False, *NO_PREVIEWS)

    cases = read_cases()
    assert np.array_equal(load_array("out/corrected_seg.png"), correction)
    assert (cases["corrected"]["status"], cases["corrected"]["lesion_area_pixels"]) == ("corrected", "16")
    assert cases["unmodified"]["lesion_area_pixels"] == expected_area
    assert not list(Path("out").glob("*-2.*"))


def test_rebuilt_record_has_no_value_for_changed_mask(tiny_bundles):
    save_2d_inputs("a")
    run_segment(tiny_bundles["busi"])
    save_image("out/a_seg.png", np.zeros((64, 64), np.uint8))
    next(Path("out/.medseg").glob("case-*.json")).write_bytes(b"")

    run_segment(tiny_bundles["busi"], save_image("b.png", create_2d_phantom(1)[0]))

    assert (read_cases()["a"]["status"], read_cases()["a"]["lesion_area_pixels"]) == ("changed", "")


def test_corrected_mask_without_record_or_table_is_preserved(tiny_bundles):
    save_2d_inputs("a")
    run_segment(tiny_bundles["busi"])
    content = save_image("out/a_seg.png", np.zeros((64, 64), np.uint8)).read_bytes()
    next(Path("out/.medseg").glob("case-*.json")).write_bytes(b"")
    Path("out/measurements.csv").unlink()

    run_segment(tiny_bundles["busi"])

    assert Path("out/a_seg.png").read_bytes() == content


def test_segment_removes_stale_partial_files(tiny_bundles):
    save_2d_inputs("site/a")
    run_segment(tiny_bundles["busi"])
    for directory in ("out", "out/site", "out/.medseg"):
        Path(directory, f".{'0' * 32}.partial").touch()

    run_segment(tiny_bundles["busi"])

    assert not list(Path("out").rglob("*.partial"))

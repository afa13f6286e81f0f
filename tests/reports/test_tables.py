"""The tables of an output directory, written from records without running a network."""

import csv
import errno
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bundles.metrics.measurements import measure_structures
from bundles.reports.manifest import CaseRecord, Manifest, UnsegmentedCase, compute_file_digest
from bundles.reports.table_contents import BundleSchema
from bundles.reports.tables import recover_records, write_tables
from bundles.utils.errors import UserError
from tests.utils.measurement_phantoms import (
    CT_SETTINGS,
    HEART_CLASSES,
    ORGAN_CLASSES,
    create_cine_mask,
    create_ct_image,
    create_heart_mask,
    create_trunk,
    measure_heart,
)

CT_COLUMNS = [
    *("case", "bundle", "status", "confidence", "flags", "review_decision"),
    *("voxel_size_x_mm", "voxel_size_y_mm", "voxel_size_z_mm"),
    *("liver_volume_ml", "liver_volume_in_view_ml", "liver_mean_hu", "liver_sd_hu"),
    *("spleen_volume_ml", "spleen_volume_in_view_ml", "spleen_mean_hu", "spleen_sd_hu"),
    *("liver_confidence", "spleen_confidence", "note", "mask", "model"),
]


@pytest.fixture
def manifest():
    Path("out").mkdir()
    return Manifest(Path("out"))


def add_record(manifest, case, rows, classes, **fields):
    mask_path = manifest.output_dir / f"{case}_seg.nii.gz"
    mask_path.write_bytes(b"mask")
    defaults = {"model": "0123456789ab", "directory_digest": "input", "shape": (1, 1, 1)}
    digest = compute_file_digest(mask_path)
    record = CaseRecord(case, case, "bundle", classes[1:], mask_path.name, digest, rows=rows, **defaults | fields)
    manifest.write_record(record)


def add_ct(manifest, case="ct", slices=np.s_[:], has_spacing=True):
    array, mask = create_trunk()
    array[mask == 1] = -20
    image = replace(create_ct_image(array[..., slices], np.float32(3.9)), has_spacing=has_spacing)
    add_record(manifest, case, measure_structures(mask[..., slices], image, ORGAN_CLASSES, CT_SETTINGS), ORGAN_CLASSES)


def add_heart(manifest, case, contraction, **fields):
    add_record(manifest, case, measure_heart(create_heart_mask(contraction)), HEART_CLASSES, **fields)


def read_table(name="cases.csv"):
    with Path("out", name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "options",
    [{}, {"slices": np.s_[:15]}, {"slices": np.s_[:5]}, {"slices": np.s_[12:13]}, {"has_spacing": False}],
    ids=["complete", "truncated", "no_organs", "single_slice", "no_spacing"],
)
def test_case_columns_do_not_depend_on_cohort(options, manifest):
    add_ct(manifest, **options)
    write_tables(manifest)
    assert list(read_table()[0]) == CT_COLUMNS


def test_case_columns_are_complete_without_segmented_case(manifest):
    manifest.update_unsegmented("bundle", ["ct"], [UnsegmentedCase("ct", "bundle", "refused", "Truncated.")])
    write_tables(manifest, bundle_schemas={"bundle": BundleSchema(("liver", "spleen"), "ct")})
    assert list(read_table()[0]) == CT_COLUMNS


def test_case_row_has_rounded_values(manifest):
    add_ct(manifest)
    write_tables(manifest)
    expected = {"liver_volume_ml": "59.32", "liver_mean_hu": "-20.0", "voxel_size_z_mm": "3.9", "model": "0123456789ab"}
    assert read_table()[0].items() >= expected.items()


def test_case_without_spacing_has_note(manifest):
    add_ct(manifest, has_spacing=False)
    write_tables(manifest)
    assert "in voxels" in read_table()[0]["note"]


def test_negative_value_of_rebuilt_record_stays_numeric(manifest):
    row = {"structure": "liver", "frame": "", "measure": "mean", "value": "-20.5", "unit": "HU", "flag": "", "note": ""}
    add_record(manifest, "ct", [row], ORGAN_CLASSES)
    write_tables(manifest)
    assert read_table()[0]["liver_mean_hu"] == "-20.5"


@pytest.mark.parametrize("name", ["cases.csv", "measurements.csv", "patients.csv"])
def test_table_is_safe_for_spreadsheets(name, manifest):
    add_heart(manifest, "=Größe", 0)
    write_tables(manifest)
    content = Path("out", name).read_bytes()
    assert content.startswith(b"\xef\xbb\xbf")
    assert content.splitlines()[1].startswith("'=Größe,".encode())


def test_review_decision_applies_only_to_measured_mask(manifest):
    for case in ("accepted", "changed", "pending"):
        add_ct(manifest, case)
    Path("out/changed_seg.nii.gz").write_bytes(b"edited")
    write_tables(manifest, review_decisions={("accepted", "bundle"): "accept", ("changed", "bundle"): "accept"})
    assert [row["review_decision"] for row in read_table()] == ["accept", "", ""]


def test_patient_table_has_one_row_per_heart(manifest):
    add_record(manifest, "cine", measure_heart(create_cine_mask(20)), HEART_CLASSES)
    add_heart(manifest, "pair_frame01", 1, confidence=0.7)
    add_heart(manifest, "pair_frame09", 0, confidence=0.9)
    add_heart(manifest, "single_ED", 0)
    for index in range(3):
        add_heart(manifest, f"triple_frame0{index}", index / 2)
    stroke_ml = 0.04 * (np.sum(create_heart_mask(0) == 3) - np.sum(create_heart_mask(1) == 3))

    write_tables(manifest)

    rows = read_table("patients.csv")
    assert [row["patient"] for row in rows] == ["cine", "pair", "single", "triple"]
    cine, pair, single, triple = rows
    assert [row["left_ventricle_stroke_volume_ml"] for row in rows] == [f"{stroke_ml:.4g}"] * 2 + [""] * 2
    assert (cine["end_diastolic_frame"], cine["end_systolic_frame"]) == ("1", "8")
    assert (pair["cases"], pair["confidence"]) == ("pair_frame09;pair_frame01", "0.7")
    assert "only one phase" in single["note"]
    assert "more than two files" in triple["note"]


def test_unpaired_hearts_with_one_name_have_distinct_rows(manifest):
    add_heart(manifest, "heart_ED", 0)
    add_heart(manifest, "heart_ES", 1, directory_digest="other")
    write_tables(manifest)
    assert [row["patient"] for row in read_table("patients.csv")] == ["heart_ED", "heart_ES"]


def test_rebuilt_pair_has_each_measure_once(manifest):
    add_heart(manifest, "heart_ED", 0)
    add_heart(manifest, "heart_ES", 1)
    write_tables(manifest)
    expected = [row["measure"] for row in read_table("measurements.csv")]
    for path in manifest.directory.glob("case-*.json"):
        path.unlink()

    recover_records(manifest)
    rebuilt_records = manifest.list_records()
    for record in rebuilt_records:  # the placeholder masks have no provenance tag, so they count as changed
        manifest.write_record(replace(record, mask_digest=compute_file_digest(Path("out", record.mask)), shape=(1,)))
    write_tables(manifest)

    assert [row["measure"] for row in read_table("measurements.csv")] == expected


@pytest.mark.parametrize("has_heart", [False, True])
def test_custom_patient_file_is_preserved(has_heart, manifest):
    add_ct(manifest)
    write_tables(manifest)
    Path("out/patients.csv").write_text("patient,age\n")
    if has_heart:
        add_heart(manifest, "heart", 0)

    write_tables(manifest)

    assert Path("out/patients.csv").read_text() == "patient,age\n"
    assert Path("out/patients-2.csv").exists() == has_heart


def write_tables_with_open_file(manifest, monkeypatch, name, **options):
    """Call `write_tables` while the file `name` can be neither replaced nor renamed, as while Excel has it open."""

    def wrap_move(move_file):
        def move_unless_open(source, target):
            if name in (source.name, target.name):
                raise PermissionError(errno.EACCES, "Access is denied")
            return move_file(source, target)

        return move_unless_open

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", wrap_move(Path.replace))
        patch.setattr(Path, "rename", wrap_move(Path.rename))
        with pytest.raises(UserError, match=f"{name}.*close it and run"):
            write_tables(manifest, **options)


@pytest.mark.parametrize("keep_backup", [False, True])
def test_open_table_does_not_block_other_files(keep_backup, manifest, monkeypatch):
    add_ct(manifest, "first")
    write_tables(manifest)
    add_ct(manifest, "second")

    write_tables_with_open_file(manifest, monkeypatch, "measurements.csv", keep_backup=keep_backup)

    assert [row["case"] for row in read_table()] == ["first", "second"]
    assert "second" in Path("out/review.html").read_text("utf-8")


@pytest.mark.parametrize("keep_backup", [False, True])
def test_open_table_is_completed_by_next_run(keep_backup, manifest, monkeypatch):
    add_ct(manifest, "first")
    write_tables(manifest)
    add_ct(manifest, "second")
    write_tables_with_open_file(manifest, monkeypatch, "cases.csv", keep_backup=keep_backup)

    write_tables(manifest)

    assert [row["case"] for row in read_table()] == ["first", "second"]
    assert Path("out/cases-earlier.csv").exists() == keep_backup

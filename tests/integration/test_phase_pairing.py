"""Which end-diastolic and end-systolic files `medseg segment` pairs for an ejection fraction."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.utils.output_directories import HEART_AFFINE, list_backups, read_cases, run_segment, save_heart_phase
from tests.utils.phantoms import create_2d_phantom, create_heart_label, save_image

EJECTION_FRACTION = "left_ventricle_ejection_fraction_percent"
EXPECTED_FRACTION = pytest.approx(
    100 * (1 - np.sum(create_heart_label(8) == 3) / np.sum(create_heart_label(11) == 3)), rel=1e-3
)
FIELDS_OF_0_3_0 = (
    *("case", "stem", "bundle", "structures", "mask", "mask_digest", "image_digests", "corrected", "rows"),
    *("confidence", "caveats", "extras", "format_version"),
)


def read_ejection_fractions():
    return {case: float(row[EJECTION_FRACTION]) for case, row in read_cases().items() if row.get(EJECTION_FRACTION)}


def downgrade_records():
    """Remove the fields that version 0.3.0 did not store."""
    for path in Path("out/.medseg").glob("case-*.json"):
        fields = json.loads(path.read_text())
        path.write_text(json.dumps({key: fields[key] for key in FIELDS_OF_0_3_0}))


@pytest.mark.parametrize("prefix", ["", "cine_"])
def test_phases_from_two_directories_are_not_paired(prefix, tiny_bundles):
    run_segment(tiny_bundles["acdc"], save_heart_phase(f"Smith/{prefix}frame01.nii.gz", 11))
    run_segment(tiny_bundles["acdc"], save_heart_phase(f"Jones/{prefix}frame10.nii.gz", 8))

    assert read_ejection_fractions() == {}
    assert "same input directory" in read_cases()[f"{prefix}frame01"]["note"]
    assert not any(b"Smith" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())


def test_phases_from_one_directory_are_paired_across_runs(tiny_bundles):
    run_segment(tiny_bundles["acdc"], save_heart_phase("a/frame01.nii.gz", 11))
    run_segment(tiny_bundles["acdc"], save_heart_phase("b/frame05.nii.gz", 6))
    run_segment(tiny_bundles["acdc"], save_heart_phase("a/frame10.nii.gz", 8).absolute())

    assert read_ejection_fractions() == {"frame01": EXPECTED_FRACTION}
    assert "frame10" in read_cases()["frame01"]["note"]
    assert list_backups() == []


def test_pair_needs_exactly_two_phases_on_one_grid(tiny_bundles):
    shifted_affine = HEART_AFFINE.copy()
    shifted_affine[0, 3] = 20
    for name in ("pair", "shifted", "cropped", "three", "single"):
        save_heart_phase(f"in/{name}_frame01.nii.gz", 11)
    for name in ("pair", "three", "unrelated"):
        save_heart_phase(f"in/{name}_frame10.nii.gz", 8)
    save_heart_phase("in/shifted_frame10.nii.gz", 8, shifted_affine)
    save_image("in/cropped_frame10.nii.gz", create_heart_label(8)[:, 2:] * 60, HEART_AFFINE)
    save_heart_phase("in/three_frame05.nii.gz", 9)

    run_segment(tiny_bundles["acdc"], "in", "--previews", False)

    assert read_ejection_fractions() == {"pair_frame01": EXPECTED_FRACTION}
    assert "more than two files" in read_cases()["three_frame01"]["note"]


def test_truncated_pair_has_no_volume_in_either_phase(tiny_bundles, monkeypatch):
    monkeypatch.setattr("bundles.metrics.cardiac.is_pair_truncated", lambda *_: True)
    save_heart_phase("in/frame01.nii.gz", 11)
    save_heart_phase("in/frame10.nii.gz", 8)

    run_segment(tiny_bundles["acdc"])

    rows = read_cases().values()
    assert [row["left_ventricle_volume_ml"] for row in rows] == ["", ""]
    assert all(row["left_ventricle_volume_in_view_ml"] for row in rows)
    assert all(row["flags"] for row in rows)


def test_records_without_directory_are_paired_by_patient_name_on_one_grid(tiny_bundles):
    for prefix, affine in {"": HEART_AFFINE, "p1_": HEART_AFFINE, "p2_": np.diag([2.0, 2, 9, 1])}.items():
        save_heart_phase(f"in/{prefix}frame01.nii.gz", 11)
        save_heart_phase(f"in/{prefix}frame10.nii.gz", 8, affine)
    run_segment(tiny_bundles["acdc"], "in", "--previews", False)
    downgrade_records()

    run_segment(tiny_bundles["busi"], save_image("other.png", create_2d_phantom()[0]))

    assert read_ejection_fractions() == {"p1_frame01": EXPECTED_FRACTION}
    assert "assumed to come from one input directory" in read_cases()["p1_frame01"]["note"]
    assert list_backups() == ["cases-earlier.csv", "measurements-earlier.csv", "patients-earlier.csv"]

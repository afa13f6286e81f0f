"""`medseg segment` on the end-diastolic and end-systolic frames of a heart."""

import numpy as np
import pytest

from tests.utils.output_capture import capture_in_directory
from tests.utils.output_directories import HEART_AFFINE, read_table, run_segment, save_heart_phase
from tests.utils.phantoms import create_heart_label, load_array, save_image

PHASE_NAMES = [("p1_frame01", "p1_frame12"), ("p1/ED", "p1/ES"), ("p1_frame09", "p1_frame02")]


def read_ejection_fractions():
    return {row["case"]: row["left_ventricle_ejection_fraction_percent"] for row in read_table("cases.csv")}


def segment_phases(bundle_root, phase_names):
    """Segment two phases of one patient, and a single frame of another."""
    for name, radius in zip([*phase_names, "p2_frame01"], (11, 8, 10), strict=True):
        save_heart_phase(f"in/{name}.nii.gz", radius)
    run_segment(bundle_root)


@pytest.mark.parametrize("phase_names", PHASE_NAMES)
def test_phase_pair_gives_ejection_fraction(phase_names, tiny_bundles):
    segment_phases(tiny_bundles["acdc"], phase_names)

    diastolic_count, systolic_count = (np.sum(create_heart_label(radius) == 3) for radius in (11, 8))
    fractions = read_ejection_fractions()
    expected_fraction = 100 * (1 - systolic_count / diastolic_count)
    assert float(fractions.pop(phase_names[0])) == pytest.approx(expected_fraction, abs=0.01)
    assert not any(fractions.values())
    assert sum(row["measure"] == "ejection fraction" for row in read_table("measurements.csv")) == 2


@pytest.mark.parametrize("phase_names", PHASE_NAMES[:2])
def test_edited_phase_mask_clears_stale_ejection_fraction(phase_names, tiny_bundles):
    segment_phases(tiny_bundles["acdc"], phase_names)
    save_image(f"out/{phase_names[1]}_seg.nii.gz", create_heart_label(5), HEART_AFFINE)

    run_segment(tiny_bundles["acdc"], "in/p2_frame01.nii.gz")

    assert not any(read_ejection_fractions().values())


@pytest.fixture(scope="module")
def cine_previews(tiny_bundles, tmp_path_factory):
    """The previews of a cine, and of the same cine with its slice order reversed."""
    cine = np.stack([create_heart_label(radius) for radius in (11, 10, 8, 9.5)], -1) * 60
    with capture_in_directory(tmp_path_factory.mktemp("cine")):
        save_image("in/a.nii.gz", cine, HEART_AFFINE)
        save_image("in/reversed.nii.gz", cine[:, :, ::-1], HEART_AFFINE)
        run_segment(tiny_bundles["acdc"])
        return load_array("out/a_preview.png"), load_array("out/reversed_preview.png")


def test_cine_preview_is_independent_of_slice_order(cine_previews):
    np.testing.assert_array_equal(*cine_previews)


def test_cine_preview_shows_both_phases_from_base_to_apex(cine_previews):
    is_cavity = cine_previews[0][:256, :1152, 2] > 235
    panels = is_cavity.reshape(2, 128, 9, 128)[:, 20:]  # two rows of nine panels, without their captions
    diastolic_areas, systolic_areas = panels.sum((1, 3))

    assert (diastolic_areas[:8] > systolic_areas[:8]).all()
    assert diastolic_areas[0] > diastolic_areas[4] > diastolic_areas[8]

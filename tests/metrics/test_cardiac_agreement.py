"""True and predicted cardiac function from the rows of an evaluation."""

import pytest

from bundles.metrics.cardiac_agreement import build_cardiac_function_rows, compute_cardiac_agreement

DIASTOLE = {"case": "a_ED", "class": "left ventricle", "true_size": 100, "predicted_size": 90, "voxel_ml": 0.02}
SYSTOLE = DIASTOLE | {"case": "a_ES", "true_size": 40, "predicted_size": 45}


@pytest.mark.parametrize(
    ("overrides", "is_one_heart"),
    [({}, True), ({"voxel_ml": 0.03}, False), ({"case": "a/ES"}, False), ({"site": "other"}, False)],
)
def test_agreement_pairs_only_cases_of_one_origin(overrides, is_one_heart):
    measures = {result["measure"] for result in compute_cardiac_agreement([DIASTOLE, SYSTOLE | overrides])}
    assert ("left ventricle ejection fraction" in measures) == is_one_heart


def test_function_row_matches_known_volumes():
    myocardium_rows = [row | {"class": "myocardium"} for row in (SYSTOLE, DIASTOLE)]
    assert build_cardiac_function_rows([SYSTOLE, DIASTOLE, *myocardium_rows]) == [
        {
            "patient": "a",
            "site": None,
            "true_left_ventricle_end_diastolic_volume_ml": 2.0,
            "predicted_left_ventricle_end_diastolic_volume_ml": 1.8,
            "true_left_ventricle_end_systolic_volume_ml": 0.8,
            "predicted_left_ventricle_end_systolic_volume_ml": 0.9,
            "true_left_ventricle_stroke_volume_ml": 1.2,
            "predicted_left_ventricle_stroke_volume_ml": 0.9,
            "true_left_ventricle_ejection_fraction_percent": 60,
            "predicted_left_ventricle_ejection_fraction_percent": 50,
            "true_myocardium_mass_g": 2.1,
            "predicted_myocardium_mass_g": 1.89,
        }
    ]


def test_unlabeled_ventricle_has_empty_function():
    unlabeled_rows = [row | {"class": "right ventricle", "true_size": 0} for row in (DIASTOLE, SYSTOLE)]
    (row,) = build_cardiac_function_rows([DIASTOLE, SYSTOLE, *unlabeled_rows])
    assert row["true_right_ventricle_ejection_fraction_percent"] is None


def test_single_phase_has_no_function_row():
    assert build_cardiac_function_rows([DIASTOLE]) == []

import json
from dataclasses import replace

import numpy as np
import pytest

from bundles import Segmenter
from bundles.config.catalog import BUNDLES_DIR
from bundles.models.metadata import Calibration
from bundles.quality.assessment import assess_quality
from bundles.quality.class_sizes import ClassSize
from bundles.quality.statistics import PredictionStatistics

ADULT_VOLUMES_ML = {
    "aorta": 90,
    "gallbladder": 30,
    "left kidney": 160,
    "right kidney": 155,
    "liver": 1600,
    "pancreas": 80,
    "spleen": 200,
    "stomach": 350,
}
VOXEL_ML = 0.002


@pytest.fixture(scope="module")
def calibration():
    """The shipped CT calibration without its feature reference, so that the statistics need no features."""
    fields = json.loads((BUNDLES_DIR / "fif_unet_synapse/models/model.json").read_text())["calibration"]
    return Calibration(**fields | {"feature_pca": ""})


def build_statistics(volumes_ml=(), soft_dice=(), truncated=(), scale=1.0):
    volumes = ADULT_VOLUMES_ML | dict(volumes_ml)
    sizes = tuple(
        ClassSize(round(scale * volume / VOXEL_ML), scale * volume, name in truncated)
        for name, volume in volumes.items()
    )
    class_fractions = np.array([size.volume_ml / 40_000 for size in sizes])
    soft_dice_scores = np.array([dict(soft_dice).get(name, 0.9) for name in volumes])
    max_probabilities = np.where(class_fractions > 0, 0.99, 0.001)
    return PredictionStatistics(
        class_fractions, soft_dice_scores, max_probabilities, np.zeros(1), np.zeros((1, 0)), class_sizes=sizes
    )


def get_flagged_classes(assessment):
    return [name for name, flag in zip(ADULT_VOLUMES_ML, assessment.class_quality_flags, strict=True) if flag]


@pytest.mark.parametrize(("name", "volume_ml"), [("gallbladder", 1.4), ("gallbladder", VOXEL_ML), ("left kidney", 35)])
def test_undersized_class_is_flagged_despite_high_probabilities(name, volume_ml, calibration):
    assessment = assess_quality(calibration, build_statistics({name: volume_ml}))

    assert get_flagged_classes(assessment) == [name]
    assert assessment.class_confidence[list(ADULT_VOLUMES_ML).index(name)] < 0.5
    assert assessment.quality_flags == ()


def test_class_with_low_soft_dice_is_flagged(calibration):
    assessment = assess_quality(calibration, build_statistics(soft_dice={"pancreas": 0.55}))

    assert get_flagged_classes(assessment) == ["pancreas"]


@pytest.mark.parametrize(
    "statistics",
    [
        build_statistics(),
        build_statistics(scale=0.2),
        build_statistics({"spleen": 2500}),
        build_statistics({"gallbladder": 0}),
        build_statistics({"left kidney": 20}, truncated=["left kidney"]),
    ],
    ids=["adult", "child", "splenomegaly", "cholecystectomy", "truncated"],
)
def test_plausible_sizes_are_not_flagged(statistics, calibration):
    assert get_flagged_classes(assess_quality(calibration, statistics)) == []


def test_missing_class_with_high_max_probability_is_flagged(calibration):
    statistics = replace(build_statistics({"gallbladder": 0}), max_probabilities=np.full(8, 0.49))

    assert get_flagged_classes(assess_quality(calibration, statistics)) == ["gallbladder"]


def test_calibration_without_volume_priors_still_flags_failed_classes(calibration):
    legacy_calibration = Calibration(**calibration.model_dump(exclude={"volume_priors", "added_references"}))
    assessment = assess_quality(legacy_calibration, build_statistics({"gallbladder": VOXEL_ML}, {"pancreas": 0.55}))

    assert get_flagged_classes(assessment) == ["gallbladder", "pancreas"]


@pytest.mark.parametrize("soft_dice", [0.3, 0.72, 0.95])
def test_single_class_inherits_case_assessment(soft_dice, calibration):
    statistics = PredictionStatistics(
        np.array([0.05]), np.array([soft_dice]), np.ones(1), np.zeros(1), np.zeros((1, 0))
    )
    assessment = assess_quality(calibration, statistics)

    assert assessment.class_confidence == (assessment.confidence,)
    assert tuple(filter(None, assessment.class_quality_flags)) == assessment.quality_flags


def test_missed_gallbladder_in_validation_volume_is_flagged(real_data_dir):
    segmenter = Segmenter("fif_unet_synapse")
    _, assessment = segmenter.with_trust(real_data_dir / "synapse/RawData/Training/img/img0007.nii.gz")

    assert "gallbladder" in get_flagged_classes(assessment)
    assert set(get_flagged_classes(assessment)) <= {"gallbladder", "pancreas"}

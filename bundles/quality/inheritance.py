"""Extending a parent model's calibration, so that fine-tuning keeps what was in and out of distribution."""

from collections.abc import Sequence
from statistics import median

import numpy as np

from bundles.models.metadata import Calibration, FeatureReference, VolumePrior
from bundles.quality.confidence import (
    ScoredPrediction,
    estimate_confidence,
    fit_regressions,
    has_true_negative,
    is_mostly_fundus,
)
from bundles.quality.ood import (
    add_pca_component,
    compute_ood_distance,
    fit_feature_pca,
    get_feature_mean,
    shift_pca_mean,
)
from bundles.quality.statistics import PredictionStatistics

MAX_ADDED_REFERENCES = 4
_MAX_DISTANCE_GROWTH = 1.25  # factor by which one fine-tuning may change a reference's `median_ood_distance`
_MIN_INDEPENDENT_FIT_CASES = 100  # training cases from which a new reference does not use the parent's
_MAX_NEW_DATA_OOD_SCORE = 1.4  # median OOD score of the new cases against their reference
_PARENT_PRIOR_STRENGTH = 3.0  # L2 penalty on the change of the regression coefficients
_MAX_PARENT_CASES = 50  # weight of the parent in `median_confidence`


def correct_drift(
    parent: Calibration,
    parent_statistics: Sequence[PredictionStatistics],
    finetuned_statistics: Sequence[PredictionStatistics],
) -> Calibration:
    """Return `parent` with its feature references mapped to the fine-tuned weights.

    Args:
        parent: calibration for the parent's weights.
        parent_statistics: statistics of some cases under the parent's weights.
        finetuned_statistics: statistics of the same cases under the fine-tuned weights.
    """
    if not parent.feature_pca:
        return parent
    pairs = [(old.features, new.features) for old, new in zip(parent_statistics, finetuned_statistics, strict=True)]
    # Only a shift is estimated: a scale for each channel, fitted on one site, extrapolates badly to the others.
    drift = np.mean([new.mean(0) - old.mean(0) for old, new in pairs], axis=0)
    references = []
    for reference in parent.references:
        # The old images drift by an unknown multiple of what the new ones do.
        feature_pca = add_pca_component(shift_pca_mean(reference.feature_pca, drift), drift)
        # The residual drift changes every distance.
        growth = median(
            compute_ood_distance(feature_pca, new) / compute_ood_distance(reference.feature_pca, old)
            for old, new in pairs
        )
        growth = min(max(growth, 1 / _MAX_DISTANCE_GROWTH), _MAX_DISTANCE_GROWTH)
        references.append(
            FeatureReference(feature_pca=feature_pca, median_ood_distance=growth * reference.median_ood_distance)
        )
    return parent.model_copy(update={**references[0].model_dump(), "added_references": tuple(references[1:])})


def extend_calibration(
    parent: Calibration,
    training: Sequence[PredictionStatistics],
    clean: Sequence[ScoredPrediction],
    degraded: Sequence[ScoredPrediction],
    volume_priors: Sequence[VolumePrior | None] = (),
) -> Calibration:
    """Add new data to a calibration whose feature references match the current weights.

    Args:
        parent: calibration to extend. After fine-tuning, it comes from `correct_drift`.
        training: statistics of the new training cases.
        clean: statistics and Dice of the new validation cases. It may be empty.
        degraded: the same for degraded copies of them.
        volume_priors: priors fitted on the new training labels.
    """
    calibration = parent.model_copy(
        update={
            "added_references": _add_reference(parent, training, [statistics for statistics, _ in clean]),
            "volume_priors": _merge_volume_priors(parent.volume_priors, volume_priors),
            "fundus_only": parent.fundus_only and is_mostly_fundus(training),
            "allow_empty_mask": parent.allow_empty_mask or has_true_negative(clean),
            "case_count": parent.case_count + len(clean),
        }
    )
    if not clean:
        return calibration
    calibration = fit_regressions(calibration, [*clean, *degraded], _PARENT_PRIOR_STRENGTH)
    estimates = [estimate_confidence(calibration, statistics) for statistics, _ in clean]
    weights = [min(parent.case_count, _MAX_PARENT_CASES), len(clean)]
    median_confidence = np.average([parent.median_confidence, median(estimates)], weights=weights)
    return calibration.model_copy(update={"median_confidence": round(float(median_confidence), 4)})


def _add_reference(
    parent: Calibration, training: Sequence[PredictionStatistics], validation: Sequence[PredictionStatistics]
) -> tuple[FeatureReference, ...]:
    """Return `parent.added_references` with a reference for the new data, within `MAX_ADDED_REFERENCES`."""
    if not parent.feature_pca:
        return ()
    references = [*parent.references, _fit_reference(parent, training, validation)]
    if len(references) > 1 + MAX_ADDED_REFERENCES:
        del references[_find_redundant_reference(references, training[0].features.shape[1])]
    return tuple(references[1:])


def _fit_reference(
    parent: Calibration, training: Sequence[PredictionStatistics], validation: Sequence[PredictionStatistics]
) -> FeatureReference:
    """Return the parent's reference shifted to the new data, or an independent fit if the new data needs or allows it.

    An independent fit on few cases has large validation distances, which as its `median_ood_distance` admit other
    types of image. A shifted reference keeps the parent's extent.
    """
    features = np.concatenate([statistics.features for statistics in training])
    offset = features.mean(0) - get_feature_mean(parent.feature_pca, features.shape[1])
    feature_pca = shift_pca_mean(parent.feature_pca, offset)
    distances = [compute_ood_distance(feature_pca, statistics.features) for statistics in (*training, *validation)]
    median_ood_distance = max(parent.median_ood_distance, median(distances) / _MAX_NEW_DATA_OOD_SCORE)
    is_other_image_type = median_ood_distance > _MAX_DISTANCE_GROWTH * parent.median_ood_distance
    if validation and (is_other_image_type or len(training) >= _MIN_INDEPENDENT_FIT_CASES):
        feature_pca = fit_feature_pca(features)
        median_ood_distance = median(
            compute_ood_distance(feature_pca, statistics.features) for statistics in validation
        )
    return FeatureReference(feature_pca=feature_pca, median_ood_distance=median_ood_distance)


def _find_redundant_reference(references: Sequence[FeatureReference], channel_count: int) -> int:
    """Return the index of the reference that is nearest to another. It is neither the first nor the last."""

    def compute_nearest_distance(index: int) -> float:
        center = get_feature_mean(references[index].feature_pca, channel_count)[None]
        other_references = [*references[:index], *references[index + 1 :]]
        return min(
            compute_ood_distance(other.feature_pca, center) / other.median_ood_distance for other in other_references
        )

    return min(range(1, len(references) - 1), key=compute_nearest_distance)


def _merge_volume_priors(
    parent_priors: Sequence[VolumePrior | None], new_priors: Sequence[VolumePrior | None]
) -> tuple[VolumePrior | None, ...]:
    """Keep the prior with the smaller `lower_ml` for each class, so that both populations stay plausible."""
    if not parent_priors or not new_priors:
        return tuple(parent_priors or new_priors)
    return tuple(
        min(filter(None, priors), key=lambda prior: prior.lower_ml, default=None)
        for priors in zip(parent_priors, new_priors, strict=True)
    )

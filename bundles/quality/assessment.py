"""Assessing a predicted mask without a label: confidence and quality flags, for the case and for each class."""

from dataclasses import dataclass

import numpy as np

from bundles.io.image import QualityFlag
from bundles.models.metadata import Calibration
from bundles.quality.class_sizes import compute_size_factors
from bundles.quality.confidence import compute_ood_score, estimate_classes, estimate_confidence
from bundles.quality.statistics import PredictionStatistics

# OOD scores are multiples of the median distance of held-out cases from the training features.
_OOD_REJECTION_SCORE = 2.3
_OOD_REJECTION_LOW_QUANTILE_SCORE = 1.7  # a rejected volume exceeds this even at the 10% quantile of its slices
# A case is flagged as uncertain below `_MIN_CONFIDENCE`, or this far below the calibration's median confidence.
_MAX_CONFIDENCE_DROP = 0.2
_MIN_CONFIDENCE = 0.5
# Whether an empty mask is correct depends on the prevalence in the user's data, which the calibration does not know.
_MAX_EMPTY_MASK_CONFIDENCE = 0.6
_MIN_CLASS_DICE = 0.6  # above 0.5, because the estimate for a failed class tends to be too high
_MIN_ABSENCE_PROBABILITY = 0.3  # a structure just outside the field of view is often under 0.5
_MIN_PLAUSIBLE_SIZE_FACTOR = 0.8  # below this, the flag names the size as the cause

OUT_OF_DISTRIBUTION_FLAG = QualityFlag(
    "unfamiliar", "This is not the kind of image that the model knows, so nothing is measured."
)
_DISTRIBUTION_SHIFT_FLAG = QualityFlag(
    "unfamiliar", "The image is unlike those that the model knows. Check that it is the right kind."
)
_LOW_CONFIDENCE_FLAG = QualityFlag("uncertain", "The model is much less sure of this mask than it usually is.")
_LOW_CLASS_DICE_FLAG = QualityFlag("uncertain", "This structure is probably segmented wrongly. Check its mask.")
_UNDERSIZED_CLASS_FLAG = QualityFlag(
    "uncertain",
    "This structure is far smaller than usual, so it may be incomplete or a false positive. Check its mask.",
)
_MISSED_CLASS_FLAG = QualityFlag("uncertain", "This structure is not in the mask, but the model may have missed it.")


@dataclass(frozen=True)
class QualityAssessment:
    """The estimated quality of one mask.

    Attributes:
        confidence: an estimate of the case's Dice, in [0, 1]. None for a model without a calibration.
        quality_flags: the "unfamiliar" and "uncertain" flags that apply to the case.
        class_confidence: the estimated Dice of each foreground class, in class order. Empty without an estimate.
        class_quality_flags: for each foreground class, the reason why its mask probably failed, or None.
    """

    confidence: float | None = None
    quality_flags: tuple[QualityFlag, ...] = ()
    class_confidence: tuple[float | None, ...] = ()
    class_quality_flags: tuple[QualityFlag | None, ...] = ()

    @property
    def flags(self) -> tuple[str, ...]:
        """The names of `quality_flags`."""
        return tuple(quality_flag.flag for quality_flag in self.quality_flags)


def assess_quality(calibration: Calibration | None, statistics: PredictionStatistics | None) -> QualityAssessment:
    """Assess one mask, for the case and for each class.

    Args:
        calibration: the model's calibration.
        statistics: statistics that were collected while the model predicted the mask.

    Returns:
        The assessment, which is empty if either argument is None. An out-of-distribution image has confidence 0.
    """
    if calibration is None or statistics is None:
        return QualityAssessment()
    class_count = len(statistics.class_fractions)
    ood_score = compute_ood_score(calibration, statistics)
    # Most slices of a whole-body CT are out of distribution for an abdominal model, but the others are measurable.
    if (
        ood_score > _OOD_REJECTION_SCORE
        and compute_ood_score(calibration, statistics, quantile=0.1) > _OOD_REJECTION_LOW_QUANTILE_SCORE
    ):
        return QualityAssessment(0.0, (OUT_OF_DISTRIBUTION_FLAG,), (0.0,) * class_count, (None,) * class_count)

    confidence = round(estimate_confidence(calibration, statistics), 3)
    is_uncertain = confidence < max(calibration.median_confidence - _MAX_CONFIDENCE_DROP, _MIN_CONFIDENCE)
    quality_flags = []
    if ood_score > calibration.ood_warning_score or (calibration.fundus_only and not statistics.is_fundus):
        quality_flags.append(_DISTRIBUTION_SHIFT_FLAG)
    if is_uncertain:
        quality_flags.append(_LOW_CONFIDENCE_FLAG)
    if not statistics.is_predicted.any():
        confidence = min(confidence, _MAX_EMPTY_MASK_CONFIDENCE)

    if class_count == 1:  # a single class has the confidence and the flag of its case
        class_flag = _LOW_CONFIDENCE_FLAG if is_uncertain else None
        return QualityAssessment(confidence, tuple(quality_flags), (confidence,), (class_flag,))
    return QualityAssessment(confidence, tuple(quality_flags), *_assess_classes(calibration, statistics))


def _assess_classes(
    calibration: Calibration, statistics: PredictionStatistics
) -> tuple[tuple[float, ...], tuple[QualityFlag | None, ...]]:
    """Return `QualityAssessment.class_confidence` and `QualityAssessment.class_quality_flags`."""
    is_predicted, estimates = estimate_classes(calibration, statistics)
    size_factors = compute_size_factors(statistics.class_sizes, calibration.volume_priors)
    class_flags: list[QualityFlag | None] = []
    for index, estimate in enumerate(estimates):
        if not is_predicted[index]:
            class_flags.append(_MISSED_CLASS_FLAG if estimate < _MIN_ABSENCE_PROBABILITY else None)
        elif estimate >= _MIN_CLASS_DICE:
            class_flags.append(None)
        elif statistics.class_sizes and size_factors[index] < _MIN_PLAUSIBLE_SIZE_FACTOR:
            class_flags.append(_UNDERSIZED_CLASS_FLAG)
        else:
            class_flags.append(_LOW_CLASS_DICE_FLAG)
    confidences = np.where(is_predicted, estimates, np.minimum(estimates, _MAX_EMPTY_MASK_CONFIDENCE))
    return tuple(round(confidence, 3) for confidence in confidences.tolist()), tuple(class_flags)

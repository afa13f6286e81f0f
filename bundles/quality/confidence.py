"""Estimating a case's Dice from its prediction statistics, with two logistic regressions.

One estimates the Dice of a predicted class. The other estimates the probability that a class without predicted voxels
is absent from the image.
"""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from scipy.special import expit, logit

from bundles.models.metadata import MAX_OOD_WARNING_SCORE, Calibration, VolumePrior
from bundles.quality.class_sizes import compute_size_factors
from bundles.quality.ood import compute_ood_distance, fit_feature_pca
from bundles.quality.statistics import PredictionStatistics

# The statistics of a case, and the Dice of each foreground class or None for a true negative.
type ScoredPrediction = tuple[PredictionStatistics, Sequence[float | None]]

_PRIOR_DICE_COEFFICIENTS = (-0.3, 0.8, 0, -1)  # intercept, soft Dice, size, OOD score
_PRIOR_ABSENCE_COEFFICIENTS = (-1, -0.5, -2)  # intercept, maximum probability, OOD score
_PRIOR_STRENGTH = 0.3  # L2 penalty on the deviation from the prior coefficients

_MIN_THRESHOLD_CASE_COUNT = 100
_OOD_WARNING_QUANTILE = 0.98
_MIN_OOD_WARNING_SCORE = 1.5


def fit_calibration(
    training: Sequence[PredictionStatistics],
    clean: Sequence[ScoredPrediction],
    degraded: Sequence[ScoredPrediction],
    volume_priors: Sequence[VolumePrior | None] = (),
) -> Calibration:
    """Fit the feature PCA and both regressions from scratch.

    Args:
        training: statistics of training cases, which define the feature distribution.
        clean: statistics and Dice of at least one held-out case.
        degraded: the same for degraded copies of held-out cases.
        volume_priors: result of `fit_volume_priors` on the training labels.
    """
    features = np.concatenate([statistics.features for statistics in training])
    feature_pca = ""
    median_ood_distance = 1.0
    ood_warning_score = MAX_OOD_WARNING_SCORE
    if features.shape[1] > 0:
        feature_pca = fit_feature_pca(features)
        distances = [compute_ood_distance(feature_pca, statistics.features) for statistics, _ in clean]
        median_ood_distance = float(np.median(distances))
        ood_warning_score = _fit_ood_warning_score(np.divide(distances, median_ood_distance))
    calibration = Calibration(
        feature_pca=feature_pca,
        median_ood_distance=median_ood_distance,
        ood_warning_score=ood_warning_score,
        dice_coefficients=_PRIOR_DICE_COEFFICIENTS,
        absence_coefficients=_PRIOR_ABSENCE_COEFFICIENTS,
        allow_empty_mask=has_true_negative(clean),
        fundus_only=is_mostly_fundus(training),
        case_count=len(clean),
        volume_priors=tuple(volume_priors),
    )
    calibration = fit_regressions(calibration, [*clean, *degraded], _PRIOR_STRENGTH)
    median_confidence = np.median([estimate_confidence(calibration, statistics) for statistics, _ in clean])
    return calibration.model_copy(update={"median_confidence": round(float(median_confidence), 4)})


def _fit_ood_warning_score(scores: np.ndarray) -> float:
    """Return a high quantile of the held-out OOD `scores`, or the maximum threshold if there are too few for that.

    Diverse training data increases the median distance, so that other modalities get lower scores.
    """
    if len(scores) < _MIN_THRESHOLD_CASE_COUNT:
        return MAX_OOD_WARNING_SCORE
    quantile = np.quantile(scores, _OOD_WARNING_QUANTILE)
    return round(float(np.clip(quantile, _MIN_OOD_WARNING_SCORE, MAX_OOD_WARNING_SCORE)), 3)


def fit_regressions(calibration: Calibration, cases: Sequence[ScoredPrediction], prior_strength: float) -> Calibration:
    """Return `calibration` with `dice_coefficients` and `absence_coefficients` refitted.

    Args:
        calibration: provides the feature references, and the coefficients that serve as the prior.
        cases: statistics and Dice of held-out cases.
        prior_strength: L2 penalty on the change of each coefficient.
    """
    design_matrices = [_build_design_matrices(calibration, statistics) for statistics, _ in cases]
    dice_matrix, absence_matrix = map(np.concatenate, zip(*design_matrices, strict=True))
    is_predicted = np.concatenate([statistics.is_predicted for statistics, _ in cases])
    dice = np.array([scores for _, scores in cases], float).ravel()  # None becomes NaN
    dice_coefficients = _fit_logistic_regression(
        dice_matrix[is_predicted], np.nan_to_num(dice[is_predicted]), calibration.dice_coefficients, prior_strength
    )
    absence_coefficients = _fit_logistic_regression(
        absence_matrix[~is_predicted], np.isnan(dice[~is_predicted]), calibration.absence_coefficients, prior_strength
    )
    return calibration.model_copy(
        update={"dice_coefficients": dice_coefficients, "absence_coefficients": absence_coefficients}
    )


def is_mostly_fundus(cases: Sequence[PredictionStatistics]) -> bool:
    """Return whether over 90% of `cases` were detected as fundus photographs."""
    return fmean(statistics.is_fundus for statistics in cases) > 0.9


def has_true_negative(cases: Sequence[ScoredPrediction]) -> bool:
    """Return whether any of `cases` has both an empty mask and an empty label."""
    return any(all(score is None for score in scores) for _, scores in cases)


def compute_ood_score(calibration: Calibration, statistics: PredictionStatistics, quantile: float = 0.5) -> float:
    """Return the distance to the nearest feature reference, divided by that reference's median distance.

    Args:
        calibration: provides the references. Without any, the score is 1.
        statistics: statistics of the case.
        quantile: quantile over the case's slices or windows.
    """
    scores = (
        compute_ood_distance(reference.feature_pca, statistics.features, quantile) / reference.median_ood_distance
        for reference in calibration.references
    )
    return min(scores, default=1.0)


def estimate_confidence(calibration: Calibration, statistics: PredictionStatistics) -> float:
    """Return the expected mean Dice of a case, in which a missed class scores 0 and a correct empty mask scores 1."""
    is_predicted, estimates = estimate_classes(calibration, statistics)
    dice = estimates[is_predicted]
    absence_probabilities = estimates[~is_predicted]
    if not is_predicted.any():
        return float(absence_probabilities.prod()) if calibration.allow_empty_mask else 0.0
    expected_class_count = len(dice) + (1 - absence_probabilities).sum()
    return float(dice.sum() / expected_class_count)


def estimate_classes(calibration: Calibration, statistics: PredictionStatistics) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each foreground class, whether the mask contains it, and an estimate in [0, 1].

    The estimate is the Dice of a class in the mask, and the probability that any other class is absent from the image.
    """
    dice_matrix, absence_matrix = _build_design_matrices(calibration, statistics)
    dice = expit(dice_matrix @ calibration.dice_coefficients)
    if statistics.class_sizes:
        dice *= compute_size_factors(statistics.class_sizes, calibration.volume_priors)
    absence_probabilities = expit(absence_matrix @ calibration.absence_coefficients)
    is_predicted = statistics.is_predicted
    return is_predicted, np.where(is_predicted, dice, absence_probabilities)


def _build_design_matrices(calibration: Calibration, statistics: PredictionStatistics) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs of the Dice regression and of the absence regression, with one row for each class."""
    intercept = np.ones_like(statistics.class_fractions)
    log_ood_score = intercept * np.log(np.clip(compute_ood_score(calibration, statistics), 0.5, 4))
    log_size = np.log(statistics.class_fractions / 0.02 + 1e-3)
    soft_dice_logit = logit(statistics.soft_dice.clip(0.01, 0.995))
    max_probability_logit = logit(statistics.max_probabilities.clip(1e-3, 0.9))
    return (
        np.column_stack([intercept, soft_dice_logit, log_size, log_ood_score]),
        np.column_stack([intercept, max_probability_logit, log_ood_score]),
    )


def _fit_logistic_regression(
    design_matrix: np.ndarray, targets: np.ndarray, prior: Sequence[float], prior_strength: float
) -> tuple[float, ...]:
    """Minimize the cross-entropy to `targets` in [0, 1], plus an L2 penalty on the deviation from `prior`."""
    from scipy.optimize import minimize  # slow to import, and not needed for inference

    def compute_loss(coefficients: np.ndarray) -> float:
        logits = design_matrix @ coefficients
        cross_entropy = np.sum(np.logaddexp(0, logits) - targets * logits)
        return cross_entropy + prior_strength * np.sum(np.square(coefficients - prior))

    return tuple(minimize(compute_loss, prior).x.round(4).tolist())

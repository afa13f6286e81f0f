"""Fitting the calibration from which a model's confidence is estimated.

The model segments training cases, whose features define what is in distribution, and validation cases, whose Dice
the regressions predict. The validation cases are also segmented after strong augmentation, since few of them fail
otherwise. The calibration of a parent model is extended and not replaced.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bundles.data.dataset import CachedCase, CompressedCacheDataset, select_unseen_cases
from bundles.data.splits import Split
from bundles.engines.scorer import CaseScorer
from bundles.inferers.slice_inferer import BatchedSliceInferer
from bundles.models.metadata import VolumePrior
from bundles.models.recipe import Augmentation
from bundles.models.store import Model, load_model
from bundles.quality.class_sizes import fit_volume_priors, measure_class_sizes
from bundles.quality.confidence import ScoredPrediction, fit_calibration
from bundles.quality.inheritance import correct_drift, extend_calibration
from bundles.transforms.augmentation import augment_intensity
from bundles.transforms.geometry import from_slice_batch, replace_values, to_slice_batch
from bundles.utils import distributed
from bundles.utils.errors import UserError
from bundles.utils.reference import Item

log = logging.getLogger(__name__)

MIN_CASE_COUNT = 3
MAX_CASE_COUNT = 200
DEGRADED_COPY_COUNT = 2

_STRONG_AUGMENTATION = Augmentation(
    brightness=0.25, contrast=0.8, gamma=0.8, color_jitter=0.25, blur_prob=0.7, noise_std=0.2
)


@dataclass(frozen=True)
class CalibrationCases:
    """The cases on which a calibration is fitted.

    Attributes:
        training: training cases to segment.
        validation: cases to segment on which the model was not trained.
        labeled: training cases whose labels give the volume priors. They are not segmented.
    """

    training: Sequence[CachedCase]
    validation: Sequence[CachedCase]
    labeled: Sequence[CachedCase]


def find_unmet_precondition(
    scorer: CaseScorer, training_count: int, validation_count: int, has_parent: bool = False
) -> str | None:
    """Return why a model cannot be calibrated with these numbers of cases, or None if it can."""
    if not isinstance(scorer.inferer, BatchedSliceInferer):
        return "that needs bundles.BatchedSliceInferer as the inferer."
    if not training_count or (validation_count < MIN_CASE_COUNT and not has_parent):
        return f"that needs training cases, and {MIN_CASE_COUNT} validation cases that it was not trained on."
    return None


def calibrate_model(
    model: Model, model_dir: Path, cases: CalibrationCases, scorer: CaseScorer, parent: Model | None = None
) -> None:
    """Fit the calibration of `model`, and save the model with it. Call this on every rank.

    Args:
        model: the model to calibrate.
        model_dir: where rank 0 saves it.
        cases: the cases to fit on.
        scorer: runs the network, whose weights are replaced.
        parent: a model whose calibration is extended. It may be `model` itself.
    """
    parent_statistics = []
    if parent and parent.weights != model.weights:
        # The parent may lack a head of the config's network. A custom network can only come from the config.
        parent_scorer = scorer if "network" in parent.metadata.components else replace(scorer, network=parent.network)
        parent_statistics = [statistics for statistics, _ in _score_cases(parent, cases.training, parent_scorer)]
    training_statistics = [statistics for statistics, _ in _score_cases(model, cases.training, scorer)]
    clean = _score_cases(model, cases.validation, scorer)
    degraded = _score_cases(model, [*cases.validation] * DEGRADED_COPY_COUNT, scorer, degrade=True)
    volume_priors = _fit_label_priors(model, cases.labeled)

    inherited = parent.metadata.calibration if parent else None
    if inherited is None:
        calibration = fit_calibration(training_statistics, clean, degraded, volume_priors)
    else:
        if parent_statistics:
            inherited = correct_drift(inherited, parent_statistics, training_statistics)
        calibration = extend_calibration(inherited, training_statistics, clean, degraded, volume_priors)
    if distributed.is_main_process():
        calibrated = replace(model, metadata=model.metadata.model_copy(update={"calibration": calibration}))
        calibrated.save_to_directory(model_dir)


def calibrate_saved_model(model_dir: str | Path, split: Split, transform: Any, scorer: CaseScorer) -> None:
    """Calibrate the model in `model_dir`. Its training data replaces its calibration, and other data extends it.

    Args:
        model_dir: the directory of a single model.
        split: the labelled cases.
        transform: the validation preprocessing.
        scorer: runs the network.
    """
    if not isinstance(model_dir, str | Path):
        raise UserError("An ensemble uses the calibration of its first model. Calibrate that model alone.")
    model = load_model(model_dir)
    settings = model.preprocessing
    trained_on = frozenset(model.metadata.trained_on)
    training, candidates = (
        CompressedCacheDataset(sample_cases(cases, MAX_CASE_COUNT), transform, settings.mean, settings.std).cases
        for cases in (split.train, split.val)
    )
    validation = select_unseen_cases(candidates, trained_on, training)
    if precondition := find_unmet_precondition(scorer, len(training), len(validation)):
        raise UserError(f"The model cannot be calibrated: {precondition}")

    sampled_digests = frozenset[str]().union(*(cached.fingerprints for cached in training))
    known_digest_count = len(sampled_digests & trained_on) * len(split.train) / len(training)
    is_training_data = known_digest_count > len(trained_on) / 2
    parent = model if model.metadata.calibration and not is_training_data else None
    calibrate_model(model, Path(model_dir), CalibrationCases(training, validation, training), scorer, parent)
    log.info("Calibrated the model in %s on %d validation cases.", model_dir, len(validation))


def sample_cases[T](cases: Sequence[T], count: int) -> list[T]:
    """Return up to `count` of `cases`, chosen at random with a fixed seed."""
    return [cases[index] for index in np.random.default_rng(0).permutation(len(cases))[:count]]


def _score_cases(
    model: Model, cases: Sequence[CachedCase], scorer: CaseScorer, degrade: bool = False
) -> list[ScoredPrediction]:
    load_item = partial(_load_item, degrade=degrade, has_color=model.preprocessing.is_2d)
    scores = scorer.score_cases(model, list(enumerate(cases)), load_item, "Calibrating", collect_statistics=True)
    return [(score.statistics, score.dice) for score in scores if score.statistics is not None]


def _load_item(entry: tuple[int, CachedCase], degrade: bool, has_color: bool) -> Item:
    seed, cached = entry
    item = cached.create_validation_item()
    if degrade:
        image = item["image"]
        intensities = cached.image.denormalize(to_slice_batch(image)).div_(255)
        # All slices become the channels of one sample, so that they change alike.
        sample = intensities.flatten(0, 1)[None]
        degraded = augment_intensity(sample, _STRONG_AUGMENTATION, has_color, np.random.default_rng(seed))
        slices = cached.image.normalize(255 * degraded.reshape(intensities.shape))
        item["image"] = replace_values(image, from_slice_batch(slices, image))
    return item


def _fit_label_priors(model: Model, cases: Sequence[CachedCase]) -> tuple[VolumePrior | None, ...]:
    if model.preprocessing.is_2d:
        return ()
    class_count = len(model.metadata.classes) - 1
    sizes = [
        measure_class_sizes(cached.original_label.decompress(), cached.image.geometry.voxel_ml, class_count)
        for cached in cases
    ]
    return fit_volume_priors(sizes)

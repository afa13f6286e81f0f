"""Loading the labeled cases that a model was not trained on, clean and perturbed."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.accuracy.perturbations import PERTURBATIONS, LabeledImage
from benchmarks.accuracy.site_lists import SITES
from bundles import load_model, load_split
from bundles.config.catalog import BUNDLES_DIR
from bundles.data.fingerprints import compute_fingerprints
from bundles.io.labels import read_label
from bundles.io.reader import read_image
from bundles.metrics.segmentation import compare_masks
from bundles.models.metadata import ModelMetadata
from bundles.utils.files import read_json

_MAX_PERTURBED_CASE_COUNT = 60
_EXTERNAL_SITES = {"fif_unet_acdc": ["sites/sunnybrook"]}  # used only for evaluation


def sample_cases[T](cases: Sequence[T], count: int) -> list[T]:
    """Return up to `count` of `cases`, chosen at random with a fixed seed."""
    return [cases[index] for index in np.random.default_rng(1).permutation(len(cases))[:count]]


def load_held_out_cases(data_dir: Path, bundle_name: str, model_dir: Path) -> Iterator[tuple[str, list[LabeledImage]]]:
    """Yield the name and the cases of each site, and then of each perturbation of a sample from the first site."""
    metadata = load_model(model_dir).metadata
    sampled_cases: list[LabeledImage] = []
    for site in SITES[bundle_name] + _EXTERNAL_SITES.get(bundle_name, []):
        cases = list(_load_unseen_cases(data_dir / site, bundle_name, metadata))
        yield Path(site).stem, cases
        if not sampled_cases:
            sampled_cases = sample_cases([case for case in cases if case.label.any()], _MAX_PERTURBED_CASE_COUNT)
    for name, perturb in PERTURBATIONS.get(bundle_name, {}).items():
        yield name, [perturb(case) for case in sampled_cases]


def compute_case_dice(mask: np.ndarray, label: np.ndarray) -> float:
    """Return the mean Dice over the classes in `label`. For an empty label, it is 1 if `mask` is empty and else 0."""
    comparisons = compare_masks(mask, label, int(max(mask.max(), label.max())) + 1)
    scores = [comparison.dice or 0 for comparison in comparisons if comparison.true_count]
    return float(np.mean(scores)) if scores else float(not mask.any())


def _load_unseen_cases(site_path: Path, bundle_name: str, metadata: ModelMetadata) -> Iterator[LabeledImage]:
    """Yield the cases of the groups of which no case is among the model's training fingerprints."""
    config = read_json(BUNDLES_DIR / bundle_name / "configs/train.json")
    settings = metadata.recipe.preprocessing
    cases = load_split(site_path, settings.is_2d, config["layout"], config["duplicates"]).select_cases("all")
    training_fingerprints = set(metadata.trained_on)
    training_groups = set()
    for case in cases:
        image = read_image(case.image, settings.is_2d, settings.min_decode_size)
        if compute_fingerprints(case, image, settings.modality) & training_fingerprints:
            training_groups.add(case.group)
    for case in cases:
        if case.group not in training_groups:
            image = read_image(case.image, settings.is_2d)
            label = read_label(case.labels, image, len(metadata.classes), case.label_ids)
            yield LabeledImage(image.array, label, image.affine)

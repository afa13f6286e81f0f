"""The speed of the segmentation metrics, and the effect of reduced precision on masks."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from medpy.metric import binary
from monai import metrics

from benchmarks import inputs
from benchmarks.agreement import compute_pooled_dice
from benchmarks.timing import measure_interleaved, print_results
from bundles import Segmenter, load_split
from bundles.config.catalog import BUNDLE_NAMES, BUNDLES_DIR
from bundles.io.nifti import read_nifti
from bundles.metrics.segmentation import SURFACE_DICE_TOLERANCE, compare_masks, compute_default_scores
from bundles.metrics.statistics import format_table
from bundles.utils.files import read_json

_ORGAN_INDICES = range(1, 9)


def benchmark_scores(data_dir: Path, work_dir: Path) -> None:
    """Time Dice, HD95 and surface Dice of the shipped CT model's mask against its label, in three libraries."""
    scorers = {"ours": _score_with_bundles, "monai": _score_with_monai, "medpy": _score_with_medpy}
    for slice_count in (12, 131):
        image_path, label_path = inputs.write_ct_case(data_dir, slice_count, work_dir)
        mask = Segmenter("fif_unet_synapse")(image_path)
        label = read_nifti(label_path)
        workloads = {name: partial(score, mask, label.array, label.spacing) for name, score in scorers.items()}
        seconds = measure_interleaved(workloads, unrepeated=("monai", "medpy"))
        print_results(f"Scores of 8 organs, 512x512x{slice_count}", seconds)


def benchmark_agreement(data_dir: Path, _work_dir: Path) -> None:
    """Measure the Dice between the masks in the default precision and in float32, pooled over each validation set."""
    disagreement_percentages = {}
    for bundle_name in BUNDLE_NAMES:
        config = read_json(BUNDLES_DIR / bundle_name / "configs/train.json")
        layout = config["layout"]
        cases = load_split(data_dir / layout, bundle_name.startswith("fm"), layout, config["duplicates"]).val
        segmenter = Segmenter(bundle_name)
        reference = Segmenter(bundle_name, precision="fp32")
        mask_pairs = ((segmenter(case.image.path), reference(case.image.path)) for case in cases)
        disagreement_percentages[bundle_name] = 100 * (1 - compute_pooled_dice(mask_pairs, len(segmenter.classes)))
    # `print_results` divides by the first value, which is 0 where float32 is the default.
    rows = [[name, f"{percentage:.3g}"] for name, percentage in disagreement_percentages.items()]
    print(f"\n{format_table([['100 - Dice against float32', '%'], *rows])}", flush=True)


def _score_with_bundles(mask: np.ndarray, label: np.ndarray, spacing: tuple[float, ...]) -> Any:
    """Compute the three metrics as `medseg evaluate` does."""
    comparisons = compare_masks(mask, label, len(_ORGAN_INDICES) + 1, spacing)
    return [compute_default_scores(comparison, 0) for comparison in comparisons]


def _score_with_monai(mask: np.ndarray, label: np.ndarray, spacing: tuple[float, ...]) -> Any:
    """Compute the three metrics with MONAI, including the one-hot encoding that it needs."""
    predicted = _encode_one_hot(mask)
    expected = _encode_one_hot(label)
    tolerances = [SURFACE_DICE_TOLERANCE] * len(_ORGAN_INDICES)
    return (
        metrics.compute_dice(predicted, expected),
        metrics.compute_hausdorff_distance(predicted, expected, True, percentile=95, spacing=spacing),
        metrics.compute_surface_dice(predicted, expected, tolerances, True, spacing=spacing),
    )


def _encode_one_hot(label_map: np.ndarray) -> torch.Tensor:
    """Return a boolean tensor of shape (1, organ, X, Y, Z)."""
    return torch.from_numpy(np.stack([label_map == index for index in _ORGAN_INDICES]))[None]


def _score_with_medpy(mask: np.ndarray, label: np.ndarray, spacing: tuple[float, ...]) -> Any:
    """Compute Dice and HD95 with medpy, which has no surface Dice."""
    scores = []
    for index in _ORGAN_INDICES:
        predicted = mask == index
        expected = label == index
        if predicted.any() and expected.any():
            scores.append((binary.dc(predicted, expected), binary.hd95(predicted, expected, spacing)))
    return scores

"""The accuracy of `confidence` and of the quality flags, on clean, perturbed and out-of-distribution images.

    python -m benchmarks.accuracy.calibration DATA BUNDLE [MODEL_DIR]

DATA needs the datalists of `benchmarks.accuracy.site_lists`. Cases that the model was trained on are excluded.
"""

import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import skimage.data

from benchmarks.accuracy.held_out import compute_case_dice, load_held_out_cases, sample_cases
from benchmarks.accuracy.site_lists import SITES
from bundles import Segmenter, load_split
from bundles.config.catalog import BUNDLES_DIR
from bundles.io.image import ImageSource
from bundles.io.reader import read_image
from bundles.metrics.segmentation import compare_masks
from bundles.metrics.statistics import format_table
from bundles.quality.assessment import OUT_OF_DISTRIBUTION_FLAG, QualityAssessment

type _ImageSet = tuple[str, Sequence[np.ndarray | Path]]  # a category's name and its images

_FAILURE_DICE = 0.5
_SUCCESS_DICE = 0.8
_REVIEW_FRACTION = 0.3
_NATURAL_IMAGE_NAMES = ("astronaut", "camera", "chelsea", "coffee", "coins", "rocket", "moon", "page", "brick", "grass")
_2D_BUNDLES = {"ultrasound": "fm_unet_busi", "skin": "fm_unet_isic", "fundus": "fm_unet_stare"}
_CASE_COLUMNS = [
    *("cases", "count", "Dice", "confidence", "error"),
    *("under 50", "least trusted 30%", "flagged", "uncertain", "unfamiliar"),
]
_CLASS_COLUMNS = ["structures", "count", "error", "flagged under 50", "flagged over 80"]
_OOD_COLUMNS = ["out of distribution", "count", "unfamiliar", "not measured"]


class CaseResult(NamedTuple):
    """The true Dice of a mask, its estimate, and the case's two flags."""

    dice: float
    confidence: float
    is_unfamiliar: bool
    is_uncertain: bool


class ClassResult(NamedTuple):
    """The true Dice of one class in a mask, its estimate, and whether the class is flagged."""

    dice: float
    confidence: float
    is_flagged: bool


def score_case(mask: np.ndarray, label: np.ndarray, assessment: QualityAssessment) -> CaseResult:
    """Return the result of the whole mask."""
    flags = assessment.flags
    dice = compute_case_dice(mask, label)
    return CaseResult(dice, assessment.confidence or 0, "unfamiliar" in flags, "uncertain" in flags)


def score_classes(mask: np.ndarray, label: np.ndarray, assessment: QualityAssessment) -> list[ClassResult]:
    """Return the result of each class that the mask or the label contains."""
    comparisons = compare_masks(mask, label, len(assessment.class_confidence) + 1)
    is_rejected = OUT_OF_DISTRIBUTION_FLAG in assessment.quality_flags
    classes = zip(comparisons, assessment.class_confidence, assessment.class_quality_flags, strict=True)
    return [
        ClassResult(comparison.dice, confidence or 0, quality_flag is not None or is_rejected)
        for comparison, confidence, quality_flag in classes
        if comparison.dice is not None
    ]


def format_case_row(name: str, results: Sequence[CaseResult]) -> list[str]:
    """Return the cells of `_CASE_COLUMNS` for one set of cases."""
    dice, confidence, is_unfamiliar, is_uncertain = np.array(results).T
    is_failure = dice < _FAILURE_DICE
    is_flagged = np.logical_or(is_unfamiliar, is_uncertain)
    least_confident_indices = np.argsort(confidence, kind="stable")[: round(_REVIEW_FRACTION * len(dice))]
    means = [f"{100 * values.mean():.1f}" for values in (dice, confidence, np.abs(dice - confidence))]
    indicators = (is_failure, is_failure[least_confident_indices], is_failure[is_flagged], is_uncertain, is_unfamiliar)
    return [name, str(len(dice)), *means, *(str(np.count_nonzero(indicator)) for indicator in indicators)]


def format_class_row(name: str, results: Sequence[ClassResult]) -> list[str]:
    """Return the cells of `_CLASS_COLUMNS` for the classes of one set of cases."""
    dice, confidence, is_flagged = np.array(results).reshape(-1, 3).T
    subsets = (dice < _FAILURE_DICE, dice > _SUCCESS_DICE)
    counts = [f"{is_flagged[subset].sum():.0f} of {subset.sum()}" for subset in subsets]
    return [name, str(len(dice)), f"{100 * np.abs(dice - confidence).mean():.1f}", *counts]


def format_ood_row(name: str, assessments: Sequence[QualityAssessment]) -> list[str]:
    """Return the cells of `_OOD_COLUMNS` for one category of out-of-distribution images."""
    flagged_count = sum("unfamiliar" in assessment.flags for assessment in assessments)
    rejected_count = sum(OUT_OF_DISTRIBUTION_FLAG in assessment.quality_flags for assessment in assessments)
    return [name, str(len(assessments)), str(flagged_count), str(rejected_count)]


def iterate_ood_volumes(data_dir: Path, bundle_name: str) -> Iterator[_ImageSet]:
    """Yield out-of-distribution volumes. MRI is omitted for the CT bundle, whose reader rejects it."""
    yield "head CT", [data_dir / "lists/head_ct.nii.gz"]
    if bundle_name == "fif_unet_acdc":
        yield "abdominal CT", sorted(data_dir.glob("synapse/**/img*.nii.gz"))[:1]
        yield "breast MRI", [data_dir / "formats/breast1_image.nrrd"]


def iterate_ood_2d_images(data_dir: Path, bundle_name: str) -> Iterator[_ImageSet]:
    """Yield the images of the other 2D bundles, slices of volumes, and natural images."""
    count = 8 if bundle_name == "fm_unet_stare" else 30
    for category, other_name in _2D_BUNDLES.items():
        if other_name != bundle_name:
            splits = (load_split(data_dir / site, True, other_name.split("_")[2]) for site in SITES[other_name])
            cases = [case for split in splits for case in split.select_cases("all")]
            yield category, [case.image.path for case in sample_cases(cases, count)]
    for category, layout in {"MRI slices": "acdc", "CT slices": "synapse"}.items():
        cases = sample_cases(load_split(data_dir / layout, False, layout).train, count // 3)
        yield category, [_read_middle_slice(case.image) for case in cases]
    yield "everyday photographs", [getattr(skimage.data, name)() for name in _NATURAL_IMAGE_NAMES[:count]]


def _read_middle_slice(source: ImageSource) -> np.ndarray:
    """Return the middle slice of a volume, scaled to the range of uint8."""
    volume = read_image(source, is_2d=False).array
    pixels = volume[:, :, volume.shape[2] // 2].T.astype(np.float32)
    return (255 * (pixels - pixels.min()) / np.ptp(pixels)).astype(np.uint8, order="C")


def main(data_dir: Path, bundle_name: str, model_dir: Path) -> None:
    """Print the tables of cases, of classes, and of out-of-distribution images."""
    segmenter = Segmenter(model_dir)
    case_table = [_CASE_COLUMNS]
    class_table = [_CLASS_COLUMNS]
    for name, cases in load_held_out_cases(data_dir, bundle_name, model_dir):
        case_results = []
        class_results = []
        for case in cases:
            mask, assessment = segmenter.with_trust(case.image, case.affine)
            case_results.append(score_case(mask, case.label, assessment))
            class_results += score_classes(mask, case.label, assessment)
        case_table.append(format_case_row(name, case_results))
        class_table.append(format_class_row(name, class_results))
    print(f"{format_table(case_table)}\n\n{format_table(class_table)}", flush=True)

    iterate_ood_images = iterate_ood_2d_images if bundle_name.startswith("fm") else iterate_ood_volumes
    ood_table = [_OOD_COLUMNS]
    for category, images in iterate_ood_images(data_dir, bundle_name):
        ood_table.append(format_ood_row(category, [segmenter.with_trust(image)[1] for image in images]))
    print(f"\n{format_table(ood_table)}")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]) if sys.argv[3:] else BUNDLES_DIR / sys.argv[2] / "models")

"""Rendering the HTML report of an evaluation as one self-contained file."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from bundles.io.image import MedicalImage
from bundles.io.labels import IGNORE_INDEX
from bundles.io.writers.colors import get_class_color
from bundles.metrics.cardiac_agreement import build_agreement_table
from bundles.metrics.permutation import describe_class_permutation
from bundles.metrics.statistics import build_detection_table, format_score, format_score_cells
from bundles.models.recipe import Preprocessing
from bundles.reports.templates import load_template
from bundles.utils.files import write_text
from bundles.visualize.overlay import render_panels
from bundles.visualize.raster import stack_horizontally

_METRIC_TITLES = {"dice": "Dice (%)", "iou": "IoU (%)", "hd95": "HD95", "surface_dice": "Surface Dice (%)"}


def render_case_jpeg(image: MedicalImage, label: np.ndarray, mask: np.ndarray, settings: Preprocessing) -> bytes:
    """Return a JPEG with the label on the left and the prediction on the right.

    Args:
        image: the image under both overlays.
        label: ground truth on the grid of `image`. Voxels with `IGNORE_INDEX` are blank in both overlays.
        mask: predicted class indices, with the shape of `label`.
        settings: preprocessing, which determines the display window.
    """
    if label.max() == IGNORE_INDEX:
        is_ignored = label == IGNORE_INDEX
        label = np.where(is_ignored, np.uint8(0), label)
        mask = np.where(is_ignored, np.uint8(0), mask)
    views = [stack_horizontally(panels) for panels in render_panels(image, [label, mask], settings)]
    buffer = io.BytesIO()
    stack_horizontally(views).save(buffer, "JPEG", quality=88, subsampling=0)
    return buffer.getvalue()


def write_report(
    path: Path, summary: Mapping[str, Any], rows: Sequence[Mapping[str, Any]], previews: Mapping[str, bytes]
) -> None:
    """Write the HTML report of an evaluation.

    Args:
        path: output file.
        summary: content of `summary.json`.
        rows: rows of `scores.csv`.
        previews: result of `render_case_jpeg` by case name.
    """
    metrics = list(summary["mean"])
    cases = _summarize_cases(rows, metrics)
    held_out_cases = [case for case in cases if not case["trained_on"]]
    html = load_template("report").render(
        summary=summary,
        cases=cases,
        held_out_cases=held_out_cases,
        examples=_select_examples(held_out_cases or cases),
        encode_preview=lambda case: base64.b64encode(previews[case["name"]]).decode(),
        metric_titles={metric: _METRIC_TITLES[metric] for metric in metrics},
        distance_units=sorted({row["distance_unit"] for row in rows if "distance_unit" in row}),
        permutation_warnings=[describe_class_permutation(entry) for entry in summary["class_permutations"]],
        detection_table=build_detection_table(summary),
        agreement_table=build_agreement_table(summary["heart"]),
        plots=[_build_bland_altman_plot(agreement) for agreement in summary["heart"]],
        format_score=format_score,
        format_score_cells=format_score_cells,
        get_class_color=get_class_color,
    )
    write_text(path, html)


def _summarize_cases(rows: Sequence[Mapping[str, Any]], metrics: Sequence[str]) -> list[dict[str, Any]]:
    """Return, for each case, the mean of each metric over the classes, and the Dice of each class."""
    rows_by_case = defaultdict(list)
    for row in rows:
        rows_by_case[row["case"]].append(row)
    return [
        {
            "name": name,
            "trained_on": case_rows[0]["trained_on"],
            "mean": {metric: _compute_mean(case_rows, metric) for metric in metrics},
            "dice": {row["class"]: row["dice"] for row in case_rows},
        }
        for name, case_rows in rows_by_case.items()
    ]


def _compute_mean(rows: Sequence[Mapping[str, Any]], metric: str) -> float | None:
    """Return the mean of `metric` over the rows that have a value, or None if none has."""
    values = [row[metric] for row in rows if row[metric] is not None]
    return fmean(values) if values else None


def _select_examples(cases: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return the cases with the highest, median and lowest mean Dice, by caption."""
    scored_cases = [case for case in cases if case["mean"]["dice"] is not None]
    if not scored_cases:
        return {}
    scored_cases.sort(key=lambda case: case["mean"]["dice"])
    return {"Best": scored_cases[-1], "Median": scored_cases[len(scored_cases) // 2], "Worst": scored_cases[0]}


def _build_bland_altman_plot(agreement: Mapping[str, Any]) -> dict[str, Any]:
    """Return the points and lines of one measure's plot, in coordinates in [0, 1] with y pointing down."""
    names, true_values, predicted_values = map(np.array, zip(*agreement["pairs"], strict=True))
    means = (true_values + predicted_values) / 2
    differences = predicted_values - true_values
    line_values = [agreement["bias"], *(agreement["limits"] or ())]
    x_min = np.floor(means.min() - 1)
    x_max = np.ceil(means.max() + 1)
    y_range = 2.2 * np.abs([*differences, *line_values, 1]).max()
    return {
        "title": f"{agreement['measure']} ({agreement['unit']})",
        "x_limits": (x_min, x_max),
        "points": zip(names, (means - x_min) / (x_max - x_min), 0.5 - differences / y_range, strict=True),
        "lines": [(value, 0.5 - value / y_range) for value in line_values],
    }

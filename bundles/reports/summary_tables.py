"""Formatting the summary of an evaluation as text tables."""

from collections.abc import Mapping
from typing import Any

from bundles.metrics.cardiac_agreement import build_agreement_table
from bundles.metrics.statistics import build_detection_table, format_score_cells, format_table


def format_summary(summary: Mapping[str, Any]) -> str:
    """Return the scores by class as a Markdown table, followed by the site, detection and cardiac tables that apply.

    Args:
        summary: content of `summary.json`.
    """
    metrics = list(summary["mean"])
    case_description = "cases" if "masks" in summary else "cases not trained on"
    class_rows = [[name, *format_score_cells(scores)] for name, scores in summary["per_class"].items()]
    mean_row = ["mean", *format_score_cells(summary)]
    lines = [
        f"{summary['cases']} {case_description}, split {summary['split']}, {summary['protocol']} protocol, "
        "95% intervals:",
        format_table([["class", *metrics], *class_rows, mean_row]),
    ]

    site_scores = summary.get("per_site", {})
    if site_scores:
        site_rows = [[site, str(scores["cases"]), *format_score_cells(scores)] for site, scores in site_scores.items()]
        lines += ["", format_table([["site", "cases", *metrics], *site_rows])]

    detection_rows = build_detection_table(summary)
    if detection_rows:
        detection_table = format_table([["site", *metrics, "missed", "false"], *detection_rows])
        lines += ["", "Where the label shows the class:", detection_table]

    if summary["heart"]:
        lines += ["", format_table(build_agreement_table(summary["heart"]))]
    return "\n".join([*lines, summary["selection"]])

"""Aggregating scores over cases and classes, with bootstrap confidence intervals, and formatting the results."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

METRIC_NAMES = ("dice", "iou", "hd95", "surface_dice")
DISTANCE_METRICS = ("hd95",)  # all other metrics are fractions in [0, 1]
_BOOTSTRAP_SAMPLE_COUNT = 2000

type Row = Mapping[str, Any]


def estimate_mean(rows: Sequence[Row], metric: str) -> dict[str, Any]:
    """Return the mean over cases and then over classes, with its 95% bootstrap interval.

    Groups are resampled instead of cases, because two frames of one patient are not independent.

    Args:
        rows: one row for each case and class, with the keys "group" and "class".
        metric: key of the value to average. Rows without a value are skipped.

    Returns:
        "mean", which is None without any value, and "interval", which is None for fewer than two groups.
    """
    rows = [row for row in rows if row.get(metric) is not None]
    if not rows:
        return {"mean": None, "interval": None}
    groups, group_indices = np.unique([row["group"] for row in rows], return_inverse=True)
    classes, class_indices = np.unique([row["class"] for row in rows], return_inverse=True)
    sums = np.zeros((len(groups), len(classes)))
    counts = np.zeros_like(sums)
    np.add.at(sums, (group_indices, class_indices), [row[metric] for row in rows])
    np.add.at(counts, (group_indices, class_indices), 1)
    mean = float(np.mean(sums.sum(0) / counts.sum(0)))
    return {"mean": mean, "interval": _compute_bootstrap_interval(sums, counts) if len(groups) > 1 else None}


def compute_t_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return Student's 95% confidence interval of the mean of `values`, or None if there are fewer than two."""
    if len(values) < 2:
        return None
    margin = stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(len(values))
    return float(np.mean(values) - margin), float(np.mean(values) + margin)


def summarize_scores(rows: Sequence[Row], classes: Sequence[str], metrics: Sequence[str]) -> dict[str, Any]:
    """Aggregate the rows of `scores.csv` into the scores of `summary.json`.

    Args:
        rows: one row for each case and foreground class.
        classes: names of the foreground classes.
        metrics: names of the metrics to aggregate.

    Returns:
        The number of "cases", the "mean" and "interval" of each metric, and the same "per_class" and "where_present",
        which excludes the rows whose label lacks the class. With several sites, "per_site" summarizes each one.
    """
    summary = {
        "cases": len({row["case"] for row in rows}),
        **_estimate_metrics(rows, metrics),
        "where_present": _estimate_metrics([row for row in rows if row["true_size"]], metrics),
        "per_class": {
            name: _summarize_class([row for row in rows if row["class"] == name], metrics) for name in classes
        },
    }
    sites = sorted({row.get("site", "") for row in rows})
    if len(sites) > 1:
        summary["per_site"] = {
            site: summarize_scores([row for row in rows if row["site"] == site], classes, metrics) for site in sites
        }
    return summary


def build_detection_table(summary: Mapping[str, Any]) -> list[list[str]]:
    """Return one table row for each site, and one for all sites, from the result of `summarize_scores`.

    A row has the scores of the structures in the labels, and the numbers of false-negative and false-positive
    structures. The table is empty without such errors, because it would then repeat the overall scores.
    """
    if _sum_class_counts(summary, "missed") + _sum_class_counts(summary, "false") == 0:
        return []
    return [
        [
            site,
            *format_score_cells(scores["where_present"]),
            f"{_sum_class_counts(scores, 'missed')} of {_sum_class_counts(scores, 'present')}",
            f"{_sum_class_counts(scores, 'false')} of {_sum_class_counts(scores, 'absent')}",
        ]
        for site, scores in [*summary.get("per_site", {}).items(), ("all", summary)]
    ]


def format_score_cells(scores: Mapping[str, Any]) -> list[str]:
    """Return one table cell for each metric in `scores["mean"]`, with its interval from `scores["interval"]`."""
    return [format_score(metric, mean, scores["interval"][metric]) for metric, mean in scores["mean"].items()]


def format_score(metric: str, mean: float | None, interval: Sequence[float] | None = None) -> str:
    """Format a score and its interval: fractions in percent, distances unscaled, and None as a dash."""
    if mean is None:
        return "-"
    scale = 1 if metric in DISTANCE_METRICS else 100
    if not interval:
        return f"{scale * mean:.2f}"
    return f"{scale * mean:.2f} ({scale * interval[0]:.2f} to {scale * interval[1]:.2f})"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table with aligned columns. The first of `rows` is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    separator_row = ["-" * width for width in widths]
    lines = []
    for row in [rows[0], separator_row, *rows[1:]]:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _compute_bootstrap_interval(sums: np.ndarray, counts: np.ndarray) -> list[float]:
    """Return the 95% percentile interval of the mean, from score sums and counts of shape (group, class)."""
    group_count = len(sums)
    probabilities = np.full(group_count, 1 / group_count)
    weights = np.random.default_rng(0).multinomial(group_count, probabilities, _BOOTSTRAP_SAMPLE_COUNT)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a bootstrap sample can lack a rare class
        means = np.nanmean((weights @ sums) / (weights @ counts), axis=1)
    return np.percentile(means, [2.5, 97.5]).tolist()


def _estimate_metrics(rows: Sequence[Row], metrics: Sequence[str]) -> dict[str, Any]:
    """Return "mean" and "interval", each as a mapping from metric name to value."""
    estimates = {metric: estimate_mean(rows, metric) for metric in metrics}
    return {
        "mean": {metric: estimate["mean"] for metric, estimate in estimates.items()},
        "interval": {metric: estimate["interval"] for metric, estimate in estimates.items()},
    }


def _summarize_class(rows: Sequence[Row], metrics: Sequence[str]) -> dict[str, Any]:
    """Return the scores of one class, with its false negatives ("missed") and false positives ("false")."""
    positive_rows = [row for row in rows if row["true_size"]]
    negative_rows = [row for row in rows if not row["true_size"]]
    return {
        **_estimate_metrics(rows, metrics),
        "present": len(positive_rows),
        "missed": sum(1 for row in positive_rows if not row["predicted_size"]),
        "absent": len(negative_rows),
        "false": sum(1 for row in negative_rows if row["predicted_size"]),
    }


def _sum_class_counts(summary: Mapping[str, Any], key: str) -> int:
    """Sum one of the counts of `_summarize_class` over all classes."""
    return sum(class_summary[key] for class_summary in summary["per_class"].values())

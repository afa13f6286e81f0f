"""Paired comparison of two evaluations."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bundles.metrics.score_table import ScoreKey, ScoreTable, read_score_table
from bundles.metrics.statistics import estimate_mean, format_score, format_table
from bundles.utils.errors import MAX_LISTED_ITEMS, UserError, wrap_read_errors
from bundles.utils.files import read_json

type _RowPair = tuple[Mapping[str, Any], Mapping[str, Any]]


def compare_evaluations(directory_a: Path, directory_b: Path) -> str:
    """Return a table of the mean scores of two evaluations, and of their paired difference B - A.

    Cases are paired by name. A case is excluded if either model was trained on it, or if its two labels differ.

    Args:
        directory_a: output directory of the baseline's evaluation.
        directory_b: output directory of the evaluation to compare with it.

    Raises:
        UserError: if a file is unreadable, the protocols differ, or no case can be paired.
    """
    convention_a, metrics, table_a = _read_evaluation(directory_a)
    convention_b, _, table_b = _read_evaluation(directory_b)
    subject = f"{directory_a} and {directory_b}"
    if convention_a != convention_b:
        raise UserError(f"{subject} were scored by different conventions. Use one `--protocol` for both.")
    pairs = _pair_rows(table_a, table_b)
    if not pairs:
        raise UserError(
            f"{subject} have no case and class in common that neither model was trained on. "
            "Evaluate both on the same held-out cases."
        )

    paired_cases = {row["case"] for pair in pairs for row in pair}
    mismatched_cases = dict.fromkeys(row_a["case"] for row_a, row_b in pairs if not _have_equal_labels(row_a, row_b))
    mismatch_note = ""
    if mismatched_cases:
        names = _format_case_names(list(mismatched_cases))
        pairs = [(row_a, row_b) for row_a, row_b in pairs if row_a["case"] not in mismatched_cases]
        # Empty labels are equal in unrelated data sets too.
        if all(row_a.get("true_size") == "0" for row_a, _ in pairs):
            raise UserError(
                f"{subject} have different labels for cases with the same name ({names}). "
                "Evaluate both on the same data set."
            )
        mismatch_note = f"\nLeft out {len(mismatched_cases)} cases whose labels differ between A and B: {names}."

    unpaired_note = ""
    if unpaired_cases := sorted({case for case, _ in (*table_a, *table_b)} - paired_cases):
        names = _format_case_names(unpaired_cases)
        unpaired_note = f"\nLeft out {len(unpaired_cases)} cases that only one of A and B holds out: {names}."

    table = [["class", "metric", "A", "B", "B - A (95% interval)"]]
    for metric in metrics:
        table += _build_metric_rows(pairs, metric)
    case_count = len({row_a["case"] for row_a, _ in pairs})
    return (
        f"A: {directory_a}\nB: {directory_b}\n{case_count} cases in common. "
        f"A class that either evaluation left out for a case is left out for both.{unpaired_note}{mismatch_note}\n\n"
        f"{format_table(table)}"
    )


def _read_evaluation(directory: Path) -> tuple[str, list[str], ScoreTable]:
    """Return the description of an evaluation's protocol, its metric names, and the scores of its held-out cases."""
    with wrap_read_errors(directory, "the output directory of an evaluation"):
        summary = read_json(directory / "summary.json")
        metrics = list(summary["mean"])
        table = read_score_table(directory / "scores.csv", metrics, list(summary["per_class"]))
        return summary["convention"], metrics, table


def _pair_rows(table_a: ScoreTable, table_b: ScoreTable) -> list[_RowPair]:
    """Pair rows by case and class. Spreadsheets strip leading zeros, so "007" matches "7" if that is unambiguous."""
    normalized_a = {_strip_leading_zeros(key): row for key, row in table_a.items()}
    normalized_b = {_strip_leading_zeros(key): row for key, row in table_b.items()}
    if len(normalized_a) == len(table_a) and len(normalized_b) == len(table_b):
        table_a = normalized_a
        table_b = normalized_b
    return [(row, table_b[key]) for key, row in table_a.items() if key in table_b]


def _strip_leading_zeros(key: ScoreKey) -> ScoreKey:
    """Normalize a case name that consists of digits."""
    case_name, class_name = key
    return (str(int(case_name)), class_name) if case_name.isdecimal() else key


def _have_equal_labels(row_a: Mapping[str, Any], row_b: Mapping[str, Any]) -> bool:
    """Compare the label digests, or the voxel counts for evaluations up to version 0.3.0, which store no digest."""
    for column in ("label_digest", "true_size"):
        if row_a.get(column) and row_b.get(column):
            return bool(row_a[column] == row_b[column])
    return True


def _format_case_names(names: Sequence[str]) -> str:
    """Join the first `MAX_LISTED_ITEMS` names."""
    ellipsis = ", ..." if len(names) > MAX_LISTED_ITEMS else ""
    return ", ".join(names[:MAX_LISTED_ITEMS]) + ellipsis


def _build_metric_rows(pairs: Sequence[_RowPair], metric: str) -> list[list[str]]:
    """Return one table row for each class and, if there are several classes, one for their mean."""
    paired_scores = [
        {**row_a, "a": row_a[metric], "b": row_b[metric], "difference": row_b[metric] - row_a[metric]}
        for row_a, row_b in pairs
        if row_a[metric] is not None and row_b[metric] is not None
    ]
    classes = dict.fromkeys(row["class"] for row in paired_scores)
    subsets = [(name, [row for row in paired_scores if row["class"] == name]) for name in classes]
    if len(subsets) > 1:
        subsets.append(("mean", paired_scores))
    return [
        [
            name,
            metric,
            format_score(metric, estimate_mean(rows, "a")["mean"]),
            format_score(metric, estimate_mean(rows, "b")["mean"]),
            format_score(metric, **estimate_mean(rows, "difference")),
        ]
        for name, rows in subsets
    ]

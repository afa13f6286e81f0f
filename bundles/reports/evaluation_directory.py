"""Writing the files of an evaluation: the scores of each case, their summary and the report."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bundles.data.case import Case, strip_root_paths
from bundles.data.label_checks import LabelStatistics
from bundles.metrics.cardiac_agreement import build_cardiac_function_rows, compute_cardiac_agreement
from bundles.metrics.cardiac_structures import LEFT_VENTRICLE
from bundles.metrics.permutation import describe_class_permutation, find_class_permutation
from bundles.metrics.protocols import ScoreRow, ScoringProtocol
from bundles.metrics.statistics import summarize_scores
from bundles.reports.evaluation_report import write_report
from bundles.reports.spreadsheet import Table, write_spreadsheet
from bundles.reports.summary_tables import format_summary
from bundles.utils.errors import InputError
from bundles.utils.files import create_timestamped_directory, exists, is_dir, write_csv, write_json

log = logging.getLogger(__name__)

SCORES_FILE = "scores.csv"
SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"
CARDIAC_FUNCTION_FILE = "cardiac_function.csv"

_DEFAULT_PARENT_DIR = Path("evaluations")


@dataclass(frozen=True)
class CaseResult:
    """The scores of a case, or of one frame of a case.

    Attributes:
        case: the dataset entry.
        label_statistics: the statistics of its label, for the dataset checks.
        is_trained_on: whether the model was trained on the case.
        rows: the scores of each foreground class.
        preview_jpeg: the label beside the prediction.
        is_missing: whether there was no mask for the case.
        label_digests: the digest of each foreground class of the label.
        dice_matrix: the result of `compute_dice_matrix`. None for a single class.
        frame_index: the index along the label's fourth axis, if it has one.
    """

    case: Case
    label_statistics: LabelStatistics
    is_trained_on: bool
    rows: list[ScoreRow]
    preview_jpeg: bytes
    is_missing: bool
    label_digests: list[str]
    dice_matrix: np.ndarray | None
    frame_index: int | None


def check_evaluation_directory(output_dir: Path | None) -> None:
    """Raise `InputError` if `output_dir` contains an evaluation or is not writable. None means the default."""
    existing_files = _list_result_files(output_dir) if output_dir else []
    if output_dir and existing_files:
        raise InputError(
            output_dir,
            f"already contains an evaluation's {', '.join(existing_files)}. Choose another `--output_dir`, or omit it "
            f"to get a new directory under {_DEFAULT_PARENT_DIR}/.",
        )
    path = (output_dir or _DEFAULT_PARENT_DIR).absolute()
    existing_path = next(parent for parent in (path, *path.parents) if exists(parent))
    if not is_dir(existing_path) or not os.access(existing_path, os.W_OK):
        raise InputError(existing_path, "is not a writable directory. Choose another `--output_dir`.")


def write_evaluation(
    output_dir: Path | None,
    results: Sequence[CaseResult],
    errors: Sequence[str],
    classes: Sequence[str],
    protocol: ScoringProtocol,
    summary_metadata: Mapping[str, Any],
) -> None:
    """Write the files of an evaluation, and log its summary.

    Args:
        output_dir: where to write them, or None for a new directory.
        results: the scores of all cases.
        errors: the message for each case that could not be scored.
        classes: the names of the foreground classes.
        protocol: the protocol by which the cases were scored.
        summary_metadata: the entries of the summary that describe what was evaluated.
    """
    results_by_name = _name_results(results)
    rows = _build_score_rows(results_by_name, classes)
    held_out_rows = protocol.pool_rows([row for row in rows if not row["trained_on"]])
    training_rows = protocol.pool_rows([row for row in rows if row["trained_on"]])
    training_names = list(dict.fromkeys(row["case"] for row in training_rows))
    missing_names = [name for name, result in results_by_name.items() if result.is_missing]
    permutations = _find_permutations(results, classes)
    training_summary = summarize_scores(training_rows, classes, protocol.metrics)
    phase_rows = _drop_intermediate_frames(held_out_rows, results_by_name)
    summary = {
        **summary_metadata,
        **summarize_scores(held_out_rows, classes, protocol.metrics),
        "trained_on": {"cases": training_names, "mean": training_summary["mean"]},
        "failed": list(errors),
        "missing": missing_names,
        "heart": compute_cardiac_agreement(phase_rows),
        "class_permutations": permutations,
    }

    output_dir = output_dir or create_timestamped_directory(_DEFAULT_PARENT_DIR, summary_metadata["bundle"])
    if _list_result_files(output_dir):  # of an evaluation that has finished in the meantime
        output_dir = create_timestamped_directory(output_dir, summary_metadata["bundle"])
    previews = {name: result.preview_jpeg for name, result in results_by_name.items()}
    write_csv(output_dir / SCORES_FILE, held_out_rows + training_rows)
    if function_rows := build_cardiac_function_rows(phase_rows):
        write_spreadsheet(output_dir / CARDIAC_FUNCTION_FILE, Table(list(function_rows[0]), function_rows))
    write_json(output_dir / SUMMARY_FILE, summary)
    write_report(output_dir / REPORT_FILE, summary, held_out_rows + training_rows, previews)

    if training_names:
        log.warning(
            "The model was trained on %d of these cases or on their groups. They are excluded from the means.",
            len(training_names),
        )
    if missing_names:
        log.warning("%d cases have no mask, and count as missed: %s.", len(missing_names), ", ".join(missing_names))
    log.info("%s\nSee %s", format_summary(summary), output_dir / REPORT_FILE)
    for permutation in permutations:
        log.warning("%s", describe_class_permutation(permutation))


def _list_result_files(directory: Path) -> list[str]:
    """Return the names of the evaluation files that exist in `directory`."""
    names = (SCORES_FILE, SUMMARY_FILE, REPORT_FILE, CARDIAC_FUNCTION_FILE)
    return [name for name in names if exists(directory / name)]


def _name_results(results: Sequence[CaseResult]) -> dict[str, CaseResult]:
    """Sort the results, and name them without absolute paths. An image that is listed again gets a number."""
    results_by_name = {}
    name_counts = Counter[str]()
    for result in sorted(results, key=lambda result: (result.case.name, result.label_statistics.path)):
        name = strip_root_paths(result.case.name, result.case.roots)
        if result.frame_index is not None:
            name = f"{name}_frame{result.frame_index + 1:02}"
        name_counts[name] += 1
        unique_name = name if name_counts[name] == 1 else f"{name} #{name_counts[name]}"
        results_by_name[unique_name] = result
    return results_by_name


def _build_score_rows(results_by_name: Mapping[str, CaseResult], classes: Sequence[str]) -> list[ScoreRow]:
    """Return the rows of `scores.csv`. A case counts as trained on if any case of its group does."""
    training_groups = {result.case.group for result in results_by_name.values() if result.is_trained_on}
    return [
        {
            "case": name,
            "class": class_name,
            **scores,
            "group": strip_root_paths(result.case.group, result.case.roots),
            "trained_on": result.case.group in training_groups,
            "site": result.case.site,
            "label_digest": label_digest,
        }
        for name, result in results_by_name.items()
        for class_name, scores, label_digest in zip(classes, result.rows, result.label_digests, strict=True)
    ]


def _drop_intermediate_frames(rows: Sequence[ScoreRow], results_by_name: Mapping[str, CaseResult]) -> list[ScoreRow]:
    """Of a 4D label's frames, keep end-diastole and end-systole: the largest and the smallest left ventricle."""
    sizes_by_label: dict[Path, dict[str, int]] = defaultdict(dict)
    for row in rows:
        result = results_by_name[row["case"]]
        if result.frame_index is not None and row["class"] == LEFT_VENTRICLE:
            sizes_by_label[result.label_statistics.path][row["case"]] = row["true_size"]
    intermediate_names = set()
    for sizes in sizes_by_label.values():
        intermediate_names.update(sorted(sizes, key=sizes.__getitem__)[1:-1])
    return [row for row in rows if row["case"] not in intermediate_names]


def _find_permutations(results: Collection[CaseResult], classes: Sequence[str]) -> list[dict[str, Any]]:
    """Find the class permutation of each site, because sites can number the classes differently."""
    matrices_by_site = defaultdict(list)
    for result in results:
        if result.dice_matrix is not None and not result.is_missing:
            matrices_by_site[result.case.site].append(result.dice_matrix)
    permutations = {site: find_class_permutation(matrices, classes) for site, matrices in matrices_by_site.items()}
    return [{"site": site, **permutation} for site, permutation in permutations.items() if permutation]

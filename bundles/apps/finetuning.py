"""Fine-tuning a bundle's model, and comparing the result with the original on held-out cases."""

import logging
import shlex
import shutil
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bundles.apps.cross_validation import run_cross_validation
from bundles.apps.runs import (
    check_empty_directory,
    check_same_request,
    describe_options,
    resolve_training_keys,
    train_or_resume,
)
from bundles.config.provenance import REQUIRED_COMPONENTS
from bundles.config.runner import run_bundle
from bundles.data.case import strip_root_paths
from bundles.data.splits import ALL_FOLDS, Split
from bundles.engines.run_directory import RUN_FILE
from bundles.metrics.paired_dice import DicePair, PairedDice, compare_paired_dice
from bundles.metrics.score_table import read_score_table
from bundles.models.installation import format_install_command, install_model
from bundles.models.store import has_model, load_model
from bundles.reports.evaluation_directory import SCORES_FILE
from bundles.utils.errors import InputError, UserError, wrap_read_errors
from bundles.utils.files import exists, lock_directory, read_json, remove_stale_partial_files, write_json

log = logging.getLogger(__name__)

STATE_FILE = "finetune.json"
COMPARISON_FILE = "verdict.json"
BASELINE_DIR = "baseline"  # a copy of the bundle's model, which an installation does not affect
BEFORE_DIR = "before"  # the evaluation of the baseline
AFTER_DIR = "after"  # the cross-validation, or the evaluation of the final model
MODEL_DIR = "model"  # the training run of the final model

DEFAULT_FOLD_COUNT = 5
MIN_HOLDOUT_GROUP_COUNT = 20  # with fewer validation groups, cross-validation gives a much narrower interval

_JOB_NAME = "fine-tuning"
_EVALUATION_OPTIONS = ("dataset_dir", "device", "precision", "orientation")
_CONCLUSIONS = {
    "better": "Fine-tuning improved the model.",
    "worse": "Fine-tuning made the model worse.",
    "inconclusive": "These cases do not show whether fine-tuning helped: the interval includes 0.",
}


def run_finetuning(
    bundle_root: Path, output_dir: Path, folds: int | None = None, install: bool | str = "auto", **options: Any
) -> str:
    """Fine-tune the bundle's model, compare it with the original, and write `verdict.json`.

    With cross-validation, the models are compared on the folds, and the final one is trained on all cases. Otherwise
    one model is trained, and compared on the validation cases. Test cases are not used. A repeated call resumes.

    Args:
        bundle_root: the bundle's directory.
        output_dir: a new directory, or that of a fine-tuning to resume.
        folds: the number of folds. By default, cross-validation is used unless the dataset defines its validation
            cases or has `MIN_HOLDOUT_GROUP_COUNT` validation groups.
        install: True, False, or "auto" to install the model if the interval of the difference lies above 0.
        options: overrides of the training config. `dataset_dir` is required.

    Returns:
        The comparison as text.

    Raises:
        UserError: if the bundle has no model, fewer than two groups can be compared, or `output_dir` holds other files
            or a fine-tuning with other options.
    """
    if not has_model(bundle_root / "models"):
        raise InputError(bundle_root, "has no model to fine-tune. Train its first model with `medseg train`.")
    # The options and the dataset are checked first, so that an error in them leaves no directory behind.
    (split,) = resolve_training_keys(bundle_root, "cases", **options, finetune=True)
    if folds is None:
        folds = _choose_fold_count(split)
    if folds is not None:
        (split,) = resolve_training_keys(bundle_root, "cases", **options, finetune=True, folds=folds, fold=0)
    remove_stale_partial_files(output_dir)
    if not exists(output_dir / STATE_FILE):
        check_empty_directory(output_dir, _JOB_NAME)

    with lock_directory(output_dir, wait=False):
        state = {
            "format_version": 1,
            "options": describe_options(bundle_root, {**options, "folds": folds}),
            "cases": sorted(strip_root_paths(case.name, case.roots) for case in split.train + split.val),
        }
        if exists(output_dir / MODEL_DIR / RUN_FILE) or exists(output_dir / AFTER_DIR / "fold_0" / RUN_FILE):
            with wrap_read_errors(output_dir / STATE_FILE, "the state of a fine-tuning"):
                check_same_request(output_dir, _JOB_NAME, read_json(output_dir / STATE_FILE), state)
        else:
            write_json(output_dir / STATE_FILE, state)
            _evaluate_baseline(bundle_root, output_dir, folds, options)
        _train_models(bundle_root, output_dir, folds, options)
        comparison = _compare_evaluations(output_dir)
        is_installed, installation_message = _install_final_model(bundle_root, output_dir, comparison, install)
        summary = {
            "outcome": comparison.outcome,
            **asdict(comparison),
            "folds": folds,
            "baseline_sha256": load_model(output_dir / BASELINE_DIR).metadata.sha256,
            "model_sha256": load_model(output_dir / MODEL_DIR).metadata.sha256,
            "installed": is_installed,
        }
        write_json(output_dir / COMPARISON_FILE, summary)
    return _format_comparison(output_dir, comparison, folds, installation_message)


def _choose_fold_count(split: Split) -> int | None:
    """Return the default number of folds, or None if the validation cases of `split` give the comparison."""
    group_count = len({case.group for case in split.train + split.val})
    if group_count < 2:
        raise UserError(
            f"The dataset has {group_count} patients or groups of near-duplicate images apart from its test cases, "
            "expected at least 2 for a held-out comparison. Add cases, or use `medseg train --finetune True`."
        )
    if split.is_validation_explicit or len({case.group for case in split.val}) >= MIN_HOLDOUT_GROUP_COUNT:
        return None
    return min(DEFAULT_FOLD_COUNT, group_count)


def _evaluate_baseline(bundle_root: Path, output_dir: Path, folds: int | None, options: Mapping[str, Any]) -> None:
    """Copy and score the bundle's model, and check that the comparison is possible before any training."""
    load_model(bundle_root / "models").save_to_directory(output_dir / BASELINE_DIR)
    selection: dict[str, Any] = {"split": "val"}
    if folds:  # the cases of all folds, under the name that the cross-validation's report uses
        selection = {"folds": folds, "fold": ALL_FOLDS, "split": "train", "scoring#split": f"{folds} folds"}
    log.info("Scoring the bundle's model before fine-tuning.")
    _evaluate_model(bundle_root, output_dir / BASELINE_DIR, output_dir / BEFORE_DIR, options, **selection)
    rows = read_score_table(output_dir / BEFORE_DIR / SCORES_FILE, ["dice"]).values()
    group_count = len({row["group"] for row in rows})
    if group_count < 2:
        cases = "cases" if folds else "validation cases"
        remedy = "Add new cases" if folds else "Add new cases, cross-validate with `--folds`"
        raise UserError(
            f"The dataset's {cases} include {group_count} patients or groups that the bundle's model was not trained "
            f"on, expected at least 2 for the comparison. {remedy}, or use `medseg train --finetune True`."
        )


def _evaluate_model(
    bundle_root: Path, model_dir: Path, report_dir: Path, options: Mapping[str, Any], **selection: Any
) -> None:
    """Write the evaluation of `model_dir` to `report_dir`, replacing one that may be incomplete."""
    if exists(report_dir):
        shutil.rmtree(report_dir)
    overrides = {key: options.get(key) for key in _EVALUATION_OPTIONS}
    if load_model(model_dir).metadata.components.keys() & REQUIRED_COMPONENTS:
        overrides["overlay"] = options.get("overlay")
    run_bundle(bundle_root, "evaluation", model_dir=model_dir, output_dir=report_dir, **overrides, **selection)


def _train_models(bundle_root: Path, output_dir: Path, folds: int | None, options: Mapping[str, Any]) -> None:
    """Train the final model, and write the scores of fine-tuned models on held-out cases."""
    options = {**options, "finetune": output_dir / BASELINE_DIR}
    if folds:
        log.info("Cross-validating the fine-tuning in %d folds.", folds)
        run_cross_validation(bundle_root, output_dir / AFTER_DIR, **options, folds=folds)
        log.info("Training the final model on all cases.")
        train_or_resume(bundle_root, output_dir / MODEL_DIR, **options, folds=folds, fold=ALL_FOLDS)
    else:
        # Selecting the best epoch by the validation cases would bias the comparison.
        train_or_resume(bundle_root, output_dir / MODEL_DIR, **options, **{"experiment#changes#keep_best": False})
        _evaluate_model(bundle_root, output_dir / MODEL_DIR, output_dir / AFTER_DIR, options, split="val")


def _compare_evaluations(output_dir: Path) -> PairedDice:
    """Pair the scores of the cases that neither the baseline nor the fine-tuned model was trained on."""
    rows_before = read_score_table(output_dir / BEFORE_DIR / SCORES_FILE, ["dice"])
    rows_after = read_score_table(output_dir / AFTER_DIR / SCORES_FILE, ["dice"])
    pairs_by_case: dict[tuple[str, str], list[DicePair]] = defaultdict(list)
    for key, row in rows_after.items():
        if key not in rows_before:
            continue
        if row["label_digest"] != rows_before[key]["label_digest"]:
            raise InputError(output_dir, f"was started with another label for {row['case']}. Use a new `--output_dir`.")
        pairs_by_case[row["group"], row["case"]].append((rows_before[key]["dice"], row["dice"]))
    if not pairs_by_case:
        raise InputError(output_dir, "has no held-out case: each has a copy among the training cases. Remove those.")
    return compare_paired_dice((group, pairs) for (group, _), pairs in pairs_by_case.items())


def _install_final_model(
    bundle_root: Path, output_dir: Path, comparison: PairedDice, install: bool | str
) -> tuple[bool, str]:
    """Apply the `install` option. Return whether the bundle now has the final model, and a message."""
    model = load_model(output_dir / MODEL_DIR)
    current_weights = load_model(bundle_root / "models").weights
    if current_weights == model.weights:
        return True, "The bundle has the fine-tuned model."
    # The comparison does not apply to a model that was installed in the meantime.
    has_baseline = current_weights == load_model(output_dir / BASELINE_DIR).weights
    if install is True or (install == "auto" and comparison.outcome == "better" and has_baseline):
        return True, install_model(model, bundle_root)
    reason = "" if has_baseline else ", which is no longer the one that was compared"
    command = format_install_command(bundle_root, output_dir / MODEL_DIR)
    return False, f"The bundle keeps its model{reason}. To install the fine-tuned one: {command}"


def _format_comparison(output_dir: Path, comparison: PairedDice, folds: int | None, installation_message: str) -> str:
    """Return the comparison for the terminal, with Dice in percent."""
    method = f"{folds}-fold cross-validation" if folds else "validation cases"
    interval = "no interval from a single group"
    if comparison.interval:
        interval = "95% interval {:+.2f} to {:+.2f}".format(*(100 * bound for bound in comparison.interval))
    compare_command = shlex.join(["medseg", "compare", str(output_dir / BEFORE_DIR), str(output_dir / AFTER_DIR)])
    lines = [
        f"Dice on {comparison.case_count} held-out cases in {comparison.group_count} groups ({method}):",
        f"  before      {100 * comparison.dice_before:6.2f}",
        f"  after       {100 * comparison.dice_after:6.2f}",
        f"  difference  {100 * comparison.difference:+6.2f} ({interval})",
        _CONCLUSIONS[comparison.outcome],
        installation_message,
        f"The comparison is in {output_dir / COMPARISON_FILE}. For each class and metric: {compare_command}",
    ]
    return "\n".join(lines)

"""Cross-validation: a training run for each fold, and one report from the masks of each fold's held-out cases."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bundles.apps.runs import (
    check_empty_directory,
    check_same_request,
    describe_options,
    resolve_training_keys,
    train_or_resume,
)
from bundles.config.provenance import REQUIRED_COMPONENTS
from bundles.data.case import Case, strip_root_paths
from bundles.data.case_transforms import get_case
from bundles.data.folds import check_fold
from bundles.engines.pipeline import InferencePipeline
from bundles.engines.run_directory import RUN_FILE
from bundles.handlers.evaluation_saver import EvaluationSaver
from bundles.io.image import get_stem
from bundles.io.mask_writer import get_mask_path, write_mask
from bundles.models.ensemble import CROSSVAL_FILE, CrossvalState, read_crossval_state
from bundles.models.store import load_model
from bundles.reports.evaluation_directory import REPORT_FILE, SCORES_FILE, SUMMARY_FILE
from bundles.transforms.io import get_source_image
from bundles.utils.errors import InputError, wrap_read_errors
from bundles.utils.files import exists, lock_directory, read_json, remove_stale_partial_files, write_json
from bundles.utils.reference import Item

log = logging.getLogger(__name__)

_JOB_NAME = "cross-validation"


def run_cross_validation(bundle_root: Path, output_dir: Path, **options: Any) -> None:
    """Train the folds that have not finished, and write the masks and the report.

    Args:
        bundle_root: the bundle's directory. Its model is not replaced.
        output_dir: a new directory, or that of a cross-validation to resume.
        options: overrides of the training config. `dataset_dir` and `folds` are required.

    Raises:
        InputError: if `output_dir` holds other files, or a cross-validation with other options or cases.
    """
    check_fold(options["folds"], 0)
    # The dataset is read first, so that an error in it leaves no directory behind.
    split, label_codes, device = resolve_training_keys(bundle_root, "cases", "label_codes", "device", **options, fold=0)
    cases = sorted(split.train + split.val, key=lambda case: case.fold)
    remove_stale_partial_files(output_dir)
    if not exists(output_dir / CROSSVAL_FILE) and not exists(output_dir / "fold_0" / RUN_FILE):
        check_empty_directory(output_dir, _JOB_NAME)

    with lock_directory(output_dir, wait=False):
        state = _load_state(bundle_root, output_dir, options, cases)
        for fold in range(len(state["finished"]), options["folds"]):
            run_dir = output_dir / f"fold_{fold}"
            train_or_resume(bundle_root, run_dir, **options, fold=fold)
            state["finished"].append(run_dir.name)
            write_json(output_dir / CROSSVAL_FILE, state)
        if exists(output_dir / REPORT_FILE):
            log.info("The cross-validation has finished. See %s", output_dir / REPORT_FILE)
            return
        for name in (SCORES_FILE, SUMMARY_FILE):  # of an interrupted report
            (output_dir / name).unlink(missing_ok=True)
        _write_report(bundle_root, output_dir, cases, label_codes, device, options)


def _load_state(
    bundle_root: Path, output_dir: Path, options: Mapping[str, Any], cases: Sequence[Case]
) -> CrossvalState:
    """Return the stored state. Once a fold has started, `options` and the folds of `cases` must match it."""
    initial_state = CrossvalState(
        format_version=1,
        options=describe_options(bundle_root, options),
        finished=[],
        cases=sorted([strip_root_paths(case.name, case.roots), case.fold] for case in cases),
    )
    if not exists(output_dir / "fold_0" / RUN_FILE):
        write_json(output_dir / CROSSVAL_FILE, initial_state)
    state = read_crossval_state(output_dir)
    if state is None:
        # The state is stored only after fold 0 has resumed, which checks the data and the remaining options.
        _check_training_length(output_dir / "fold_0", options)
        log.warning("%s is missing or damaged. It is rebuilt from the runs of the folds.", output_dir / CROSSVAL_FILE)
        return initial_state
    check_same_request(output_dir, _JOB_NAME, state, initial_state)
    return state


def _check_training_length(run_dir: Path, options: Mapping[str, Any]) -> None:
    """Raise `InputError` if `options` would change the length of the run, which only `--resume` permits."""
    with wrap_read_errors(run_dir / RUN_FILE, "a run's settings"):
        recipe = read_json(run_dir / RUN_FILE)["record"]["recipe"]
    for key in ("epochs", "minutes"):
        if options.get(key) not in (None, recipe.get(key)):
            raise InputError(
                run_dir,
                f"was trained with {key} {recipe.get(key)}, but `--{key}` is {options[key]}. "
                "Repeat the first command, or choose another `--output_dir`.",
            )


def _write_report(
    bundle_root: Path,
    output_dir: Path,
    cases: Sequence[Case],
    label_codes: Mapping[str, int],
    device: torch.device,
    options: Mapping[str, Any],
) -> None:
    """Segment each of `cases`, which are sorted by fold, with its fold's model, and write the evaluation."""
    run_dirs = [output_dir / f"fold_{fold}" for fold in range(options["folds"])]
    metadata = load_model(run_dirs[0]).metadata
    needs_overlay = bool(metadata.components.keys() & REQUIRED_COMPONENTS) and options.get("overlay")
    overlays = [Path(options["overlay"]).expanduser()] if needs_overlay else []
    precision = options.get("precision", "auto")

    @lru_cache(maxsize=1)
    def load_pipeline(fold: int) -> InferencePipeline:
        return InferencePipeline.from_config(bundle_root, run_dirs[fold], device, overlays, precision=precision)

    def segment_case(item: Item) -> tuple[np.ndarray, Collection[str]]:
        case = get_case(item)
        image = get_source_image(item)
        pipeline = load_pipeline(case.fold)
        mask = pipeline.predict_mask(image)
        fold_metadata = pipeline.model.metadata
        path = get_mask_path(output_dir / "masks", _get_relative_stem(case), image.is_2d)
        write_mask(path, mask, image, len(fold_metadata.classes), fold_metadata.sha256[:12], fold_metadata.label_values)
        return mask, fold_metadata.trained_on

    selection = "A fold's score did not select its model."
    if metadata.recipe.selects_by_validation:
        selection = "A fold's score also selected its model, so it is biased optimistically."
    saver = EvaluationSaver(metadata, bundle_root, f"{len(run_dirs)} folds", output_dir=output_dir)
    saver.summary_metadata |= {
        "model": None,
        "masks": "masks",
        "selection": f"Each case was segmented by the model of the fold that held it out. {selection}",
    }
    saver.score_cases(cases, label_codes, segment_case)


def _get_relative_stem(case: Case) -> Path:
    """Return the name of the case's site joined with its image's path in the dataset, without a suffix."""
    path = Path(strip_root_paths(os.path.abspath(case.image.path), case.roots))
    return Path(Path(case.site).name, path.parent, get_stem(path))

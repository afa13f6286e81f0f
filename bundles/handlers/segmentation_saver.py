"""Write the results of segmenting a file or a directory."""

import logging
import os
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future
from hashlib import sha256
from pathlib import Path
from typing import Any

from ignite.engine import Events

from bundles import __version__
from bundles.config.context import WorkflowContext
from bundles.config.provenance import describe_custom_components
from bundles.data.case import strip_root_paths
from bundles.data.case_loader import get_failure_log
from bundles.data.orientation import orient_source
from bundles.io.discovery import find_inputs
from bundles.io.image import ImageSource, MedicalImage, get_stem
from bundles.io.orientation import parse_orientation
from bundles.io.reader import is_dicom
from bundles.io.writers.registry import check_sources, parse_formats
from bundles.models.store import Model
from bundles.reports.case_results import CaseOutcome, OutputOptions, OutputPaths, Prediction
from bundles.reports.case_summaries import CaseSummary
from bundles.reports.output_directory import OutputDirectory
from bundles.transforms.io import get_source_image
from bundles.transforms.restore import convert_tensor_to_mask
from bundles.utils import distributed
from bundles.utils.concurrency import submit_tasks
from bundles.utils.errors import MAX_LISTED_ITEMS, InputError, UserError, parse_flag
from bundles.utils.reference import Item, Reference

log = logging.getLogger(__name__)

_STATUS_DESCRIPTIONS = {
    "finished": "already finished",
    "corrected": "corrected and measured again",
    "external": "kept as they were",
}


class SegmentationSaver:
    """A handler that writes each case's files in threads while the next case is segmented, and then the tables.

    MONAI's `SaveImaged` would replace a corrected mask or that of another image, and writes no measurements.

    Args:
        model: the model that segments.
        context: the config's `@context`. A mask is finished only if it was made with the same custom components.
        bundle_root: the bundle's directory, whose name the tables give.
        input_path: the file or directory to segment.
        output_dir: where the results are written.
        orientation: the axis codes of volumes whose header has none.
        options: the other values that affect a mask, such as the precision.
        previews: also write the previews, and the slices that the review page shows.
        skip_finished: skip an image whose mask was made by the same model with the same options.
        probabilities: write the probabilities, which `Restored` must provide.
        formats: further formats in which each mask is written, as a list or with commas between them.

    Attributes:
        needs_statistics: whether the evaluator should collect `PredictionStatistics`.
    """

    def __init__(
        self,
        model: Model,
        context: WorkflowContext,
        bundle_root: str | Path,
        input_path: str | Path | None,
        output_dir: str | Path,
        orientation: str | None = None,
        options: Sequence[Any] = (),
        previews: bool = True,
        skip_finished: bool = True,
        probabilities: bool = False,
        formats: str | Sequence[str] | None = None,
    ) -> None:
        self.settings = model.preprocessing
        self.input_path = input_path
        self.output_dir = Path(output_dir)
        self.orientation = parse_orientation(orientation)
        self.skip_finished = parse_flag("skip_finished", skip_finished)
        self.output_options = OutputOptions(
            parse_flag("previews", previews),
            parse_flag("probabilities", probabilities),
            parse_formats(formats, self.settings.is_2d),
        )
        starts_at_uncertain_slice = self.output_options.previews and not self.settings.is_2d
        self.needs_statistics = bool(model.metadata.calibration) or starts_at_uncertain_slice
        config_hash = _compute_config_hash(model, context, [*options, self.orientation])
        bundle_name = Path(bundle_root).resolve().name
        self._outputs = OutputDirectory(self.output_dir, bundle_name, model.metadata, config_hash, self.output_options)
        self._image_paths: dict[str, Path] = {}
        self._pending_writes: deque[Future[None]] = deque()
        self._outcomes: list[CaseOutcome] = []
        self._skipped_outcomes: list[CaseOutcome] = []
        self._format_warning = ""

    def list_inputs(self) -> list[Item]:
        """Return an item with "image" and "name" for each image in `input_path` that has to be read."""
        if self.input_path is None:
            return []
        if not isinstance(self.input_path, str | Path):
            raise UserError("`--dataset_dir` names one file or directory to segment. Only labelled data can be a list.")
        sources = find_inputs(Path(self.input_path), self.settings.is_2d, self.settings.file_channels)
        self._format_warning = _check_formats(self.output_options.formats, list(sources.values()))
        # All ranks must shard the same list, and a case could finish between the checks of two ranks.
        may_skip = self.skip_finished and not distributed.is_torchrun_process()
        self._skipped_outcomes = []
        items: list[Item] = []
        for index, (name, unoriented_source) in enumerate(sources.items(), 1):
            source = orient_source(unoriented_source, self.orientation)
            outcome = self._outputs.find_finished_case(name.as_posix(), source)
            # An evaluator with an empty `DataLoader` fires no events, and the tables would not be written.
            is_only_item = index == len(sources) and not items
            if outcome and may_skip and not is_only_item:
                self._skipped_outcomes.append(outcome)
            else:
                items.append({"image": source, "name": name.as_posix()})
        return items

    def filter_pending_case(self, item: Item) -> Item | None:
        """Return the loaded `item` with its "output_paths", or None if its mask is finished or must not be replaced."""
        image = get_source_image(item)
        case_name = _get_case_name(item, image.path)
        first_path = self._image_paths.setdefault(case_name, image.path)
        if first_path != image.path:
            raise InputError(image.path, f"has the same name as {first_path}. Segment their parent directory instead.")
        paths = self._outputs.resolve_paths(case_name, image.is_2d)
        if outcome := self._outputs.reuse_mask(paths, image, self.skip_finished):
            self._outcomes.append(outcome)
            return None
        return {**item, "output_paths": Reference(case_name, paths)}

    def attach(self, evaluator: Any) -> None:
        """Register this handler with `evaluator`."""
        self._failure_log = get_failure_log(evaluator.data_loader)
        self._failure_log.case_count += len(self._skipped_outcomes)
        evaluator.add_event_handler(Events.STARTED, self._start_run)
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._save_batch)
        evaluator.add_event_handler(Events.COMPLETED, self._finish_run)

    def _start_run(self) -> None:
        if not self._failure_log.case_count:
            raise UserError("Name the file or directory to segment with `--dataset_dir`.")
        self._outputs.initialize_manifest()
        self._outcomes = list(self._skipped_outcomes)

    def _save_batch(self, evaluator: Any) -> None:
        tasks = []
        for item, output in zip(evaluator.state.batch, evaluator.state.output, strict=True):
            # A loader other than `CaseDataLoader` has not filtered its items.
            pending_item = item if "output_paths" in item else self.filter_pending_case(item)
            if pending_item is None:
                continue
            mask = convert_tensor_to_mask(output["pred"])
            prediction = Prediction(mask, output.get("statistics"), output.get("probabilities"))
            if self.output_options.probabilities and prediction.probabilities is None:
                raise UserError('Probabilities need bundles.Restored with "probabilities": true in `postprocessing`.')
            tasks.append((pending_item["output_paths"].target, get_source_image(item), prediction))
        self._wait_for_writes()
        self._pending_writes += submit_tasks(lambda task: self._write_case(*task), tasks)

    def _write_case(self, paths: OutputPaths, image: MedicalImage, prediction: Prediction) -> None:
        try:
            self._outcomes.append(self._outputs.write_case(paths, image, prediction))
        except (UserError, OSError) as error:
            self._failure_log.add_failure({"image": image.path, "name": paths.case}, error)

    def _wait_for_writes(self) -> None:
        while self._pending_writes:
            self._pending_writes.popleft().result()

    def _finish_run(self) -> None:
        self._wait_for_writes()
        outcomes = distributed.all_gather_items(self._outcomes)
        failures = distributed.all_gather_items(self._failure_log.failures)
        if distributed.is_main_process():
            roots = [Path(os.path.abspath(path)) for path in (self.input_path, self.output_dir) if path]
            errors = {
                _get_case_name(item, item["image"]): strip_root_paths(message, roots) for item, message in failures
            }
            _log_replaced_masks(outcomes, self._outputs.model_id)
            summaries, review_path = self._outputs.write_summaries(outcomes, errors)
            _log_notes(summaries)
            if self._format_warning:
                log.warning("%s", self._format_warning)
            if outcomes:
                self._log_counts(outcomes, summaries, review_path)
        self._failure_log.raise_failures()

    def _log_counts(self, outcomes: Sequence[CaseOutcome], summaries: Sequence[CaseSummary], review_path: Path) -> None:
        status_counts = Counter(outcome.status for outcome in outcomes)
        written_count = status_counts.pop("written", 0)
        other_counts = "".join(f", {count} {_STATUS_DESCRIPTIONS[status]}" for status, count in status_counts.items())
        result_path = outcomes[0].paths.mask if len(outcomes) == 1 else self.output_dir
        log.info("Masks: %d written%s. See %s", written_count, other_counts, result_path)

        flag_counts = Counter(flag for summary in summaries for flag in summary.flags).most_common()
        flag_list = f" ({', '.join(f'{count} {flag}' for flag, count in flag_counts)})" if flag_counts else ""
        flagged_count = sum(bool(summary.flags) for summary in summaries)
        log.info(
            "%d of %d cases are flagged%s. Review them in %s", flagged_count, len(outcomes), flag_list, review_path
        )


def _check_formats(formats: Sequence[str], sources: Sequence[ImageSource]) -> str:
    """Return a warning that names the inputs that a DICOM format does not support. Raise if it supports none."""
    try:
        check_sources(formats, sources)
    except UserError as error:
        if not any(is_dicom(source.files[0]) for source in sources if not source.error_message):
            raise
        return f"Some masks were not written in every format. {error}"
    return ""


def _compute_config_hash(model: Model, context: WorkflowContext, options: Sequence[Any]) -> str:
    """Return a digest of everything but the image that determines a mask."""
    metadata = model.metadata
    model_values = (metadata.sha256, metadata.recipe, metadata.calibration, metadata.label_values)
    values = (__version__, *model_values, str(options).lower(), describe_custom_components(context.config))
    return sha256(repr(values).encode()).hexdigest()[:12]


def _get_case_name(item: Item, image: Any) -> str:
    """Return the item's "name". An item of a custom dataset may have none, and is named after its file."""
    return Path(item.get("name") or get_stem(Path(getattr(image, "path", image)))).as_posix()


def _log_notes(summaries: Sequence[CaseSummary]) -> None:
    notes = [f"{summary.case}: {note}" for summary in summaries if summary.flags for note in summary.notes]
    for note in notes[:MAX_LISTED_ITEMS]:
        log.warning("%s", note)
    if len(notes) > MAX_LISTED_ITEMS:
        log.warning("The tables have %d more such notes.", len(notes) - MAX_LISTED_ITEMS)


def _log_replaced_masks(outcomes: Sequence[CaseOutcome], model_id: str) -> None:
    """Log how many masks of other weights or options were replaced, for each of the earlier weights."""
    mask_counts = Counter(outcome.replaced_model for outcome in outcomes if outcome.replaced_model is not None)
    for replaced_model, mask_count in mask_counts.most_common():
        if not replaced_model:
            origin = "weights or options that are not on record"
        elif replaced_model == model_id:
            origin = f"the same weights, {replaced_model}, with other options, calibration or package version"
        else:
            origin = f"the weights {replaced_model}"
        log.warning(
            "Replaced %d mask(s) made by %s. The new masks are from the weights %s.", mask_count, origin, model_id
        )

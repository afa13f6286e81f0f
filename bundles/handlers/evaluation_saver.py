"""Scoring masks against the labels of a dataset."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Events
from monai.data import Dataset
from monai.transforms import Compose

from bundles.data.case import Case, strip_root_paths
from bundles.data.case_loader import CaseDataLoader, FailureLog, get_failure_log
from bundles.data.case_transforms import LoadLabeld, ResolveCased, get_case, get_fingerprints
from bundles.data.external_masks import ExternalMasks
from bundles.data.fingerprints import compute_fingerprints
from bundles.data.frames import iterate_labeled_frames
from bundles.data.label_checks import LabelStatistics, check_labels, check_labels_early
from bundles.io.channel_files import check_sequences
from bundles.metrics.label_digests import compute_label_digests
from bundles.metrics.permutation import compute_dice_matrix
from bundles.metrics.protocols import find_protocol
from bundles.models.metadata import ModelMetadata
from bundles.reports.evaluation_directory import CaseResult, check_evaluation_directory, write_evaluation
from bundles.reports.evaluation_report import render_case_jpeg
from bundles.transforms.io import LoadMedicalImaged, get_source_image
from bundles.transforms.restore import convert_tensor_to_mask
from bundles.utils import distributed
from bundles.utils.errors import UserError, parse_flag
from bundles.utils.reference import Item

# Maps a loaded case to its mask, or None if it has none, and to the digests of what made the mask was trained on.
type MaskProvider = Callable[[Item], tuple[np.ndarray | None, Collection[str]]]


class EvaluationSaver:
    """A handler that scores each case, and writes `scores.csv`, `summary.json` and `report.html`.

    The cases that the model was trained on, and the other cases of their groups, are excluded from the summary.

    Args:
        metadata: the model's metadata. For masks from another tool, it gives only the classes and the modality.
        bundle_root: the bundle's directory, whose name the report gives.
        split: the name of the evaluated subset, for the report.
        protocol: "default", or "paper" for the conventions of the published tables.
        tta: whether test-time augmentation is used, for the report.
        output_dir: where the files are written. The default is a new directory under `evaluations/`.

    Attributes:
        summary_metadata: the entries of `summary.json` that describe what was evaluated.
    """

    def __init__(
        self,
        metadata: ModelMetadata,
        bundle_root: str | Path,
        split: str,
        protocol: str = "default",
        tta: bool = False,
        output_dir: str | Path | None = None,
    ) -> None:
        self.metadata = metadata
        self.settings = metadata.recipe.preprocessing
        self.output_dir = Path(output_dir) if output_dir else None
        check_evaluation_directory(self.output_dir)
        self.protocol = find_protocol(protocol, self.settings.is_2d)
        is_selected_by_validation = metadata.validation is not None and metadata.recipe.selects_by_validation
        selection = "Validation cases had no part in selecting the model."
        if is_selected_by_validation:
            selection = (
                "The model was selected by its score on its validation cases, so its scores on those are biased."
            )
        self.summary_metadata: dict[str, Any] = {
            "bundle": Path(bundle_root).name,
            "preset": metadata.preset,
            "model": metadata.sha256,
            "split": split,
            "tta": parse_flag("tta", tta),
            "protocol": protocol,
            "convention": self.protocol.description,
            "chosen_by_validation": is_selected_by_validation,
            "selection": selection,
        }
        self._results: list[CaseResult] = []

    def attach(self, evaluator: Any) -> None:
        """Register this handler with `evaluator`."""
        loader = evaluator.data_loader
        evaluator.add_event_handler(Events.STARTED, check_labels_early, loader.dataset, self.settings.is_2d)
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._score_batch)
        evaluator.add_event_handler(Events.COMPLETED, self._write_results, loader.dataset, get_failure_log(loader))

    def score_masks(self, mask_dir: str | Path, cases: Sequence[Case], label_codes: Mapping[str, int]) -> None:
        """Score the masks in `mask_dir` instead of a model's. The other arguments are those of `score_cases`."""
        masks = ExternalMasks(Path(mask_dir), cases, self.settings.is_2d)
        self.summary_metadata |= {
            **dict.fromkeys(["preset", "model", "chosen_by_validation"]),
            "masks": masks.directory.name,
            "selection": "It is not known whether the tool that made these masks was trained on these cases.",
        }
        label_loader = LoadLabeld(self.settings.modality, self.metadata.classes, label_codes)

        def read_mask(item: Item) -> tuple[np.ndarray | None, Collection[str]]:
            return masks.read_mask(get_case(item), get_source_image(item), label_loader.get_class_mapping(item)), ()

        self.score_cases(cases, label_codes, read_mask)

    def score_cases(self, cases: Sequence[Case], label_codes: Mapping[str, int], get_mask: MaskProvider) -> None:
        """Score `cases` without an evaluator, and write the results.

        Args:
            cases: the labelled cases.
            label_codes: the class index of each value, color and name in the label files.
            get_mask: provides the mask of each case.
        """
        settings = self.settings
        image_loader = LoadMedicalImaged(
            "image",
            settings.modality,
            channel_count=settings.image_channels,
            require_spacing=settings.spacing is not None,
            min_decode_size=settings.min_decode_size,
        )
        label_loader = LoadLabeld(settings.modality, self.metadata.classes, label_codes)
        dataset = Dataset(
            cases, Compose([ResolveCased(settings.is_2d, self.metadata.classes), image_loader, label_loader])
        )
        check_labels_early(dataset, settings.is_2d)
        loader = CaseDataLoader(dataset)
        for (item,) in loader:
            try:
                self._score_case(item, convert_tensor_to_mask(item["label"]), *get_mask(item))
            except (UserError, OSError) as error:
                loader.failure_log.add_failure(get_case(item), error)
        self._write_results(dataset, loader.failure_log)

    def _score_batch(self, evaluator: Any) -> None:
        for item, output in zip(evaluator.state.batch, evaluator.state.output, strict=True):
            check_sequences(get_case(item).image, self.settings.sequences)
            label = convert_tensor_to_mask(output["label"])
            self._score_case(item, label, convert_tensor_to_mask(output["pred"]), self.metadata.trained_on)

    def _score_case(self, item: Item, label: np.ndarray, mask: np.ndarray | None, trained_on: Collection[str]) -> None:
        """Add a result for the case, or one for each labelled frame of a 4D case."""
        case = get_case(item)
        class_count = len(self.metadata.classes)
        label_statistics = LabelStatistics.from_item(item)
        is_missing = mask is None
        frames = iterate_labeled_frames(np.zeros_like(label) if mask is None else mask, label)
        for frame_index, frame_mask, frame_label in frames:
            image = get_source_image(item)
            digests = get_fingerprints(item)
            if frame_index is not None:
                image = replace(
                    image, array=image.array[..., frame_index], shape=frame_label.shape, legacy_decoder=None
                )
                digests |= compute_fingerprints(
                    case, image, self.settings.modality
                )  # the frame may be a 3D training case
            rows = self.protocol.score_case(frame_mask, frame_label, image, class_count)
            if is_missing and label_statistics.is_empty:  # an empty mask would be correct, but a missing one is not
                rows = [row | {metric: 0.0 for metric in ("dice", "iou") if metric in row} for row in rows]
            result = CaseResult(
                case=case,
                label_statistics=label_statistics,
                is_trained_on=not digests.isdisjoint(trained_on),
                rows=rows,
                preview_jpeg=render_case_jpeg(image, frame_label, frame_mask, self.settings),
                is_missing=is_missing,
                label_digests=compute_label_digests(frame_label, image.affine, class_count),
                dice_matrix=compute_dice_matrix(frame_mask, frame_label, class_count) if class_count > 2 else None,
                frame_index=frame_index,
            )
            self._results.append(result)

    def _write_results(self, dataset: Any, failure_log: FailureLog) -> None:
        if not len(dataset):
            raise UserError("Name the labelled data with `--dataset_dir`.")
        results = distributed.all_gather_items(self._results)
        check_labels([result.label_statistics for result in results])
        roots = {root for case in dataset.data for root in getattr(case, "roots", ())}
        errors = distributed.all_gather_items(
            [strip_root_paths(failure.message, roots) for failure in failure_log.failures]
        )
        if results and distributed.is_main_process():
            classes = self.metadata.classes[1:]
            write_evaluation(self.output_dir, results, errors, classes, self.protocol, self.summary_metadata)
        failure_log.raise_failures()

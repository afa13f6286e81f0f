"""Write the files of each case to an output directory, without replacing a mask that the user edited or supplied."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from bundles.io.gantry_tilt import restore_shear
from bundles.io.image import ImageSource, MedicalImage, QualityFlag
from bundles.io.label_values import decode_label_values
from bundles.io.labels import IGNORE_INDEX, ClassMapping, read_label
from bundles.io.mask_writer import ProvenanceTag, get_mask_path, read_unmodified_mask, select_label_values, write_mask
from bundles.io.writers.segments import AlgorithmIdentification, create_segment_descriptors
from bundles.metrics.measurements import get_image_type
from bundles.models.metadata import ModelMetadata
from bundles.quality.assessment import QualityAssessment, assess_quality
from bundles.reports.case_images import CaseImageWriter
from bundles.reports.case_results import CaseOutcome, OutcomeStatus, OutputOptions, OutputPaths, Prediction
from bundles.reports.case_summaries import CaseSummary
from bundles.reports.digests import (
    compute_content_digest,
    compute_directory_digest,
    compute_image_digests,
    compute_input_signature,
)
from bundles.reports.manifest import CaseRecord, Manifest, UnsegmentedCase, compute_file_digest
from bundles.reports.quality_flags import measure_with_flags, merge_quality_flags
from bundles.reports.review_decisions import load_review_decisions
from bundles.reports.sidecar_files import PROBABILITIES_FORMAT, SidecarFiles
from bundles.reports.table_contents import BundleSchema
from bundles.reports.tables import recover_records, write_tables
from bundles.utils.concurrency import run_concurrently
from bundles.utils.errors import InputError
from bundles.utils.files import exists, lock_directory, remove_stale_partial_files

log = logging.getLogger(__name__)


class OutputDirectory:
    """One bundle's access to an output directory, which other bundles, threads and processes may share.

    Args:
        directory: the output directory.
        bundle: the bundle's name.
        metadata: describes the model that makes the masks.
        config_hash: a digest of everything but the image that determines a mask.
        options: the files to write besides the mask.
    """

    def __init__(
        self, directory: Path, bundle: str, metadata: ModelMetadata, config_hash: str, options: OutputOptions
    ) -> None:
        self.directory = directory
        self.bundle = bundle
        self.config_hash = config_hash
        self.options = options
        self.model_id = metadata.sha256[:12]
        self._metadata = metadata
        self._classes = metadata.classes
        self._settings = metadata.recipe.preprocessing
        self._manifest = Manifest(directory)
        self._image_writer = CaseImageWriter(self._manifest, self._classes, self._settings, options.previews)
        self._thread_lock = threading.Lock()
        self._replaced_models: dict[OutputPaths, str] = {}
        self._input_signatures: dict[str, str] = {}

    def initialize_manifest(self) -> None:
        """Recover damaged or missing records, and remove the partial files of killed processes."""
        with self._lock_manifest():
            recover_records(self._manifest)
        for directory in (self.directory, self._manifest.directory):
            remove_stale_partial_files(directory)

    def write_summaries(
        self, outcomes: Sequence[CaseOutcome], errors: Mapping[str, str]
    ) -> tuple[list[CaseSummary], Path]:
        """Write the tables and the review page.

        Args:
            outcomes: the cases that this run processed.
            errors: the error message of each case that it rejected.

        Returns:
            The summaries of these cases, and the path of the review page.
        """
        unsegmented = [
            UnsegmentedCase(outcome.paths.case, self.bundle, "kept", "Its mask was made elsewhere.")
            for outcome in outcomes
            if outcome.status == "external"
        ]
        unsegmented += [UnsegmentedCase(case, self.bundle, "refused", message) for case, message in errors.items()]
        cases = {*errors, *(outcome.paths.case for outcome in outcomes)}
        has_replaced_masks = any(outcome.replaced_model is not None for outcome in outcomes)
        schema = BundleSchema(self._classes[1:], get_image_type(self._settings))
        with self._lock_manifest():
            self._manifest.update_unsegmented(self.bundle, cases, unsegmented)
            decisions = load_review_decisions(self._manifest)
            summaries, review_path = write_tables(self._manifest, has_replaced_masks, decisions, {self.bundle: schema})
        subdirectories = {summary.case_record.mask.rpartition("/")[0] for summary in summaries if summary.case_record}
        for subdirectory in subdirectories - {""}:
            remove_stale_partial_files(self.directory / subdirectory)
        return [
            summary for summary in summaries if summary.bundle == self.bundle and summary.case in cases
        ], review_path

    def resolve_paths(self, case: str, is_2d: bool) -> OutputPaths:
        """Return the location of a case's files, which no other bundle's result uses."""
        stem = self._manifest.resolve_stem(case, self.bundle, self._classes[1:])
        return OutputPaths(case, stem, get_mask_path(self.directory, Path(stem), is_2d))

    def find_finished_case(self, case: str, source: ImageSource) -> CaseOutcome | None:
        """Return the outcome of a case whose input files and outputs are unchanged, without reading its image.

        Call this before the image is read: the signature of `source` is stored in the next record of `case`.
        """
        signature = compute_input_signature(source, self.config_hash)
        self._input_signatures[case] = signature
        stem = self._manifest.resolve_stem(case, self.bundle, self._classes[1:])
        record = self._manifest.get_record(stem)
        if not signature or record is None or record.input_signature != signature or record.corrected:
            return None
        if not self._has_network_outputs(record) or self._image_writer.needs_update(record):
            return None
        if not all(self._get_sidecar_files(record).has_files(name) for name in self.options.formats):
            return None
        if not self._manifest.is_mask_unchanged(record):
            return None
        return CaseOutcome("finished", OutputPaths(case, stem, self.directory / record.mask))

    def reuse_mask(self, paths: OutputPaths, image: MedicalImage, skip_finished: bool) -> CaseOutcome | None:
        """Keep and measure an existing mask that is finished or was edited, or return None if the case needs inference.

        Raises:
            InputError: if the existing mask belongs to another image, or was edited and is invalid.
        """
        if not exists(paths.mask):
            return None
        record = self._manifest.get_record(paths.stem)
        try:
            tag, mask = read_unmodified_mask(paths.mask, len(self._classes)) or (None, None)
        except InputError:
            tag = mask = None
        self.check_same_image(image, paths, tag)
        if tag and mask is not None:
            if tag.config_hash != self.config_hash:
                self._replaced_models[paths] = record.model if record else ""
                return None
            if not (skip_finished and record and self._has_network_outputs(record)):
                return None
            mask = restore_shear(decode_label_values(mask, self._get_label_values(image, None)), image)
            return self._store_case("finished", paths, image, Prediction(mask), _restore_assessment(record))
        if record is None:
            log.warning("Keeping %s, which was made elsewhere. Delete it to segment again.", paths.mask)
            return CaseOutcome("external", paths)
        mask = self._read_corrected_mask(paths.mask, image, record)
        return self._store_case("corrected", paths, image, Prediction(mask), QualityAssessment())

    def check_same_image(self, image: MedicalImage, paths: OutputPaths, tag: ProvenanceTag | None) -> None:
        """Raise `InputError` if the record or the `tag` of an existing mask identifies another image."""
        record = self._manifest.get_record(paths.stem)
        recorded_digests = set(record.image_digests if record else ())
        if tag:
            recorded_digests.add(tag.input_content)
        if recorded_digests and recorded_digests.isdisjoint(compute_image_digests(image)):
            raise InputError(
                image.path,
                f"is not the image that {paths.mask} was made from, and the mask of another image is never replaced. "
                "Choose another `--output_dir`, rename the image, or delete that mask.",
            )

    def write_case(self, paths: OutputPaths, image: MedicalImage, prediction: Prediction) -> CaseOutcome:
        """Write the mask, the record and the optional files of a case for which `reuse_mask` returned None."""
        assessment = assess_quality(self._metadata.calibration, prediction.statistics)
        outcome = self._store_case("written", paths, image, prediction, assessment)
        return replace(outcome, replaced_model=self._replaced_models.pop(paths, None))

    def _read_corrected_mask(self, path: Path, image: MedicalImage, record: CaseRecord) -> np.ndarray:
        """Read a mask that the user edited as class indices."""
        label_values = self._get_label_values(image, record) or ()
        label_keys = {str(value): class_index for class_index, value in enumerate(label_values)}
        class_mapping = replace(ClassMapping.from_class_count(len(self._classes)), label_keys=label_keys)
        mask = read_label([ImageSource(path)], image, class_mapping)
        if mask.max() == IGNORE_INDEX:
            raise InputError(path, f"has the value {IGNORE_INDEX}, which is no class, so it cannot be measured.")
        return mask

    def _get_label_values(self, image: MedicalImage, corrected_record: CaseRecord | None) -> Sequence[int] | None:
        """Return the value of each class in a mask file. A corrected mask keeps those that it was written with."""
        if corrected_record and (corrected_record.image_digests or corrected_record.model != self.model_id):
            return corrected_record.label_values  # a record that was rebuilt from a table has neither field
        return select_label_values(self._metadata.label_values, len(self._classes), image.is_2d)

    def _has_network_outputs(self, record: CaseRecord) -> bool:
        """Return whether the case has all requested results that only inference can provide."""
        if not record.image_digests:  # rebuilt from a table, which has no confidence
            return False
        return not self.options.probabilities or self._get_sidecar_files(record).has_files(PROBABILITIES_FORMAT)

    def _store_case(
        self,
        status: OutcomeStatus,
        paths: OutputPaths,
        image: MedicalImage,
        prediction: Prediction,
        assessment: QualityAssessment,
    ) -> CaseOutcome:
        """Measure a mask, and write its record and its optional files. Only the status "written" writes the mask."""
        rows, content_digest = run_concurrently(
            partial(measure_with_flags, prediction.mask, image, self._classes, self._settings, assessment),
            partial(compute_content_digest, prediction.mask, image),
        )
        with self._lock_manifest():
            if self.resolve_paths(paths.case, image.is_2d) != paths:
                raise InputError(paths.mask, "was just taken by another run. Run this one again to keep both masks.")
            previous_record = self._manifest.get_last_record(paths.stem)
            corrected_record = previous_record if status == "corrected" else None
            label_values = self._get_label_values(image, corrected_record)
            if status == "written":
                write_mask(paths.mask, prediction.mask, image, len(self._classes), self.config_hash, label_values)
            record = CaseRecord(
                case=paths.case,
                stem=paths.stem,
                bundle=self.bundle,
                structures=self._classes[1:],
                mask=paths.mask.relative_to(self.directory).as_posix(),
                mask_digest=compute_file_digest(paths.mask),
                image_digests=compute_image_digests(image),
                corrected=status == "corrected",
                rows=rows,
                confidence=assessment.confidence,
                caveats=merge_quality_flags(assessment, image),
                extras=previous_record.extras if previous_record else {},
                model=corrected_record.model if corrected_record else self.model_id,
                class_confidence=assessment.class_confidence,
                class_caveats=assessment.class_quality_flags,
                label_values=label_values,
                directory_digest=compute_directory_digest(image),
                shape=image.shape,
                affine=() if image.affine is None else image.affine.ravel().tolist(),
                content_digest=content_digest,
                input_signature=self._input_signatures.get(paths.case, ""),
            )
            self._manifest.write_record(record)
        slice_uncertainty = prediction.statistics.slice_uncertainty if prediction.statistics else None
        self._image_writer.write_images(record, image, prediction.mask, slice_uncertainty, status != "finished")
        is_mask_changed = previous_record is None or previous_record.mask_digest != record.mask_digest
        self._update_sidecar_files(status, record, image, prediction, is_mask_changed)
        return CaseOutcome(status, paths)

    def _update_sidecar_files(
        self, status: OutcomeStatus, record: CaseRecord, image: MedicalImage, prediction: Prediction, is_changed: bool
    ) -> None:
        """Write the probabilities and the further formats, and record their digests even if one of them fails."""
        sidecar_files = self._get_sidecar_files(record)
        segments = create_segment_descriptors(self._classes)
        algorithm = AlgorithmIdentification(self.bundle, self.model_id, segments, record.corrected, record.label_values)
        try:
            if status == "written" and (is_changed or prediction.probabilities is not None):
                sidecar_files.set_probabilities(prediction.probabilities, image)
            sidecar_files.add_formats(self.options.formats, prediction.mask, image, algorithm, is_changed)
        finally:
            if sidecar_files.digests != record.extras:
                with self._lock_manifest():
                    self._manifest.write_record(replace(record, extras=sidecar_files.digests))

    def _get_sidecar_files(self, record: CaseRecord) -> SidecarFiles:
        return SidecarFiles(self.directory / record.stem, record.extras)

    @contextmanager
    def _lock_manifest(self) -> Iterator[None]:
        """Exclude other threads and other processes."""
        with self._thread_lock, lock_directory(self._manifest.directory):
            yield


def _restore_assessment(record: CaseRecord) -> QualityAssessment:
    """Return the assessment that `record` stores."""
    return QualityAssessment(
        confidence=record.confidence,
        quality_flags=tuple(QualityFlag(*fields) for fields in record.caveats),
        class_confidence=tuple(record.class_confidence),
        class_quality_flags=tuple(QualityFlag(*fields) if fields else None for fields in record.class_caveats),
    )

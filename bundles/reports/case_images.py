"""Keep the preview and the review page's slices of a case consistent with its mask."""

import json
from collections.abc import Sequence

import numpy as np

from bundles.io.image import MedicalImage
from bundles.models.recipe import Preprocessing
from bundles.reports.manifest import CaseRecord, Manifest
from bundles.reports.review_decisions import compute_review_digest
from bundles.utils.concurrency import run_concurrently
from bundles.utils.files import exists, write_text
from bundles.visualize.preview import render_preview, write_preview
from bundles.visualize.slice_stack import encode_slice_stack

_DIGEST_PREFIX_BYTES = 100  # the digest is the first value in a slice stack's file


class CaseImageWriter:
    """Write `NAME_preview.png` and the slice stack of each case.

    Args:
        manifest: the records of the output directory.
        classes: class names, starting with the background.
        settings: provides the modality and the CT window.
        create_missing: write the files that do not exist. Existing files are always updated.
    """

    def __init__(
        self, manifest: Manifest, classes: Sequence[str], settings: Preprocessing, create_missing: bool
    ) -> None:
        self.manifest = manifest
        self.classes = classes
        self.settings = settings
        self.create_missing = create_missing

    def needs_update(self, record: CaseRecord) -> bool:
        """Return whether a requested file of the case is missing, or an existing one shows an earlier mask."""
        paths = (self.manifest.get_preview_path(record.stem), self.manifest.get_slice_stack_path(record.stem))
        return (self.create_missing and not all(map(exists, paths))) or self._has_outdated_stack(record)

    def write_images(
        self,
        record: CaseRecord,
        image: MedicalImage,
        mask: np.ndarray,
        slice_uncertainty: np.ndarray | None,
        is_mask_new: bool,
    ) -> None:
        """Write the files of one case that are missing or outdated.

        Args:
            record: the case's record.
            image: the image that was segmented.
            mask: class indices on the grid of `image`.
            slice_uncertainty: `PredictionStatistics.slice_uncertainty`, if it is known.
            is_mask_new: whether existing files may show another mask.
        """
        is_outdated = is_mask_new or self._has_outdated_stack(record)
        preview_path = self.manifest.get_preview_path(record.stem)
        stack_path = self.manifest.get_slice_stack_path(record.stem)

        def update_preview() -> None:
            if is_outdated if exists(preview_path) else self.create_missing:
                write_preview(preview_path, render_preview(image, mask, self.classes, self.settings, record.rows))

        def update_stack() -> None:
            if is_outdated if exists(stack_path) else self.create_missing:
                stack = encode_slice_stack(image, mask, self.settings, slice_uncertainty)
                content = json.dumps({"digest": compute_review_digest(record), **stack})
                # A page that is opened from disk may load a script, but may not fetch a data file.
                write_text(stack_path, f"receiveSliceStack({content});\n")

        run_concurrently(update_preview, update_stack)
        stack_path.with_suffix(".jpg").unlink(missing_ok=True)  # version 0.3.0's montage of uncertain slices

    def _has_outdated_stack(self, record: CaseRecord) -> bool:
        """Return whether the slice stack shows an earlier mask, which an interrupted run can leave behind."""
        try:
            with self.manifest.get_slice_stack_path(record.stem).open("rb") as file:
                return compute_review_digest(record).encode() not in file.read(_DIGEST_PREFIX_BYTES)
        except FileNotFoundError:
            return False

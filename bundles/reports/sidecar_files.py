"""The optional files beside a mask: probabilities and other formats. They never describe an earlier mask."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from bundles.io.image import MedicalImage
from bundles.io.writers.probabilities import encode_probabilities
from bundles.io.writers.registry import DICOM_FORMATS, encode_mask_files
from bundles.io.writers.segments import AlgorithmIdentification
from bundles.reports.manifest import SidecarDigests, compute_file_digest
from bundles.transforms.probabilities import CompressedProbabilities
from bundles.utils.files import exists, write_bytes

log = logging.getLogger(__name__)

PROBABILITIES_FORMAT = "probabilities"


class SidecarFiles:
    """The sidecar files of one case. A file that the user edited is neither replaced nor removed.

    Args:
        stem: the common prefix of the files' paths.
        recorded_digests: the digests in the case's record.

    Attributes:
        digests: a copy of `recorded_digests` that follows each write and removal.
    """

    def __init__(self, stem: Path, recorded_digests: SidecarDigests) -> None:
        self.stem = stem
        self.digests = {format_name: dict(digests) for format_name, digests in recorded_digests.items()}

    def has_files(self, format_name: str) -> bool:
        """Return whether files of this format were written and all of them exist."""
        suffixes = self.digests.get(format_name, {})
        return bool(suffixes) and all(exists(self._get_path(suffix)) for suffix in suffixes)

    def add_formats(
        self,
        formats: Sequence[str],
        mask: np.ndarray,
        image: MedicalImage,
        algorithm: AlgorithmIdentification,
        is_mask_changed: bool,
    ) -> None:
        """Write the files of `formats` that are missing. The DICOM formats are skipped unless `image` is DICOM.

        Args:
            formats: the requested format names.
            mask: class indices on the grid of `image`.
            image: the image that was segmented.
            algorithm: the model and its segments.
            is_mask_changed: also rewrite all existing files, in any format.
        """
        recorded_formats = [name for name in self.digests if name != PROBABILITIES_FORMAT]
        outdated_formats = [name for name in recorded_formats if is_mask_changed and self.has_files(name)]
        for format_name in dict.fromkeys([*formats, *outdated_formats]):
            if format_name in DICOM_FORMATS and not image.dicom_images:
                self._remove_files(format_name)  # an earlier image with this name may have been DICOM
            elif is_mask_changed or not self.has_files(format_name):
                self._write_files(format_name, encode_mask_files(format_name, mask, image, algorithm))

    def set_probabilities(self, probabilities: CompressedProbabilities | None, image: MedicalImage) -> None:
        """Write the probabilities of a new mask. If they are None, remove those of the replaced mask."""
        if probabilities is None:
            self._remove_files(PROBABILITIES_FORMAT)
        else:
            self._write_files(PROBABILITIES_FORMAT, [encode_probabilities(probabilities, len(probabilities), image)])

    def _remove_files(self, format_name: str) -> None:
        """Remove the unedited files of a format."""
        for suffix, digest in self.digests.pop(format_name, {}).items():
            path = self._get_path(suffix)
            if exists(path) and compute_file_digest(path) == digest:
                log.warning("Removing %s, which belonged to the mask that is now replaced.", path)
                path.unlink()

    def _write_files(self, format_name: str, files: Iterable[tuple[str, bytes]]) -> None:
        """Write each pair of a file name suffix and content, unless that would replace a file of the user."""
        digests = self.digests.setdefault(format_name, {})
        for suffix, content in files:
            path = self._get_path(suffix)
            is_external = exists(path) and compute_file_digest(path) != digests.get(suffix)
            if is_external and path.read_bytes() != content:
                log.warning("Keeping %s, which was corrected or made elsewhere.", path)
            else:
                write_bytes(path, content)
                digests[suffix] = compute_file_digest(path)

    def _get_path(self, suffix: str) -> Path:
        return self.stem.with_name(self.stem.name + suffix)

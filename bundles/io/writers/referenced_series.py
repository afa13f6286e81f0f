"""The DICOM images that a DICOM SEG or RTSTRUCT refers to."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pydicom

from bundles.io.archive import resolve_archived_paths
from bundles.io.image import LPS_TO_RAS, DicomImage, MedicalImage

logger = logging.getLogger(__name__)

_UID_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID", "SOPInstanceUID")


@dataclass(frozen=True)
class ReferencedSeries:
    """The DICOM images of one time frame, and the mask on each of them.

    Attributes:
        images: the 2D images, each of which is a file or one frame of a multi-frame file.
        headers: pydicom dataset of each file, without pixel data.
        planes: class indices of shape (images, rows, columns).
    """

    images: tuple[DicomImage, ...]
    headers: dict[Path, Any]
    planes: np.ndarray

    @classmethod
    def from_mask(cls, mask: np.ndarray, image: MedicalImage, frame_index: int) -> Self:
        """Read the headers of one time frame, and extract the plane of `mask` for each of its DICOM images.

        Args:
            mask: class indices of that frame on the grid of `image`, of shape (H, W) or (X, Y, Z).
            image: image that was read from DICOM.
            frame_index: zero-based index of the time frame.
        """
        dicom_images = image.dicom_images[frame_index]
        paths = list(dict.fromkeys(dicom_image.path for dicom_image in dicom_images))
        with resolve_archived_paths(paths) as files:
            headers = {path: _read_header(file) for path, file in zip(paths, files, strict=True)}
        _generate_missing_uids(headers, image)
        if image.is_2d:
            planes = [mask]
        else:
            planes = [_extract_mask_plane(mask, image, dicom_image).T for dicom_image in dicom_images]
        return cls(dicom_images, headers, np.stack(planes))

    @property
    def first_header(self) -> Any:
        """The header of the first image, from which the patient and study attributes are copied."""
        return self.headers[self.images[0].path]


def _generate_missing_uids(headers: dict[Path, Any], image: MedicalImage) -> None:
    """Replace UIDs that an anonymizer removed, deterministically so that all output formats get the same ones."""
    for keyword in _UID_KEYWORDS:
        if image.is_2d and keyword == "FrameOfReferenceUID":
            continue
        incomplete_paths = [path for path, header in headers.items() if not header.get(keyword)]
        if incomplete_paths:
            logger.warning(
                "%s has no %s, so one is generated. A PACS may not link the mask to the image.", image.path, keyword
            )
        for path in incomplete_paths:
            instance_name = ascii(path.name) if keyword == "SOPInstanceUID" else ""
            uid = pydicom.uid.generate_uid(entropy_srcs=[image.digest, keyword, instance_name])
            setattr(headers[path], keyword, uid)


def _read_header(path: Path) -> Any:
    """Read a DICOM header with its text decoded."""
    header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
    header.SOPClassUID = header.get("SOPClassUID") or header.file_meta.MediaStorageSOPClassUID
    header.decode()  # its text is copied into a file with another character set
    return header


def _extract_mask_plane(mask: np.ndarray, image: MedicalImage, dicom_image: DicomImage) -> np.ndarray:
    """Return the (X, Y) plane of `mask` at the acquired position of a slice, which may be off the regular grid."""
    assert image.affine is not None
    voxel_index = np.linalg.solve(LPS_TO_RAS @ image.affine, [*dicom_image.position, 1])
    x_offset, y_offset, slice_index, _ = voxel_index.round().astype(int)
    plane = mask[:, :, np.clip(slice_index, 0, mask.shape[2] - 1)]
    if not x_offset and not y_offset:
        return plane
    margin = max(abs(x_offset), abs(y_offset))
    shifted_plane = np.pad(plane, margin)[margin + x_offset :, margin + y_offset :]
    return shifted_plane[: mask.shape[0], : mask.shape[1]]

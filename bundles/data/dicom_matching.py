"""Matching DICOM SEG and RTSTRUCT files to images by the UIDs that they reference."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from bundles.data.dataset_files import DatasetFile
from bundles.io.labels.dicom_labels import DicomReference, read_dicom_attribute, read_dicom_reference
from bundles.utils.errors import InputError

_MANUFACTURER = "medseg-bundles"  # of the DICOM files that `medseg segment` writes


class DicomImageIndex:
    """Lookup tables from DICOM UIDs to images. Headers are read only when a label needs them.

    Args:
        images: the images of a dataset, in any format.
    """

    def __init__(self, images: Sequence[DatasetFile]) -> None:
        self._images = images

    def find_referenced_image(self, label: DatasetFile) -> DatasetFile | None:
        """Return the image that a DICOM SEG or RTSTRUCT references, or None if there is not exactly one.

        The frame of reference counts only if the label references no series, because the series of a study share it.
        """
        reference = _read_reference(label)
        if reference.series_uids:
            candidates = [image for uid in reference.series_uids for image in self._images_by_series.get(uid, ())]
        else:
            frame_uids = reference.frame_of_reference_uids
            candidates = [image for uid in frame_uids for image in self._images_by_frame_of_reference.get(uid, ())]
        if len(candidates) > 1:  # a series can consist of several acquisitions, echoes or 2D images
            candidates = [image for image in candidates if _has_instance(image, reference.instance_uids)]
        return candidates[0] if len(candidates) == 1 else None

    @cached_property
    def _images_by_series(self) -> dict[str, list[DatasetFile]]:
        return self._group_images("SeriesInstanceUID")

    @cached_property
    def _images_by_frame_of_reference(self) -> dict[str, list[DatasetFile]]:
        return self._group_images("FrameOfReferenceUID")

    def _group_images(self, keyword: str) -> dict[str, list[DatasetFile]]:
        """Group the images by the attribute `keyword` of their first file."""
        images_by_uid = defaultdict(list)
        for image in self._images:
            images_by_uid[_read_attribute(image.source.files[0], keyword)].append(image)
        return images_by_uid


def references_other_series(label: DatasetFile, image: DatasetFile) -> bool:
    """Return whether a DICOM SEG or RTSTRUCT references series, and `image` is a DICOM series that is none of them."""
    series_uids = _read_reference(label).series_uids
    image_uid = _read_attribute(image.source.files[0], "SeriesInstanceUID")
    return bool(series_uids and image_uid) and image_uid not in series_uids


def is_exported_prediction(label: DatasetFile) -> bool:
    """Return whether `label` is a DICOM file that `medseg segment` wrote, and is outside any label directory."""
    if not label.is_dicom_label or label.has_directory_role:
        return False
    return _read_attribute(label.source.path, "Manufacturer") == _MANUFACTURER


def _has_instance(image: DatasetFile, instance_uids: frozenset[str]) -> bool:
    """Return whether a file of `image` has one of the SOPInstanceUIDs `instance_uids`."""
    return any(_read_attribute(path, "SOPInstanceUID") in instance_uids for path in image.source.files)


def _read_reference(label: DatasetFile) -> DicomReference:
    """Return the UIDs that `label` references. An unreadable file has none, and is reported when it is loaded."""
    with suppress(InputError):
        return read_dicom_reference(label.source.path)
    return DicomReference(frozenset(), frozenset(), frozenset())


def _read_attribute(path: Path, keyword: str) -> str:
    """Return an attribute as text, or "" if the file is not DICOM or is unreadable."""
    with suppress(InputError, OSError):
        return read_dicom_attribute(path, keyword)
    return ""

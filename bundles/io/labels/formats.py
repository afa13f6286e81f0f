"""Dispatch one label file to the reader for its format.

A format that stores named segments is one module with the two functions of `SegmentFormat`, and an entry in
`SEGMENT_FORMATS`. Any other file is read as an image whose values are labels.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bundles.io.image import RASTER_SUFFIXES, TRANSUNET_SUFFIXES, VOLUME_SUFFIXES, ImageSource, MedicalImage, get_suffix
from bundles.io.labels.alignment import (
    align_to_image_grid,
    apply_exif_orientation,
    create_shape_mismatch_error,
    has_same_spacing,
)
from bundles.io.labels.coco import is_coco, read_coco
from bundles.io.labels.dicom_seg import is_dicom_seg, read_dicom_seg
from bundles.io.labels.json_annotations import is_json_file
from bundles.io.labels.label_map import LabelSegment, RawLabelMap, convert_to_unsigned
from bundles.io.labels.labelme import is_labelme, read_labelme
from bundles.io.labels.raster import decode_binary_mask, decode_label_map
from bundles.io.labels.rtstruct import is_rtstruct, read_rtstruct
from bundles.io.labels.seg_nrrd import is_seg_nrrd, read_seg_nrrd
from bundles.io.raster import open_raster_image
from bundles.io.reader import check_file, read_image
from bundles.utils.errors import InputError


class SegmentFormat(NamedTuple):
    """The reader of a label format that stores named segments.

    Attributes:
        matches_file: returns whether a file has this format.
        read_segments: returns the segments of such a file on the grid of an image, or raises `InputError`.
    """

    matches_file: Callable[[Path], bool]
    read_segments: Callable[[Path, MedicalImage], list[LabelSegment]]


SEGMENT_FORMATS = (
    SegmentFormat(is_seg_nrrd, read_seg_nrrd),
    SegmentFormat(is_dicom_seg, read_dicom_seg),
    SegmentFormat(is_rtstruct, read_rtstruct),
    SegmentFormat(is_labelme, read_labelme),
    SegmentFormat(is_coco, read_coco),
)


def read_label_file(
    source: ImageSource, image: MedicalImage, is_binary: bool = False
) -> RawLabelMap | list[LabelSegment]:
    """Read one label file on the grid of `image`.

    Args:
        source: label file or DICOM series.
        image: image that the label belongs to.
        is_binary: whether a raster file has one foreground class, which any single color may represent.

    Returns:
        The segments of a file in one of `SEGMENT_FORMATS`, or the label map of any other format.

    Raises:
        InputError: if the file is unreadable, is not a label, or is on a different grid.
    """
    path = source.files[0]
    check_file(path)
    for segment_format in SEGMENT_FORMATS:
        if segment_format.matches_file(path):
            return segment_format.read_segments(path, image)
    if is_json_file(path):
        raise InputError(
            path,
            'is JSON in an unknown annotation format. Expected labelme (with "shapes") or COCO (with "images", '
            '"annotations" and "categories"). Export it as COCO or as masks.',
        )
    if image.is_2d and get_suffix(path) in RASTER_SUFFIXES:
        label_map = _read_raster_label(path, image, is_binary)
    else:
        label_map = _read_volume_label(source, image)
    if label_map.values.shape != image.shape:
        raise create_shape_mismatch_error(source.path, label_map.values.shape, image)
    return label_map


def _read_raster_label(path: Path, image: MedicalImage, is_binary: bool) -> RawLabelMap:
    """Read a label in a raster format such as PNG."""
    raster, _ = open_raster_image(path)
    label_map = decode_binary_mask(path, raster) if is_binary else decode_label_map(path, raster)
    if label_map.values.shape == image.shape:
        return label_map
    # Only a different shape shows that the annotation tool ignored the EXIF orientation of the image.
    return replace(label_map, values=apply_exif_orientation(path, label_map.values, image))


def _read_volume_label(source: ImageSource, image: MedicalImage) -> RawLabelMap:
    """Read a label in a volume format such as NIfTI, and align it to `image`."""
    path = source.path
    if get_suffix(source.files[0]) in TRANSUNET_SUFFIXES:
        from bundles.io.transunet import read_transunet

        return RawLabelMap(path, convert_to_unsigned(path, read_transunet(source, "label").array))
    if image.is_2d and (volume := _read_as_volume(image)):
        label_map = _read_volume_label(source, volume)
        return replace(label_map, values=label_map.values.squeeze().T)
    label = read_image(source, is_2d=False)
    values = convert_to_unsigned(path, label.array)
    if image.is_2d:  # 3D Slicer saves the label of a 2D image as a volume with one slice
        return RawLabelMap(path, apply_exif_orientation(path, values.squeeze().T, image))
    if not label.has_orientation and label.shape == image.shape and _has_compatible_spacing(label, image):
        return RawLabelMap(path, values)  # its affine is only the reader's default, so voxels correspond by index
    assert label.affine is not None
    return RawLabelMap(path, align_to_image_grid(path, values, label.affine, image))


def _read_as_volume(image: MedicalImage) -> MedicalImage | None:
    """Return a 2D `image` with the geometry of its file, or None unless that is a grayscale volume of one slice."""
    if get_suffix(image.path) not in VOLUME_SUFFIXES:
        return None
    try:
        volume = read_image(ImageSource(image.path), is_2d=False)
    except InputError:
        return None
    return volume if len(volume.shape) == 3 else None


def _has_compatible_spacing(label: MedicalImage, image: MedicalImage) -> bool:
    """Return whether `label` has the spacing of `image`, or the unit spacing of an array saved without geometry."""
    return label.spacing == (1, 1, 1) or has_same_spacing(label.spacing, image)

"""Encode masks as DICOM SEG (the Segmentation IOD of PS3.3, A.51)."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from pydicom.tag import Tag
from pydicom.uid import ExplicitVRLittleEndian, SegmentationStorage, generate_uid

from bundles.io.image import LPS_TO_RAS, MedicalImage
from bundles.io.writers.colors import convert_rgb_to_cielab
from bundles.io.writers.dicom import (
    create_code_item,
    create_image_reference,
    create_instance,
    create_item,
    create_property_items,
    encode_dataset,
    format_decimal_strings,
    format_long_string,
)
from bundles.io.writers.referenced_series import ReferencedSeries
from bundles.io.writers.segments import AlgorithmIdentification, SegmentDescriptor

_BINARY_IMAGE_ATTRIBUTES = {
    "ImageType": ["DERIVED", "PRIMARY"],
    "SegmentationType": "BINARY",
    "SegmentsOverlap": "NO",
    "SamplesPerPixel": 1,
    "PhotometricInterpretation": "MONOCHROME2",
    "PixelRepresentation": 0,
    "BitsAllocated": 1,
    "BitsStored": 1,
    "HighBit": 0,
    "ContentLabel": "MEDSEG",
    "ContentDescription": None,
    "ContentCreatorName": None,
}
# The attribute and the functional group of each dimension. A 2D image has only the first.
_DIMENSIONS = (
    ("ReferencedSegmentNumber", "SegmentIdentificationSequence"),
    ("ImagePositionPatient", "PlanePositionSequence"),
)


class _Frame(NamedTuple):
    """One frame of the file: a segment on the image with the index `slice_index` in the referenced series."""

    segment_number: int
    slice_index: int


def encode_dicom_seg(
    mask: np.ndarray, image: MedicalImage, frame_index: int, algorithm: AlgorithmIdentification
) -> bytes:
    """Encode a mask as a DICOM SEG of the type BINARY, which more viewers support than the newer LABELMAP.

    Args:
        mask: class indices of one time frame on the grid of `image`, of shape (H, W) or (X, Y, Z).
        image: image that was read from DICOM.
        frame_index: zero-based index of the time frame.
        algorithm: the model and its segments. The segment numbers are the class indices.

    Returns:
        The file content.
    """
    series = ReferencedSeries.from_mask(mask, image, frame_index)
    frames = _list_frames(series.planes)
    dataset = create_instance(SegmentationStorage, "SEG", series.first_header, algorithm)
    dataset.update(_BINARY_IMAGE_ATTRIBUTES)
    dataset.ContentDate = dataset.InstanceCreationDate
    dataset.ContentTime = dataset.InstanceCreationTime
    dataset.SegmentSequence = [_create_segment_item(segment, algorithm) for segment in algorithm.segments]
    dataset.ReferencedSeriesSequence = _create_series_items(series)
    _copy_lossy_compression(series.first_header, dataset)
    _add_dimensions(dataset, _DIMENSIONS[:1] if image.is_2d else _DIMENSIONS)
    if image.is_2d:
        dataset.PatientOrientation = series.first_header.get("PatientOrientation")
        dataset.SharedFunctionalGroupsSequence = [_create_2d_shared_groups(image)]
    else:
        dataset.FrameOfReferenceUID = series.first_header.FrameOfReferenceUID
        dataset.PositionReferenceIndicator = series.first_header.get("PositionReferenceIndicator")
        dataset.SharedFunctionalGroupsSequence = [_create_volume_shared_groups(image)]
    dataset.PerFrameFunctionalGroupsSequence = _create_per_frame_groups(frames, series, image.is_2d)
    dataset.NumberOfFrames = len(frames)
    dataset.Rows, dataset.Columns = series.planes.shape[1:]
    dataset.add_new("PixelData", "OB", _pack_frames(frames, series.planes))
    return encode_dataset(dataset, ExplicitVRLittleEndian)


def _list_frames(planes: np.ndarray) -> list[_Frame]:
    """Return the non-empty frames by segment and slice. A file requires frames, so an empty mask has empty ones."""
    frames = [
        _Frame(int(class_index), slice_index)
        for slice_index, plane in enumerate(planes)
        for class_index in np.unique(plane[plane > 0])
    ]
    return sorted(frames) or [_Frame(1, slice_index) for slice_index in range(len(planes))]


def _pack_frames(frames: list[_Frame], planes: np.ndarray) -> bytes:
    """Return the PixelData: one bit for each pixel, without padding between frames, and of even length."""
    chunks = []
    for batch in batched(frames, 8, strict=False):  # eight frames of any size end on a byte boundary
        bits = np.stack([planes[frame.slice_index] == frame.segment_number for frame in batch])
        chunks.append(np.packbits(bits, bitorder="little").tobytes())
    content = b"".join(chunks)
    return content + bytes(len(content) % 2)


def _create_segment_item(segment: SegmentDescriptor, algorithm: AlgorithmIdentification) -> Any:
    """Return the item of the SegmentSequence for `segment`."""
    category, property_type = create_property_items(segment)
    identification = create_item(
        AlgorithmFamilyCodeSequence=[create_code_item("123110", "Artificial Intelligence", "DCM")],
        AlgorithmName=format_long_string(algorithm.bundle),
        AlgorithmVersion=algorithm.model_id,
    )
    return create_item(
        SegmentNumber=segment.value,
        SegmentLabel=format_long_string(segment.name),
        SegmentedPropertyCategoryCodeSequence=[category],
        SegmentedPropertyTypeCodeSequence=[property_type],
        SegmentAlgorithmType=algorithm.algorithm_type,
        SegmentAlgorithmName=identification.AlgorithmName,
        SegmentationAlgorithmIdentificationSequence=[identification],
        RecommendedDisplayCIELabValue=convert_rgb_to_cielab(segment.rgb),
    )


def _create_series_items(series: ReferencedSeries) -> list[Any]:
    """Return the ReferencedSeriesSequence. A cine can have one series for each slice."""
    references_by_series = defaultdict(list)
    for header in series.headers.values():
        references_by_series[header.SeriesInstanceUID].append(create_image_reference(header))
    return [
        create_item(SeriesInstanceUID=series_uid, ReferencedInstanceSequence=references)
        for series_uid, references in references_by_series.items()
    ]


def _copy_lossy_compression(source_header: Any, dataset: Any) -> None:
    """Record in `dataset` whether its source image has undergone lossy compression, as the standard requires."""
    is_lossy = source_header.get("LossyImageCompression") == "01"
    dataset.LossyImageCompression = "01" if is_lossy else "00"
    for keyword in ("LossyImageCompressionRatio", "LossyImageCompressionMethod"):
        if is_lossy and source_header.get(keyword):
            dataset.add(source_header[keyword])


def _add_dimensions(dataset: Any, dimensions: Iterable[tuple[str, str]]) -> None:
    """Add the multi-frame dimension module for `dimensions`, which are elements of `_DIMENSIONS`."""
    organization_uid = generate_uid()
    dataset.DimensionOrganizationSequence = [create_item(DimensionOrganizationUID=organization_uid)]
    dataset.DimensionIndexSequence = [
        create_item(
            DimensionOrganizationUID=organization_uid,
            DimensionIndexPointer=Tag(keyword),
            FunctionalGroupPointer=Tag(group_keyword),
            DimensionDescriptionLabel=keyword,
        )
        for keyword, group_keyword in dimensions
    ]


def _create_2d_shared_groups(image: MedicalImage) -> Any:
    """Return the shared functional groups of a 2D image, which has no position and may have no pixel spacing."""
    if not image.pixel_mm:
        return create_item()
    return create_item(PixelMeasuresSequence=[create_item(PixelSpacing=format_decimal_strings(image.pixel_mm))])


def _create_volume_shared_groups(image: MedicalImage) -> Any:
    """Return the shared functional groups with the orientation and spacing of a volume."""
    assert image.affine is not None
    x_step, y_step, z_step = (LPS_TO_RAS @ image.affine)[:3, :3].T
    column_spacing, row_spacing = image.spacing[:2]
    row_direction = x_step / column_spacing
    column_direction = y_step / row_spacing
    slice_spacing = format_decimal_strings([abs(z_step @ np.cross(row_direction, column_direction))])
    measures = create_item(
        PixelSpacing=format_decimal_strings([row_spacing, column_spacing]), SliceThickness=slice_spacing
    )
    if not image.acquired_positions:
        measures.SpacingBetweenSlices = slice_spacing
    orientation = create_item(ImageOrientationPatient=format_decimal_strings([*row_direction, *column_direction]))
    return create_item(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[orientation])


def _create_per_frame_groups(frames: list[_Frame], series: ReferencedSeries, is_2d: bool) -> list[Any]:
    """Return the PerFrameFunctionalGroupsSequence, with the segment, source image and position of each frame."""
    # The indices of a dimension start at 1 and have no gaps.
    segment_numbers = sorted({frame.segment_number for frame in frames})
    slice_indices = sorted({frame.slice_index for frame in frames})
    items = []
    for frame in frames:
        dicom_image = series.images[frame.slice_index]
        groups = create_item(
            SegmentIdentificationSequence=[create_item(ReferencedSegmentNumber=frame.segment_number)],
            DerivationImageSequence=[_create_derivation_item(series.headers[dicom_image.path], dicom_image.frame)],
        )
        dimension_indices = [segment_numbers.index(frame.segment_number) + 1]
        if not is_2d:
            dimension_indices.append(slice_indices.index(frame.slice_index) + 1)
            position = format_decimal_strings(dicom_image.position)
            groups.PlanePositionSequence = [create_item(ImagePositionPatient=position)]
        groups.FrameContentSequence = [create_item(DimensionIndexValues=dimension_indices)]
        items.append(groups)
    return items


def _create_derivation_item(source_header: Any, frame_index: int) -> Any:
    """Return the item of the DerivationImageSequence that refers to one frame of a source file."""
    reference = create_image_reference(source_header, frame_index)
    purpose = create_code_item("121322", "Source image for image processing operation", "DCM")
    reference.PurposeOfReferenceCodeSequence = [purpose]
    reference.SpatialLocationsPreserved = "YES"
    return create_item(
        DerivationCodeSequence=[create_code_item("113076", "Segmentation", "DCM")], SourceImageSequence=[reference]
    )

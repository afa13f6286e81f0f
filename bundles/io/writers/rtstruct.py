"""Encode masks as DICOM RTSTRUCT, with contourpy for the contours.

rt-utils is not used: it traces through the centers of the boundary pixels, which shrinks a structure, and it assumes
uniformly spaced slices.
"""

from typing import Any

import numpy as np
import pydicom
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage

from bundles.io.image import LPS_TO_RAS, MedicalImage
from bundles.io.writers.contours import trace_contours
from bundles.io.writers.dicom import (
    create_image_reference,
    create_instance,
    create_item,
    create_property_items,
    encode_dataset,
    format_long_string,
)
from bundles.io.writers.referenced_series import ReferencedSeries
from bundles.io.writers.segments import AlgorithmIdentification, SegmentDescriptor

_STUDY_SOP_CLASS_UID = "1.2.840.10008.3.1.2.3.1"  # the SOP class by which a structure set references its study


def encode_rtstruct(
    mask: np.ndarray, image: MedicalImage, frame_index: int, algorithm: AlgorithmIdentification
) -> bytes:
    """Encode a mask as an RTSTRUCT with one ROI for each class that it contains.

    Args:
        mask: class indices of one time frame on the grid of `image`, of shape (X, Y, Z).
        image: volume that was read from DICOM.
        frame_index: zero-based index of the time frame.
        algorithm: the model and its segments. The ROI numbers are the class indices.

    Returns:
        The file content.
    """
    series = ReferencedSeries.from_mask(mask, image, frame_index)
    source_header = series.first_header
    dataset = create_instance(RTStructureSetStorage, "RTSTRUCT", source_header, algorithm)
    dataset.StructureSetLabel = "medseg"
    dataset.ApprovalStatus = "UNAPPROVED"
    dataset.OperatorsName = None
    dataset.StructureSetDate = dataset.InstanceCreationDate
    dataset.StructureSetTime = dataset.InstanceCreationTime
    dataset.FrameOfReferenceUID = source_header.FrameOfReferenceUID
    dataset.PositionReferenceIndicator = None
    dataset.ReferencedFrameOfReferenceSequence = [_create_frame_of_reference_item(series, source_header)]
    contours = {segment: _create_contour_items(series, image, segment) for segment in algorithm.segments}
    # A structure set requires at least one ROI, so an empty mask lists all classes without contours.
    segments = [segment for segment in contours if contours[segment]] or algorithm.segments
    dataset.StructureSetROISequence = [
        create_item(
            ROINumber=segment.value,
            ROIName=format_long_string(segment.name),
            ReferencedFrameOfReferenceUID=source_header.FrameOfReferenceUID,
            ROIGenerationAlgorithm=algorithm.algorithm_type,
            ROIGenerationDescription=format_long_string(f"{algorithm.bundle} {algorithm.model_id}"),
        )
        for segment in segments
    ]
    dataset.ROIContourSequence = [_create_roi_contour_item(segment, contours[segment]) for segment in segments]
    dataset.RTROIObservationsSequence = [_create_observation_item(segment) for segment in segments]
    return encode_dataset(dataset, ImplicitVRLittleEndian)  # explicit VR limits a contour to 64 KB


def _create_frame_of_reference_item(series: ReferencedSeries, source_header: Any) -> pydicom.Dataset:
    """Return the item of the ReferencedFrameOfReferenceSequence, which lists all images by study and series."""
    references_by_series: dict[str, list[pydicom.Dataset]] = {}
    for dicom_image in series.images:
        header = series.headers[dicom_image.path]
        reference = create_image_reference(header, dicom_image.frame)
        references_by_series.setdefault(header.SeriesInstanceUID, []).append(reference)
    series_items = [
        create_item(SeriesInstanceUID=series_uid, ContourImageSequence=references)
        for series_uid, references in references_by_series.items()
    ]
    study_item = create_item(
        ReferencedSOPClassUID=_STUDY_SOP_CLASS_UID,
        ReferencedSOPInstanceUID=source_header.StudyInstanceUID,
        RTReferencedSeriesSequence=series_items,
    )
    return create_item(FrameOfReferenceUID=source_header.FrameOfReferenceUID, RTReferencedStudySequence=[study_item])


def _create_contour_items(
    series: ReferencedSeries, image: MedicalImage, segment: SegmentDescriptor
) -> list[pydicom.Dataset]:
    """Return the ContourSequence of `segment`, with vertices in LPS coordinates in mm."""
    assert image.affine is not None
    pixel_to_lps = (LPS_TO_RAS @ image.affine)[:3, :2]
    items = []
    for dicom_image, plane in zip(series.images, series.planes, strict=True):
        for polygon in trace_contours(plane == segment.value):
            vertices = polygon @ pixel_to_lps.T + dicom_image.position
            item = create_item(
                ContourImageSequence=[create_image_reference(series.headers[dicom_image.path], dicom_image.frame)],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(vertices),
                ContourData=vertices.round(4).ravel().tolist(),
            )
            items.append(item)
    return items


def _create_roi_contour_item(segment: SegmentDescriptor, contours: list[pydicom.Dataset]) -> pydicom.Dataset:
    """Return the item of the ROIContourSequence. Its ContourSequence may be absent, but not empty."""
    item = create_item(ReferencedROINumber=segment.value, ROIDisplayColor=list(segment.rgb))
    if contours:
        item.ContourSequence = contours
    return item


def _create_observation_item(segment: SegmentDescriptor) -> pydicom.Dataset:
    """Return the item of the RTROIObservationsSequence, which holds the coded concepts of `segment`."""
    category, property_type = create_property_items(segment)
    return create_item(
        ObservationNumber=segment.value,
        ReferencedROINumber=segment.value,
        SegmentedPropertyCategoryCodeSequence=[category],
        RTROIIdentificationCodeSequence=[property_type],
        RTROIInterpretedType="ORGAN" if category.CodeMeaning == "Anatomical Structure" else None,
        ROIInterpreter=None,
    )

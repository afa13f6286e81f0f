"""The modules and macros that DICOM SEG and RTSTRUCT files have in common, built with pydicom.

highdicom is not used, because it requires pyjpegls, which needs a C++ compiler on current Python versions.
"""

import io
from collections.abc import Iterable
from copy import deepcopy
from datetime import datetime
from typing import Any

import pydicom
from pydicom.valuerep import format_number_as_ds, validate_value

from bundles import __version__
from bundles.io.writers.segments import AlgorithmIdentification, SegmentDescriptor

# Type 2 attributes must be present but may be empty. Anonymizers often remove them.
_TYPE_2_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
_STUDY_KEYWORDS = (
    *_TYPE_2_KEYWORDS,
    *("StudyInstanceUID", "StudyDescription", "IssuerOfAccessionNumberSequence", "ProcedureCodeSequence"),
)
_PATIENT_GROUP = 0x0010
_CLINICAL_TRIAL_GROUP = 0x0012  # includes the record of de-identification
_MAX_LONG_STRING_BYTES = 64


def create_instance(
    sop_class_uid: str, modality: str, source_header: pydicom.Dataset, algorithm: AlgorithmIdentification
) -> Any:
    """Create the only instance of a new series in the study of `source_header`.

    Returns:
        A dataset with the patient, study, series, equipment and SOP common modules.
    """
    creation_time = datetime.now().astimezone()
    dataset = create_item(
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=sop_class_uid,
        SOPInstanceUID=pydicom.uid.generate_uid(),
        InstanceCreationDate=f"{creation_time:%Y%m%d}",
        InstanceCreationTime=f"{creation_time:%H%M%S}",
        InstanceNumber=1,
        Modality=modality,
        SeriesInstanceUID=pydicom.uid.generate_uid(),
        SeriesDescription=format_long_string(f"Research only: {algorithm.bundle}"),
        SeriesNumber=900,
        Manufacturer="medseg-bundles",
        ManufacturerModelName="medseg",
        SoftwareVersions=__version__,
        DeviceSerialNumber="none",
        **dict.fromkeys(_TYPE_2_KEYWORDS),
    )
    for element in source_header:
        is_copied = element.tag.group in (_PATIENT_GROUP, _CLINICAL_TRIAL_GROUP) or element.keyword in _STUDY_KEYWORDS
        if is_copied and _has_valid_value(element):
            dataset.add(deepcopy(element))
    has_method = "DeidentificationMethod" in dataset or "DeidentificationMethodCodeSequence" in dataset
    if dataset.get("PatientIdentityRemoved") == "YES" and not has_method:
        dataset.DeidentificationMethod = "Not recorded in the source image"
    return dataset


def create_item(**attributes: Any) -> Any:
    """Return a dataset or sequence item with `attributes`, which are named by DICOM keyword."""
    item: Any = pydicom.Dataset()
    item.update(attributes)
    return item


def create_code_item(value: str, meaning: str, scheme: str) -> Any:
    """Return the item of a code sequence for the code `value` of the coding `scheme`."""
    return create_item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)


def create_property_items(segment: SegmentDescriptor) -> tuple[Any, Any]:
    """Return the code items for the category of `segment`, and for its type with any laterality modifier."""
    category, property_type, *modifiers = (create_code_item(*code, scheme="SCT") for code in segment.codes)
    if modifiers:
        property_type.SegmentedPropertyTypeModifierCodeSequence = modifiers
    return category, property_type


def create_image_reference(header: Any, frame_index: int | None = None) -> Any:
    """Return a reference to the file with `header` and, if it is multi-frame, to its zero-based `frame_index`."""
    reference = create_item(ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID)
    if frame_index is not None and int(header.get("NumberOfFrames") or 1) > 1:
        reference.ReferencedFrameNumber = frame_index + 1
    return reference


def format_long_string(text: str) -> str:
    """Convert `text` to a valid LO value: at most 64 bytes and no backslash, which is DICOM's value delimiter."""
    encoded_text = text.replace("\\", "/").encode(errors="replace")
    return encoded_text[:_MAX_LONG_STRING_BYTES].decode(errors="ignore")


def format_decimal_strings(values: Iterable[float]) -> list[str]:
    """Convert `values` to valid DS values, which have at most 16 characters."""
    return [format_number_as_ds(float(value)) for value in values]


def encode_dataset(dataset: Any, transfer_syntax: pydicom.uid.UID) -> bytes:
    """Return `dataset` as the content of a DICOM file with a little-endian `transfer_syntax`."""
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    buffer = io.BytesIO()
    if pydicom.__version__.startswith("2."):
        dataset.is_little_endian = True
        dataset.is_implicit_VR = transfer_syntax.is_implicit_VR
        dataset.save_as(buffer, write_like_original=False)
    else:
        dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def _has_valid_value(element: pydicom.DataElement) -> bool:
    """Return whether an element is neither empty nor an anonymizer's invalid placeholder for a date, age or sex."""
    if element.is_empty:
        return False
    if element.keyword == "PatientSex":
        return element.value in ("M", "F", "O")
    if element.VR in ("DA", "TM", "AS"):
        try:
            validate_value(element.VR, str(element.value), pydicom.config.RAISE)
        except ValueError:
            return False
    return True

"""Reading of the DICOM tags that grouping, geometry and decoding need, based on pydicom."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import pydicom
from pydicom.datadict import keyword_for_tag
from pydicom.dataelem import RawDataElement
from pydicom.errors import BytesLengthException
from pydicom.multival import MultiValue
from pydicom.tag import Tag

from bundles.io.dicom.codecs import is_compressed_syntax
from bundles.io.image import MAX_VOXELS, check_size
from bundles.utils.errors import InputError, wrap_read_errors

Tags = Mapping[str, Any]

_SEARCH_KEYWORDS = (
    *("SOPClassUID", "StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID", "PatientID", "Modality"),
    *("SeriesNumber", "SeriesDescription", "AcquisitionNumber", "InstanceNumber", "ImageType", "SequenceName"),
    *("TriggerTime", "EchoNumbers", "EchoTime", "InversionTime", "DiffusionBValue", "ComplexImageComponent"),
    *("NumberOfFrames", "Rows", "Columns", "SamplesPerPixel", "BitsAllocated", "PhotometricInterpretation"),
    *("PixelSpacing", "SliceThickness", "ImagePositionPatient", "ImageOrientationPatient"),
    *("AcquisitionTime", "AcquisitionDateTime", "VolumeBasedCalculationTechnique"),
)
# The search for series does not need these.
_DECODING_KEYWORDS = (
    *("RescaleSlope", "RescaleIntercept", "SpacingBetweenSlices"),
    *("PixelRepresentation", "PixelPaddingValue", "PixelPaddingRangeLimit"),
)
_SEARCH_TAGS: list[Any] = [Tag(keyword) for keyword in _SEARCH_KEYWORDS]
_ALL_TAGS: list[Any] = [Tag(keyword) for keyword in _SEARCH_KEYWORDS + _DECODING_KEYWORDS]
_SHARED_GROUPS = "SharedFunctionalGroupsSequence"
_PER_FRAME_GROUPS = "PerFrameFunctionalGroupsSequence"
_FUNCTIONAL_GROUP_NAMES = (
    *("PlanePosition", "PlaneOrientation", "PixelMeasures", "PixelValueTransformation", "CardiacSynchronization"),
    *("MREcho", "MRDiffusion", "MRImageFrameType", "CTImageFrameType", "FrameContent"),
)
# Keywords of enhanced multi-frame files, and their equivalents in classic single-frame files.
_CLASSIC_KEYWORDS = {
    "NominalCardiacTriggerDelayTime": "TriggerTime",
    "EffectiveEchoTime": "EchoTime",
    "FrameType": "ImageType",
    "FrameAcquisitionNumber": "AcquisitionNumber",
    "FrameAcquisitionDateTime": "AcquisitionDateTime",
}
_FRAME_KEYWORDS = {*_SEARCH_KEYWORDS, *_CLASSIC_KEYWORDS, *_DECODING_KEYWORDS}
_VALUE_MULTIPLICITIES = {"PixelSpacing": 2, "ImagePositionPatient": 3, "ImageOrientationPatient": 6}
_FILE_META_TAGS = (0x00020002, 0x00020010)  # MediaStorageSOPClassUID and TransferSyntaxUID


@dataclass(frozen=True, slots=True)
class DicomHeader:
    """Selected tags and storage properties of a DICOM file.

    Attributes:
        path: the file.
        directory: parent of `path`, stored because grouping accesses it for every slice.
        tags: values by keyword. Empty and malformed values are omitted.
        sop_class_name: name of the SOP class, such as "CT Image Storage", or "" if it is unknown.
        is_compressed: whether the transfer syntax compresses the pixel data.
        is_complete: whether the file is long enough to contain its pixel data.
        transfer_syntax: TransferSyntaxUID.
    """

    path: Path
    directory: Path
    tags: Tags
    sop_class_name: str
    is_compressed: bool
    is_complete: bool
    transfer_syntax: str = ""

    @property
    def is_image(self) -> bool:
        """Whether this is an image. Reports, spectra, doses and segmentations are not, even if they have Rows."""
        return "Image Storage" in self.sop_class_name if self.sop_class_name else "Rows" in self.tags

    @property
    def is_2d(self) -> bool:
        """Whether this is a 2D image, such as ultrasound or a photograph, rather than data of a CT or MR volume."""
        default_modality = "CT" if "ImagePositionPatient" in self.tags else ""
        modality = self.tags.get("Modality") or default_modality
        return modality not in ("CT", "MR") or self.tags.get("SamplesPerPixel", 1) > 1

    @property
    def frame_count(self) -> int:
        """NumberOfFrames, by default 1."""
        return _get_frame_count(self.tags)


def read_header(path: Path, for_decoding: bool = True) -> DicomHeader:
    """Read the header of a DICOM file.

    Args:
        path: file to read.
        for_decoding: whether to include the rescale and padding tags. Omitting them is faster.

    Raises:
        InputError: if the header is unreadable or truncated.
    """
    specific_tags = _ALL_TAGS if for_decoding else _SEARCH_TAGS
    with wrap_read_errors(path, "DICOM"), path.open("rb") as file:
        dataset = pydicom.dcmread(file, stop_before_pixels=True, force=True, specific_tags=specific_tags)
        header_size = file.tell()
        remaining_size = file.seek(0, os.SEEK_END) - header_size
        tags = _decode_dataset(dataset)
        file_meta = _decode_dataset(dataset.file_meta, _FILE_META_TAGS)
        sop_class = pydicom.uid.UID(tags.get("SOPClassUID") or file_meta.get("MediaStorageSOPClassUID", ""))
        sop_class_name = sop_class.name if sop_class.name != sop_class else ""
        is_intact_object = "Storage" in sop_class_name or (sop_class and "SeriesInstanceUID" in tags)
        is_non_image_object = is_intact_object and "Image Storage" not in sop_class_name
        if not {"Rows", "BitsAllocated"} <= tags.keys() and not is_non_image_object:
            raise InputError(path, "is truncated: its header ends early. Copy or export it again.")
        syntax = pydicom.uid.UID(file_meta.get("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian))
        native_size = _compute_native_pixel_data_size(tags)
        is_compressed = is_compressed_syntax(syntax)
        min_size = 1 if is_compressed else max(native_size, 1)
        is_complete = syntax == pydicom.uid.DeflatedExplicitVRLittleEndian or remaining_size >= min_size
        return DicomHeader(path, path.parent, tags, sop_class_name, is_compressed, is_complete, syntax)


def read_image_header(path: Path) -> DicomHeader:
    """Read the header of a DICOM file, and check that its pixel data can be decoded.

    Raises:
        InputError: if the file is unreadable, truncated, too large or not an image.
    """
    header = read_header(path)
    if header.sop_class_name == "Media Storage Directory Storage":
        raise InputError(path, f"is a DICOMDIR index, expected an image. Pass its directory, {path.absolute().parent}.")
    if not header.is_image:
        raise InputError(path, f"is a DICOM file without an image ({header.sop_class_name or 'private SOP class'}).")
    check_size(path, (header.tags.get("Columns", 0), header.tags["Rows"], header.frame_count), MAX_VOXELS)
    if not header.is_complete:
        raise InputError(path, "is truncated: its pixel data is incomplete. Copy or export it again.")
    return header


def read_frame_tags(header: DicomHeader) -> list[Tags]:
    """Return the tags that each frame of a file would have as a classic single-frame file.

    Raises:
        InputError: if the functional groups are unreadable or do not match NumberOfFrames.
    """
    if header.frame_count == 1 and "ImagePositionPatient" in header.tags:
        return [header.tags]
    with wrap_read_errors(header.path, "DICOM"):
        dataset = pydicom.dcmread(
            header.path, stop_before_pixels=True, force=True, specific_tags=[_SHARED_GROUPS, _PER_FRAME_GROUPS]
        )
        shared_tags = [_flatten_functional_groups(groups) for groups in dataset.get(_SHARED_GROUPS) or ()]
        per_frame_tags = [_flatten_functional_groups(groups) for groups in dataset.get(_PER_FRAME_GROUPS) or ()]
    if per_frame_tags and len(per_frame_tags) != header.frame_count:
        raise InputError(
            header.path,
            f"has {header.frame_count} frames, but {len(per_frame_tags)} items in {_PER_FRAME_GROUPS}. "
            "Export it again.",
        )
    common_tags = dict(header.tags)
    if shared_tags:
        common_tags.update(shared_tags[0])
    return [common_tags | tags for tags in per_frame_tags or [{}] * header.frame_count]


def get_image_types(tags: Tags) -> tuple[str, ...]:
    """Return the values of ImageType, which may be missing or have a single value."""
    image_types = tags.get("ImageType", ())
    return (image_types,) if isinstance(image_types, str) else tuple(image_types)


def _get_frame_count(tags: Tags) -> int:
    """Return NumberOfFrames, by default 1."""
    return int(tags.get("NumberOfFrames") or 1)


def _compute_native_pixel_data_size(tags: Tags) -> int:
    """Return the size in bytes of the uncompressed pixel data."""
    is_chroma_subsampled = tags.get("PhotometricInterpretation", "").endswith("422")
    samples_per_pixel = 2 if is_chroma_subsampled else tags.get("SamplesPerPixel", 1)
    pixel_count = tags.get("Rows", 0) * tags.get("Columns", 0) * _get_frame_count(tags)
    return pixel_count * samples_per_pixel * tags.get("BitsAllocated", 8) // 8


def _flatten_functional_groups(groups: pydicom.Dataset) -> dict[str, Any]:
    """Return the values in one item of a functional groups sequence, by classic keyword."""
    tags = {}
    for group_name in _FUNCTIONAL_GROUP_NAMES:
        for item in groups.get(f"{group_name}Sequence") or ():
            for keyword, value in _decode_dataset(item).items():
                if keyword in _FRAME_KEYWORDS:
                    tags[_CLASSIC_KEYWORDS.get(keyword, keyword)] = value
    return tags


def _decode_dataset(dataset: pydicom.Dataset, selected_tags: tuple[int, ...] = ()) -> dict[str, Any]:
    """Return the valid values of `dataset` by keyword. An empty `selected_tags` selects all elements."""
    tags = {}
    for element in dataset.values():
        if selected_tags and element.tag not in selected_tags:
            continue
        if isinstance(element, RawDataElement):
            keyword, value = _decode_element(int(element.tag), element.VR, element.value, element.is_little_endian)
        else:
            keyword = keyword_for_tag(element.tag)
            value = _get_element_value(dataset, element.tag)
        if value is not None and _has_valid_multiplicity(keyword, value):
            tags[keyword] = value
    return tags


# Decoding an element takes longer than reading it, and the files of a series share most elements. The result depends
# only on the arguments, so the search for series and the readers share this cache.
@lru_cache(20_000)
def _decode_element(
    tag: int, representation: str | None, content: bytes | None, is_little_endian: bool
) -> tuple[str, Any]:
    """Return the keyword and value of a raw element. `representation` is None in an implicit VR transfer syntax."""
    keyword = keyword_for_tag(tag)
    if representation == "SQ":
        return keyword, None
    if keyword.startswith("PixelPadding"):  # US or SS: `get_padding_range` sets the sign
        representation = "US"
    element = RawDataElement(
        Tag(tag), representation, len(content or b""), content, 0, not representation, is_little_endian
    )
    return keyword, _get_element_value(pydicom.Dataset({element.tag: element}), tag)


def _has_valid_multiplicity(keyword: str, value: Any) -> bool:
    """Return whether a geometry element has the required number of values. Other elements always pass."""
    if keyword not in _VALUE_MULTIPLICITIES:
        return True
    return isinstance(value, tuple) and len(value) == _VALUE_MULTIPLICITIES[keyword]


def _get_element_value(dataset: pydicom.Dataset, tag: Any) -> Any:
    """Return an element's value as a scalar or tuple, or None if it is empty, malformed or a sequence."""
    try:
        element = dataset[tag]
        if element.is_empty or element.VR == "SQ":
            return None
        convert_value: Any = {"DS": float, "IS": int}.get(element.VR, lambda value: value)
        if isinstance(element.value, MultiValue | list):
            return tuple(map(convert_value, element.value))
        return convert_value(element.value)
    except ValueError, TypeError, BytesLengthException:
        return None

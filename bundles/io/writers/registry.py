"""Validate the `--formats` option, and dispatch masks to the encoder of each format."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from importlib import import_module

import numpy as np

from bundles.io.image import ImageSource, MedicalImage
from bundles.io.label_values import encode_label_values
from bundles.io.reader import is_dicom_source
from bundles.io.writers.segments import AlgorithmIdentification
from bundles.utils.errors import InputError, UserError, create_aggregate_error, create_unknown_name_error

# Each format NAME has a module NAME in this package, with a function `encode_NAME`.
FORMAT_SUFFIXES = {"seg_nrrd": ".seg.nrrd", "dicom_seg": "_seg.dcm", "rtstruct": "_rtstruct.dcm"}
DICOM_FORMATS = ("dicom_seg", "rtstruct")


def parse_formats(formats: str | Sequence[str] | None, is_2d: bool) -> list[str]:
    """Parse and validate the `--formats` option.

    Args:
        formats: format names, as a sequence or a comma-separated string.
        is_2d: whether the bundle segments 2D images.

    Returns:
        The unique format names, in their original order.

    Raises:
        UserError: if a format is unknown, needs a package that is not installed, or does not support 2D images.
    """
    items = formats if isinstance(formats, list | tuple) else str(formats or "").strip("[]").split(",")
    stripped_items = [str(item).strip(" '\"") for item in items]
    format_names = list(dict.fromkeys(item for item in stripped_items if item))
    for format_name in format_names:
        if format_name not in FORMAT_SUFFIXES:
            raise create_unknown_name_error("format", format_name, FORMAT_SUFFIXES)
    if is_2d and "rtstruct" in format_names:
        raise UserError(
            "`--formats rtstruct` needs a CT or MRI series, but this bundle segments 2D images. Use `dicom_seg`."
        )
    return format_names


def check_sources(formats: Sequence[str], sources: Iterable[ImageSource]) -> None:
    """Raise `UserError` if `formats` include a DICOM format and one of the readable `sources` is not DICOM."""
    dicom_formats = [format_name for format_name in formats if format_name in DICOM_FORMATS]
    if not dicom_formats:
        return
    non_dicom_paths = [source.path for source in sources if not source.error_message and not is_dicom_source(source)]
    if non_dicom_paths:
        heading = (
            f"`--formats {','.join(dicom_formats)}` needs DICOM images. Use `seg_nrrd`, which supports any image. "
            "These inputs are not DICOM:"
        )
        raise create_aggregate_error(heading, non_dicom_paths)


def encode_mask_files(
    format_name: str, mask: np.ndarray, image: MedicalImage, algorithm: AlgorithmIdentification
) -> Iterator[tuple[str, bytes]]:
    """Encode a mask as one file for each time frame, because none of the formats has a time axis.

    Args:
        format_name: key of `FORMAT_SUFFIXES`.
        mask: class indices on the grid of `image`, of shape (H, W), (X, Y, Z) or (X, Y, Z, T).
        image: image that was segmented.
        algorithm: the model and its segments.

    Yields:
        The file name suffix and the content of each file.

    Raises:
        InputError: if the header of `image` is invalid for the format.
    """
    module = import_module(f"{__package__}.{format_name}")  # deferred, because pydicom and ITK are slow to import
    encode_frame = getattr(module, f"encode_{format_name}")
    label_values = algorithm.label_values
    # DICOM numbers its segments from 1 without gaps, and 3D Slicer reserves the value 0 for the background.
    if format_name not in DICOM_FORMATS and label_values and label_values[0] == 0:
        mask = encode_label_values(mask, label_values)
        segments = tuple(replace(segment, value=label_values[segment.value]) for segment in algorithm.segments)
        algorithm = replace(algorithm, segments=segments)
    for frame_index, (frame_suffix, frame_mask) in enumerate(_split_time_frames(mask).items()):
        try:
            content = encode_frame(frame_mask, image, frame_index, algorithm)
        except UserError:
            raise
        except (ValueError, AttributeError) as error:  # pydicom raises these for an invalid header
            raise InputError(image.path, f"has a mask, but it cannot be written as {format_name}: {error}") from error
        yield frame_suffix + FORMAT_SUFFIXES[format_name], content


def _split_time_frames(mask: np.ndarray) -> dict[str, np.ndarray]:
    """Return the mask of each time frame by its file name suffix, which is empty if there is no time axis."""
    if mask.ndim != 4:
        return {"": mask}
    return {f"_frame{index + 1:02}": mask[..., index] for index in range(mask.shape[3])}

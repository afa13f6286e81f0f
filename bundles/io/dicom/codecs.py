"""Fallbacks for the DICOM files that ITK rejects although they are valid."""

from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.uid import UID, SecondaryCaptureImageStorage

from bundles.io.video import decode_embedded_video
from bundles.utils.errors import InputError, wrap_read_errors

_PREFIX = "1.2.840.10008.1.2"
# The compressed transfer syntaxes that ITK decodes: JPEG, JPEG-LS, JPEG 2000 and RLE.
_ITK_SYNTAXES = {f"{_PREFIX}.5", *(f"{_PREFIX}.4.{number}" for number in (50, 51, 53, 55, 57, 70, 80, 81, 90, 91))}
_VIDEO_SYNTAXES = {f"{_PREFIX}.4.{number}" for number in range(100, 109)}  # MPEG-2, H.264 and HEVC
_HIGH_THROUGHPUT_SYNTAXES = {f"{_PREFIX}.4.{number}" for number in (201, 202, 203)}


def is_compressed_syntax(syntax: UID) -> bool:
    """Return whether pixel data is compressed. That is assumed for a transfer syntax that pydicom does not know."""
    return not syntax.is_transfer_syntax or syntax.is_compressed


def is_video_syntax(syntax: str) -> bool:
    """Return whether pixel data is one video stream. The suffix `.1` denotes a stream in several fragments."""
    return syntax.removesuffix(".1") in _VIDEO_SYNTAXES


def decode_video(path: Path) -> np.ndarray:
    """Return the frames of a file with a video transfer syntax, as uint8 with shape (frames, rows, columns, 3).

    Raises:
        InputError: if the extra `video` is missing, or the stream cannot be decoded.
    """
    with wrap_read_errors(path, "DICOM"):
        dataset = pydicom.dcmread(path, force=True)
        if pydicom.__version__.startswith("2."):
            content = pydicom.encaps.defragment_data(dataset.PixelData)
        else:
            content = next(pydicom.encaps.generate_frames(dataset.PixelData, number_of_frames=1))
        frame_count = int(dataset.get("NumberOfFrames") or 1)
    return decode_embedded_video(path, content, frame_count, (dataset.Rows, dataset.Columns))


def convert_for_itk(path: Path, dataset: Any) -> None:
    """Give `dataset` a SOP class and a transfer syntax that ITK supports, in place.

    ITK rejects newer SOP classes such as dermoscopy, although their pixel data is encoded like any other.

    Raises:
        InputError: if neither ITK nor pydicom has a decoder for the transfer syntax. The message names `path`.
    """
    syntax = UID(dataset.file_meta.get("TransferSyntaxUID", _PREFIX))
    if is_compressed_syntax(syntax) and syntax not in _ITK_SYNTAXES:
        try:
            dataset.decompress()
        except (RuntimeError, ValueError) as error:  # includes NotImplementedError
            if "as exceptions were raised" in str(error):  # pydicom has a decoder, which rejected the data
                raise
            raise InputError(path, _describe_missing_codec(syntax)) from error
    dataset.SOPClassUID = SecondaryCaptureImageStorage
    dataset.file_meta.MediaStorageSOPClassUID = SecondaryCaptureImageStorage


def _describe_missing_codec(syntax: UID) -> str:
    """Return the error message for a transfer syntax without a decoder."""
    if syntax in _HIGH_THROUGHPUT_SYNTAXES:
        remedy = 'Install its codec with `pip install "pydicom>=3" pylibjpeg pylibjpeg-openjpeg`.'
    else:
        remedy = "pydicom has no codec for it. Export the image uncompressed, or as JPEG, JPEG-LS or JPEG 2000."
    return f"has the unsupported transfer syntax {syntax.name}. {remedy}"

"""Conversion of the slices of a CT or MR volume to the modality's units."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from scipy import ndimage

from bundles.io.dicom.headers import Tags, read_frame_tags
from bundles.io.dicom.pixels import (
    apply_rescale,
    decode_stored_values,
    decode_with_itk,
    find_padding,
    get_padding_range,
    get_rescale,
    is_inverted,
)
from bundles.io.dicom.planes import Plane

SliceReader = Callable[[Plane], np.ndarray]

_AIR_HU = -1000
_SOFT_TISSUE_HU = (-200, 300)


def needs_stored_values(tags: Tags) -> bool:
    """Return whether ITK's values are wrong for a slice: it is MONOCHROME1, or its padding is not background."""
    if is_inverted(tags):
        return True
    padding_range = get_padding_range(tags)
    if padding_range is None:
        return False
    if tags.get("Modality") == "MR":
        return bool(padding_range.any())
    return bool(apply_rescale(padding_range, tags).max() > _AIR_HU)


def create_itk_reader(planes: Sequence[Plane]) -> SliceReader:
    """Return a function that decodes one of `planes` with ITK. A multi-frame file is decoded once."""
    multi_frame_planes = defaultdict(list)
    for plane in planes:
        if plane.header.frame_count > 1:
            multi_frame_planes[plane.header.path].append(plane)
    decoded_files = {}
    for path, file_planes in multi_frame_planes.items():
        header = file_planes[0].header
        has_all_frames = [plane.frame_index for plane in file_planes] == list(range(header.frame_count))
        all_frame_tags = [plane.tags for plane in file_planes] if has_all_frames else read_frame_tags(header)
        decoded_files[path] = decode_with_itk(header, all_frame_tags), get_rescale(all_frame_tags[0])

    def read_slice(plane: Plane) -> np.ndarray:
        if plane.header.path not in decoded_files:
            return decode_with_itk(plane.header, [plane.tags])[0]
        frames, (applied_slope, applied_intercept) = decoded_files[plane.header.path]
        slope, intercept = get_rescale(plane.tags)
        if (slope, intercept) == (applied_slope, applied_intercept):
            return frames[plane.frame_index]
        stored_values = (frames[plane.frame_index] - applied_intercept) / applied_slope
        return (stored_values * slope + intercept).astype(np.float32)

    return read_slice


def create_stored_value_reader(planes: Sequence[Plane]) -> SliceReader:
    """Return a function that rescales the stored values of one of `planes`, and sets its padding to background.

    Hounsfield units do not depend on PhotometricInterpretation. MR has no units, so a MONOCHROME1 volume is inverted if
    most of its stored values are high: in a magnitude image, most are low.
    """
    headers = {plane.header.path: plane.header for plane in planes if plane.header.frame_count > 1}
    decoded_files = {path: decode_stored_values(header) for path, header in headers.items()}

    def read_stored_values(plane: Plane) -> np.ndarray:
        frames = decoded_files.get(plane.header.path)
        if frames is None:
            frames = decode_stored_values(plane.header)
        return frames[plane.frame_index]

    is_mr = planes[0].tags.get("Modality") == "MR"
    inversion_offset = None
    if is_mr and is_inverted(planes[0].tags):
        for plane in planes:
            if plane.header.path not in decoded_files:
                decoded_files[plane.header.path] = decode_stored_values(plane.header)
        inversion_offset = _find_inversion_offset(planes, read_stored_values)

    def read_slice(plane: Plane) -> np.ndarray:
        stored_values = read_stored_values(plane)
        values = apply_rescale(stored_values, plane.tags)
        if inversion_offset is not None:
            values = inversion_offset - values
        padding = find_padding(stored_values, plane.tags)
        if not is_mr and ((values[padding] > _SOFT_TISSUE_HU[0]) & (values[padding] < _SOFT_TISSUE_HU[1])).any():
            # Tissue has this value too, so only regions that touch the image border are padding.
            padding = ~ndimage.binary_fill_holes(~padding)
        values[padding] = 0 if is_mr else _AIR_HU
        return values

    return read_slice


def _find_inversion_offset(planes: Sequence[Plane], read_stored_values: SliceReader) -> np.number | None:
    """Return the highest value if the background is bright, and otherwise None."""
    statistics = []
    for plane in planes:
        stored_values = read_stored_values(plane)
        values = apply_rescale(stored_values[~find_padding(stored_values, plane.tags)], plane.tags)
        if values.size:
            statistics.append((values.min(), np.median(values), values.max()))
    if not statistics:
        return None
    minima, medians, maxima = zip(*statistics, strict=True)
    is_bright = np.median(medians) - min(minima) > 0.6 * (max(maxima) - min(minima))
    return max(maxima) if is_bright else None

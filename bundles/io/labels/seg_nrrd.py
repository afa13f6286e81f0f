"""Read 3D Slicer segmentations: NRRD files whose header stores the name, value and layer of each segment."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np

from bundles.io.image import LPS_TO_RAS, MedicalImage, get_suffix
from bundles.io.labels.alignment import align_to_image_grid, apply_exif_orientation, create_shape_mismatch_error
from bundles.io.labels.label_map import LabelSegment, convert_to_unsigned
from bundles.utils.errors import InputError, wrap_read_errors

_FORMAT_NAME = "a 3D Slicer segmentation"
_SEGMENT_FIELD = re.compile(r"Segment(\d+)_")


def is_seg_nrrd(path: Path) -> bool:
    """Return whether `path` is an NRRD file with segment fields in its header."""
    if get_suffix(path) not in (".nrrd", ".nhdr"):
        return False
    with wrap_read_errors(path, "NRRD"), path.open("rb") as file:
        header_lines = takewhile(bytes.strip, file)  # the header ends at the first empty line
        return any(line.startswith(b"Segment0_") for line in header_lines)


def read_seg_nrrd(path: Path, image: MedicalImage) -> list[LabelSegment]:
    """Read the segments of a 3D Slicer segmentation on the grid of `image`.

    Args:
        path: `.seg.nrrd` file, which may be cropped and may have several layers.
        image: image that the segmentation belongs to.

    Raises:
        InputError: if the file is unreadable, is not 3D, is on a different grid, or has values without a segment.
    """
    # pynrrd and slicerio drop non-ASCII characters from segment names, and SimpleITK does not.
    import SimpleITK as sitk

    from bundles.io.itk import read_sitk_image

    segmentation = read_sitk_image(path, _FORMAT_NAME, image_io="NrrdImageIO")
    if segmentation.GetDimension() != 3:
        raise InputError(
            path, f"has {segmentation.GetDimension()} axes, expected 3. Save one segmentation for each time frame."
        )
    header = {key: segmentation.GetMetaData(key) for key in segmentation.GetMetaDataKeys()}
    lps_affine = np.eye(4)
    lps_affine[:3, :3] = np.reshape(segmentation.GetDirection(), (3, 3)) * segmentation.GetSpacing()
    lps_affine[:3, 3] = segmentation.GetOrigin()
    voxels = convert_to_unsigned(path, sitk.GetArrayFromImage(segmentation))
    stored_layers = voxels.T.reshape(-1, *segmentation.GetSize())
    layers = [_align_layer(path, layer, lps_affine, image) for layer in stored_layers]
    with wrap_read_errors(path, _FORMAT_NAME):
        segment_indices = {int(match[1]) for match in map(_SEGMENT_FIELD.match, header) if match}
        segments = [_extract_segment(path, header, index, layers) for index in sorted(segment_indices)]
    if sum(np.count_nonzero(segment.mask) for segment in segments) < np.count_nonzero(stored_layers):
        raise InputError(path, "has label values that no segment in its header declares. Save it again from 3D Slicer.")
    return segments


def _extract_segment(path: Path, header: Mapping[str, str], index: int, layers: Sequence[np.ndarray]) -> LabelSegment:
    """Return the segment that the header fields `Segment{index}_*` describe."""
    has_multiple_layers = len(layers) > 1
    # Before 3D Slicer 4.11, every segment had a separate layer and the value 1.
    label_value = int(header.get(f"Segment{index}_LabelValue", 1))
    layer_index = int(header.get(f"Segment{index}_Layer", index if has_multiple_layers else 0))
    name = header.get(f"Segment{index}_Name", "")
    segment_value = index + 1 if has_multiple_layers else label_value  # label values are unique only within a layer
    return LabelSegment.from_mask(path, name, segment_value, layers[layer_index] == label_value)


def _align_layer(path: Path, layer: np.ndarray, lps_affine: np.ndarray, image: MedicalImage) -> np.ndarray:
    """Return a layer of shape (X, Y, Z) on the grid of `image`."""
    if not layer.any():  # 3D Slicer saves an empty segmentation as one voxel at an arbitrary position
        return np.zeros(image.shape, np.uint8)
    if not image.is_2d:
        return align_to_image_grid(path, layer, LPS_TO_RAS @ lps_affine, image, allow_any_crop=True)
    if layer.shape[2] > 1:
        raise create_shape_mismatch_error(path, layer.shape, image)
    # The first pixel of a 2D image is at the origin.
    column, row, _ = np.rint(np.linalg.solve(lps_affine[:3, :3], lps_affine[:3, 3])).astype(int)
    return apply_exif_orientation(path, layer[..., 0].T, image, np.array([row, column]))

"""Writing and reading of mask files. Each has a provenance tag, which tells a later run whether it may be replaced."""

import io
import logging
import os
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import IO, NamedTuple

import nibabel as nib
import numpy as np
from isal import igzip
from PIL import Image, PngImagePlugin

from bundles.io.gantry_tilt import correct_shear, get_orthogonal_grid, is_tilted
from bundles.io.image import MedicalImage, compute_digest, get_stem
from bundles.io.label_values import derive_label_values, encode_label_values
from bundles.io.labels import ClassMapping
from bundles.io.nifti import read_nifti, write_nifti
from bundles.io.png import write_png
from bundles.io.raster import open_raster_image
from bundles.utils.errors import InputError
from bundles.utils.files import exists, open_atomic

log = logging.getLogger(__name__)

_TAG_KEY = "medseg"
_LABEL_VALUES_ENCODING = "values"


class ProvenanceTag(NamedTuple):
    """Digests of a mask's inputs and of its content, stored in the mask file.

    Attributes:
        input_path: digest of the resolved path of the image.
        input_content: digest of the image's voxels and grid.
        config_hash: digest of the weights and options that produced the mask.
        mask: digest of the mask as it was written.
        encoding: "" if the mask holds class indices, or "values" if it holds the user's label values.
    """

    input_path: str
    input_content: str
    config_hash: str
    mask: str
    encoding: str = ""

    @classmethod
    def from_image(cls, image: MedicalImage, config_hash: str, mask_digest: str, encoding: str = "") -> ProvenanceTag:
        """Create the tag of a mask that was predicted from `image`."""
        path_digest = sha256(os.fsencode(image.path.resolve())).hexdigest()[:12]
        return cls(path_digest, image.digest, config_hash, mask_digest, encoding)


def get_mask_path(output_dir: Path, name: Path, is_2d: bool) -> Path:
    """Return the path of the mask for the image with the relative `name`: PNG if `is_2d`, and otherwise NIfTI."""
    suffix = "_seg.png" if is_2d else "_seg.nii.gz"
    return output_dir / name.with_name(name.name + suffix)


def select_label_values(label_values: Sequence[int] | None, class_count: int, is_2d: bool) -> Sequence[int] | None:
    """Return the label values that a mask file uses. A binary 2D mask uses none: it holds 0 and 255."""
    return None if is_2d and class_count == 2 else label_values


def write_mask(
    path: Path,
    mask: np.ndarray,
    image: MedicalImage,
    class_count: int,
    config_hash: str,
    label_values: Sequence[int] | None = None,
) -> None:
    """Write the mask of a volume as NIfTI, or that of a 2D image as PNG. A binary PNG mask holds 0 and 255.

    For a tilted series, the NIfTI file is shear-corrected, and a sibling NRRD file has the original sheared grid.

    Args:
        path: file to write.
        mask: class indices, with the shape `image.shape`.
        image: image that was segmented.
        class_count: number of classes, including the background.
        config_hash: digest of the weights and options that produced the mask.
        label_values: value to write for each class, or None to write class indices.
    """
    label_values = select_label_values(label_values, class_count, image.is_2d)
    if is_tilted(image):
        _write_sheared_mask(path.with_name(f"{get_stem(path)}.nrrd"), encode_label_values(mask, label_values), image)
    mask = encode_label_values(correct_shear(mask, image), label_values)
    encoding = _LABEL_VALUES_ENCODING if label_values else ""
    tag = ProvenanceTag.from_image(image, config_hash, compute_digest(mask), encoding)
    tag_text = " ".join([_TAG_KEY, *tag]).rstrip()
    with open_atomic(path) as file:
        if mask.dtype == np.uint16:
            _write_uint16_mask(file, mask, get_orthogonal_grid(image), tag_text)
        elif image.is_2d:
            write_png(file, mask * 255 if class_count == 2 else mask, {_TAG_KEY: tag_text})
        else:
            write_nifti(file, mask, get_orthogonal_grid(image), tag_text)


def has_provenance_tag(path: Path) -> bool:
    """Return whether `write_mask` created the file, even if it was edited afterward."""
    return _read_provenance_tag(path) is not None


def select_mask_class_mapping(path: Path, class_mapping: ClassMapping) -> ClassMapping:
    """Return the class mapping with which to read the mask at `path`.

    Args:
        path: a mask from this package or from another tool.
        class_mapping: mapping of the dataset's labels. It applies to a mask from another tool.
    """
    tag = _read_provenance_tag(path)
    if tag is None:
        return class_mapping
    if not tag.encoding:
        return ClassMapping(class_mapping.classes)
    if derive_label_values(class_mapping.label_keys, len(class_mapping.classes)) is None:
        return class_mapping
    return ClassMapping(class_mapping.classes, class_mapping.label_keys)


def read_unmodified_mask(path: Path, class_count: int) -> tuple[ProvenanceTag, np.ndarray] | None:
    """Read a mask that `write_mask` created, for `class_count` classes including the background.

    Returns:
        The tag and the mask, which holds label values if `ProvenanceTag.encoding` is set and otherwise class indices.
        None if another tool created or modified the file.
    """
    tag, mask = _read_tagged_mask(path)
    if path.suffix == ".png" and class_count == 2 and not ((mask > 0) & (mask < 255)).any():
        mask = (mask > 0).view(np.uint8)
    if tag is None or tag.mask != compute_digest(mask):
        return None
    return tag, mask


def _write_uint16_mask(file: IO[bytes], mask: np.ndarray, image: MedicalImage, tag_text: str) -> None:
    """Write a mask with label values above 255. `write_png` and `write_nifti` support only uint8."""
    if image.is_2d:
        text_chunks = PngImagePlugin.PngInfo()
        text_chunks.add_text(_TAG_KEY, tag_text)
        Image.fromarray(mask).save(file, "PNG", pnginfo=text_chunks)
        return
    template = io.BytesIO()
    write_nifti(template, np.zeros(mask.shape, np.uint8, "F"), image, tag_text)
    image_class = nib.Nifti2Image if isinstance(image.header, nib.Nifti2Header) else nib.Nifti1Image
    header = image_class.from_bytes(igzip.decompress(template.getvalue())).header
    file.write(igzip.compress(image_class(mask, None, header, dtype=np.uint16).to_bytes(), mtime=0))


def _write_sheared_mask(path: Path, mask: np.ndarray, image: MedicalImage) -> None:
    """Write `mask` as NRRD on the sheared grid of `image`, unless another tool created or modified `path`."""
    from bundles.io.itk import encode_nrrd

    assert image.affine is not None
    if exists(path) and not _is_unmodified_nrrd(path):
        log.warning("Keeping %s, which another tool created or modified.", path)
        return
    with open_atomic(path) as file:
        file.write(encode_nrrd(mask, image.affine, {_TAG_KEY: compute_digest(mask)}))


def _is_unmodified_nrrd(path: Path) -> bool:
    """Return whether the digest in a NRRD header matches the voxels."""
    from bundles.io.itk import read_itk, read_sitk_image

    try:
        itk_image = read_sitk_image(path, "NRRD", image_io="NrrdImageIO")
        if not itk_image.HasMetaDataKey(_TAG_KEY):
            return False
        return itk_image.GetMetaData(_TAG_KEY) == compute_digest(read_itk(path).array)
    except InputError:
        return False


def _read_provenance_tag(path: Path) -> ProvenanceTag | None:
    """Return the tag of a file with a mask's name, or None."""
    if not path.name.endswith(("_seg.png", "_seg.nii.gz")):
        return None
    tag, _ = _read_tagged_mask(path)
    return tag


def _read_tagged_mask(path: Path) -> tuple[ProvenanceTag | None, np.ndarray]:
    """Return the tag, if any, and the stored values of a PNG or NIfTI mask."""
    if path.suffix == ".png":
        pil_image, _ = open_raster_image(path)
        tag_text = str(pil_image.info.get(_TAG_KEY, ""))
        mask = np.array(pil_image)
    else:
        volume = read_nifti(path)
        tag_text = volume.header["descrip"].item().decode(errors="replace")
        mask = volume.array
    key, *fields = tag_text.split(" ")
    if key != _TAG_KEY or len(fields) not in (4, 5):
        return None, mask
    return ProvenanceTag(*fields), mask

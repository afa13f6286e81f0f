"""Geometry of NRRD and MetaImage files."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from bundles import Segmenter, UserError
from bundles.io.image import ImageSource
from bundles.io.labels import read_label
from tests.utils.dicom_files import read_single_image
from tests.utils.phantoms import AFFINE, create_ct_phantom, save_image

CT_VOLUME, _ = create_ct_phantom()
LABEL_4D = np.random.default_rng(0).integers(0, 3, (6, 7, 8, 2)).astype(np.int16)
AFFINE_4D = np.array([[2.0, 0, 0, 7], [0, 3, 0, 8], [0, 0, 4, 9], [0, 0, 0, 1]])
UNITS = [("mm", 1), ("cm", 10), ("m", 1000), ("microns", 0.001)]
SPACES = [
    ("right-anterior-superior-time", (1, 1, 1)),
    ("RAST", (1, 1, 1)),
    ("LAST", (-1, 1, 1)),
    ("LPST", (-1, -1, 1)),
    ("RAS", (1, 1, 1)),
    ("LAS", (-1, 1, 1)),
]


def write_nrrd(*geometry_lines):
    base_lines = ["NRRD0004", "type: short", "dimension: 3", "sizes: 44 36 6", "endian: little", "encoding: raw"]
    Path("a.nrrd").write_bytes("\n".join([*base_lines, *geometry_lines, "", ""]).encode() + CT_VOLUME.tobytes("F"))
    return "a.nrrd"


def write_mha(*geometry_lines):
    lines = ["NDims = 3", "DimSize = 44 36 6", *geometry_lines, "ElementType = MET_SHORT", "ElementDataFile = LOCAL"]
    Path("a.mha").write_bytes("\n".join([*lines, ""]).encode() + CT_VOLUME.tobytes("F"))
    return "a.mha"


def write_4d_nrrd(array, space, signs, time_first=False):
    """Write a 4D `array` with the geometry `AFFINE_4D`. `signs` converts RAS to `space`."""
    has_time = space.endswith(("time", "ST"))
    vectors = np.diag([2, 3, 4, 1])[:, : 3 + has_time] * [*signs, 1][: 3 + has_time]
    origin = (np.array([7, 8, 9, 0]) * [*signs, 1])[: 3 + has_time]
    *directions, origin = (f"({','.join(map(str, vector))})" for vector in [*vectors, origin])
    kinds = ["domain"] * 3 + ["time" if has_time else "list"]
    if not has_time:
        directions[3] = "none"
    order = [3, 0, 1, 2] if time_first else [0, 1, 2, 3]
    fields = {
        "type": "short",
        "dimension": 4,
        "space": space,
        "sizes": " ".join(str(array.shape[axis]) for axis in order),
        "space directions": " ".join(directions[axis] for axis in order),
        "kinds": " ".join(kinds[axis] for axis in order),
        "endian": "little",
        "encoding": "raw",
        "space origin": origin,
    }
    header = "".join(f"{name}: {value}\n" for name, value in fields.items())
    Path("a.nrrd").write_bytes(f"NRRD0004\n{header}\n".encode() + array.transpose(order).astype("<i2").tobytes("F"))
    return Path("a.nrrd")


@pytest.mark.parametrize("time_first", [False, True])
@pytest.mark.parametrize(("space", "signs"), SPACES)
def test_nrrd_image_space_is_converted_to_ras(space, signs, time_first):
    image = read_single_image(write_4d_nrrd(LABEL_4D, space, signs, time_first))
    np.testing.assert_allclose(image.affine, AFFINE_4D)
    assert np.array_equal(image.array, LABEL_4D)


@pytest.mark.parametrize("time_first", [False, True])
@pytest.mark.parametrize(("space", "signs"), SPACES)
def test_nrrd_label_space_is_converted_to_ras(space, signs, time_first):
    label_source = ImageSource(write_4d_nrrd(LABEL_4D, space, signs, time_first))
    image = read_single_image(save_image("image.nii", LABEL_4D, AFFINE_4D))
    assert np.array_equal(read_label([label_source], image, 3), LABEL_4D)


@pytest.mark.parametrize(("unit", "unit_mm"), UNITS)
def test_nrrd_space_units_are_converted_to_mm(unit, unit_mm):
    path = write_nrrd(
        "space: right-anterior-superior",
        f"space directions: ({2 / unit_mm},0,0) (0,{2 / unit_mm},0) (0,0,{5 / unit_mm})",
        f"space origin: ({-30 / unit_mm},{-20 / unit_mm},{100 / unit_mm})",
        f'space units: "{unit}" "{unit}" "{unit}"',
    )
    np.testing.assert_allclose(read_single_image(path).affine, AFFINE, atol=1e-6)


@pytest.mark.parametrize(("unit", "unit_mm"), UNITS)
def test_nrrd_spacing_units_are_converted_to_mm(unit, unit_mm):
    path = write_nrrd(f"spacings: {2 / unit_mm} {2 / unit_mm} {5 / unit_mm}", f'units: "{unit}" "{unit}" "{unit}"')
    assert read_single_image(path).spacing == pytest.approx((2, 2, 5))


@pytest.mark.parametrize(
    ("write_file", "geometry_lines", "bundle_name", "expected_message"),
    [
        (write_nrrd, [], "acdc", "no voxel size"),
        (write_nrrd, ["spacings: 2 2 nan"], "acdc", "no voxel size"),
        (write_nrrd, ["spacings: 2 2 5", 'units: "px" "px" "px"'], "acdc", "known unit"),
        (write_mha, [], "acdc", "no voxel size"),
        (write_mha, ["TransformMatrix = 1 0 0 0 1 0 0 0 1"], "synapse", "no voxel size"),
    ],
)
def test_volume_without_spacing_is_rejected(write_file, geometry_lines, bundle_name, expected_message, tiny_bundles):
    with pytest.raises(UserError, match=expected_message):
        Segmenter(tiny_bundles[bundle_name])(write_file(*geometry_lines))


@pytest.mark.parametrize(
    ("write_file", "geometry_lines"),
    [
        (write_mha, ["ElementSpacing = 2 2 5"]),
        (write_nrrd, ["space: scanner-xyz", "space directions: (2,0,0) (0,2,0) (0,0,5)"]),
    ],
)
def test_header_without_anatomical_space_has_no_orientation(write_file, geometry_lines):
    assert not read_single_image(write_file(*geometry_lines)).has_orientation


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require valid Unicode file names")
@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
def test_non_utf8_path_is_read(suffix):
    name = os.fsdecode("Größe".encode("latin-1"))
    Path("ascii").mkdir()
    sitk.WriteImage(sitk.ReadImage(str(save_image("ct.nii", CT_VOLUME))), f"ascii/ct{suffix}")
    os.rename(f"ascii/ct{suffix}", f"ascii/{name}{suffix}")
    os.rename("ascii", name)
    assert np.array_equal(read_single_image(name).array, CT_VOLUME)

"""Detection of DICOM projections and thick slabs."""

import logging
from pathlib import Path

import numpy as np
import pytest

from bundles.io.discovery import resolve_source
from bundles.utils.errors import InputError
from tests.utils.dicom_files import read_all_images, read_single_image, write_stack

pytest.importorskip("pydicom", minversion="3")

VOLUME = np.random.default_rng(0).integers(0, 500, (6, 4, 8)).astype(np.int16)
DERIVED = ["DERIVED", "SECONDARY", "AXIAL"]


@pytest.mark.parametrize(
    "tags",
    [
        {"ImageType": [*DERIVED, "MIP"]},
        {"ImageType": [*DERIVED, "CT_SOM5 MIP"]},
        {"ImageType": [*DERIVED, "MIN_IP"]},
        {"ImageType": [*DERIVED, "VRT"]},
        {"VolumeBasedCalculationTechnique": "MAX_IP"},
        {"SeriesDescription": "Lung MinIP"},
        {"SeriesDescription": "COR_MIP_10"},
        {"SeriesDescription": "Volume Rendering"},
        {"ImageType": DERIVED, "SliceThickness": 20},
    ],
)
def test_projection_is_skipped_with_log_message(tags, caplog):
    write_stack("in/ct", VOLUME)
    write_stack("in/slab", VOLUME, series=2, **tags)
    with caplog.at_level(logging.INFO):
        assert list(read_all_images("in")) == ["ct"]
    assert "projections" in caplog.text
    assert str(Path("in/slab")) in caplog.text


@pytest.mark.parametrize(
    "tags",
    [
        {"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED", "AVERAGE"], "SliceThickness": 5},
        {"SeriesDescription": "Thins for MIP", "SliceThickness": 2},
        {"SeriesDescription": "Abdomen semipermanent", "SliceThickness": 2},
        {"ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"], "SliceThickness": 6},
    ],
)
def test_overlapping_reconstruction_is_read(tags):
    write_stack("in", VOLUME, range(0, 16, 2), **tags)
    assert np.array_equal(read_single_image("in").array, VOLUME)


def test_directory_with_only_a_projection_is_rejected():
    write_stack("in", VOLUME, ImageType=[*DERIVED, "MIP"])
    with pytest.raises(InputError, match="projections"):
        resolve_source(Path("in"), is_2d=False)

"""DICOM series with truncated or unreadable files."""

from pathlib import Path

import numpy as np
import pytest

from bundles.io.discovery import find_inputs
from bundles.io.reader import read_image
from bundles.utils.errors import InputError
from tests.utils.corrupt_files import deny_access
from tests.utils.dicom_files import read_all_images, read_single_image, write_stack
from tests.utils.phantoms import create_ct_phantom

pytest.importorskip("pydicom", minversion="3")

CT_VOLUME, _ = create_ct_phantom()


def test_truncated_pixel_data_fails_only_its_series():
    write_stack("in", CT_VOLUME)
    truncated_path = write_stack("in", CT_VOLUME, prefix="b", series=2)[2]
    truncated_path.write_bytes(truncated_path.read_bytes()[:-100])

    intact_source, truncated_source = find_inputs(Path("in"), is_2d=False).values()

    assert np.array_equal(read_image(intact_source, is_2d=False).array, CT_VOLUME)
    with pytest.raises(InputError, match="truncated"):
        read_image(truncated_source, is_2d=False)


@pytest.mark.filterwarnings("ignore::UserWarning")  # pydicom warns about each truncated UID
def test_truncated_header_of_last_slice_fails_its_series():
    last_path = write_stack("in", CT_VOLUME)[-1]
    content = last_path.read_bytes()
    header_size = len(content) - CT_VOLUME[..., 0].nbytes
    for byte_count in range(140, header_size, 7):
        last_path.write_bytes(content[:byte_count])
        with pytest.raises(InputError, match="truncated"):
            read_all_images("in")


def test_unreadable_last_slice_fails_its_series(monkeypatch):
    write_stack("in", CT_VOLUME)
    deny_access(monkeypatch, Path, "open", "25")
    with pytest.raises(InputError, match=r"25: .*denied"):
        read_single_image("in")

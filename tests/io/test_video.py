"""Frames of AVI and MP4 clips."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from bundles.io import video
from bundles.io.discovery import find_inputs
from bundles.io.reader import read_image
from bundles.utils.errors import InputError
from tests.utils.dicom_files import read_all_images

av = pytest.importorskip("av")

FRAME_COUNT = 40


def create_frame(index):
    """Return an image whose left half encodes `index`, and whose top right corner is white."""
    pixels = np.zeros((32, 48, 3), np.uint8)
    pixels[:, :24] = 6 * index
    pixels[:8, 40:] = 255
    return pixels


def write_clip(name, codec="libx264", rotation=0):
    with av.open(name, "w", options={"movflags": "faststart"} if name.endswith("mp4") else {}) as container:
        stream = container.add_stream(codec, 25, width=48, height=32, options={"crf": "5", "qmax": "2"})
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(FRAME_COUNT):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(create_frame(index), format="rgb24")))
        container.mux(stream.encode())
    return Path(name)


def decode_index(image):
    return round(image.array[:, :16].mean() / 6)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.avi", "mpeg4"), ("a.MOV", "mjpeg")])
def test_frames_are_named_in_display_order(name, codec):
    write_clip(name, codec)
    indices = {case_name: decode_index(image) for case_name, image in read_all_images(".", is_2d=True).items()}
    assert indices == {f"a_frame{index + 1:03}": index for index in range(FRAME_COUNT)}


def test_frames_are_readable_in_any_order():
    sources = list(find_inputs(write_clip("a.mp4"), is_2d=True).values())
    indices = [39, 0, 35, 4, 3, 39]
    assert [decode_index(read_image(sources[index], is_2d=True)) for index in indices] == indices


def test_motion_jpeg_frame_equals_jpeg_file():
    with av.open(write_clip("a.avi", "mjpeg")) as container:
        expected = Image.open(io.BytesIO(bytes(next(container.demux()))))
    assert np.array_equal(read_all_images("a.avi", is_2d=True)["a_frame001"].array, expected)


def test_display_rotation_is_applied():
    image = read_all_images(write_clip("a.mp4", rotation=90), is_2d=True)["a_frame001"]
    assert np.array_equal(image.array > 128, np.rot90(create_frame(0)) > 128)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.avi", "mjpeg")])
def test_truncated_clip_is_rejected(name, codec):
    path = write_clip(name, codec)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(InputError, match="truncated"):
        read_all_images(path, is_2d=True)


def test_clip_beyond_frame_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(video, "MAX_FRAME_COUNT", 3)
    with pytest.raises(InputError, match="limit is 3 frames"):
        read_all_images(write_clip("a.mp4"), is_2d=True)


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(video, "find_spec", lambda _name: None)
    with pytest.raises(InputError, match="extra `video`"):
        read_all_images(write_clip("a.mp4"), is_2d=True)

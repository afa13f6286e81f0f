"""SOP classes and transfer syntaxes that ITK does not support."""

import io
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from bundles.utils.errors import InputError
from tests.utils.dicom_files import read_all_images, read_single_image, write_dicom_instance

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 24, 32, 3), np.uint8)
SOP_CLASSES = [
    uid.DermoscopicPhotographyImageStorage,
    uid.WideFieldOphthalmicPhotographyStereographicProjectionImageStorage,
    uid.WideFieldOphthalmicPhotography3DCoordinatesImageStorage,
]


def write_encapsulated(content, syntax, sop_class=SOP_CLASSES[0], photometric="RGB", frame_count=1):
    """Write a file whose pixel data is the single compressed fragment `content`."""
    path = write_dicom_instance("a.dcm", PIXELS[0], "RGB", SOPClassUID=sop_class, Modality="XC")
    dataset = pydicom.dcmread(path)
    dataset.PhotometricInterpretation = photometric
    dataset.NumberOfFrames = frame_count
    dataset.PixelData = encapsulate([content])
    dataset["PixelData"].is_undefined_length = True
    dataset.file_meta.TransferSyntaxUID = syntax
    pydicom.dcmwrite(path, dataset, implicit_vr=False, little_endian=True, force_encoding=True)
    return Path(path)


@pytest.mark.parametrize("sop_class", SOP_CLASSES)
def test_photograph_is_decoded(sop_class):
    path = write_dicom_instance("a.dcm", PIXELS[0], "RGB", SOPClassUID=sop_class, Modality="XC")
    assert np.array_equal(read_single_image(path, is_2d=True).array, PIXELS[0])


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., 0]], ids=["color", "gray"])
def test_multi_frame_photograph_is_decoded(pixels):
    photometric = "RGB" if pixels.ndim == 4 else "MONOCHROME2"
    path = write_dicom_instance("a.dcm", pixels, photometric, SOPClassUID=SOP_CLASSES[1], Modality="OP")
    assert np.array_equal(read_all_images(path, is_2d=True)["a_frame002"].array[..., 0], PIXELS[1, ..., 0])


def test_jpeg_photograph_is_decoded():
    buffer = io.BytesIO()
    Image.fromarray(PIXELS[0]).save(buffer, "JPEG", subsampling="4:2:2")
    path = write_encapsulated(buffer.getvalue(), uid.JPEGBaseline8Bit, photometric="YBR_FULL_422")
    assert np.allclose(read_single_image(path, is_2d=True).array, Image.open(buffer), atol=3)


@pytest.mark.parametrize("syntax", ["1.2.840.10008.1.2.4.110", "1.2.840.10008.1.2.4.999", "1.2.3.4"])
def test_missing_codec_is_reported_as_unsupported(syntax):
    with pytest.raises(InputError, match="unsupported transfer syntax"):
        read_single_image(write_encapsulated(b"payload!", syntax), is_2d=True)


def test_missing_codec_names_package():
    if pytest.importorskip("pydicom.pixels").get_decoder("1.2.840.10008.1.2.4.201").is_available:
        pytest.skip("the codec is installed")
    with pytest.raises(InputError, match="pylibjpeg-openjpeg"):
        read_single_image(write_encapsulated(b"payload!", "1.2.840.10008.1.2.4.201"), is_2d=True)


def test_corrupt_jpeg_is_reported_as_damaged():
    with pytest.raises(InputError, match="damaged"):
        read_single_image(write_encapsulated(b"payload!", uid.JPEGBaseline8Bit), is_2d=True)


@pytest.mark.parametrize(
    ("syntax", "codec", "container_format"),
    [(uid.MPEG4HP41, "libx264", "mp4"), (uid.MPEG2MPML, "mpeg2video", "mpegts")],
)
def test_video_stream_is_decoded(syntax, codec, container_format):
    av = pytest.importorskip("av")
    values = list(range(20, 240, 20))
    buffer = io.BytesIO()
    with av.open(buffer, "w", container_format) as container:
        stream = container.add_stream(codec, 25, width=32, height=24)
        for value in values:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full_like(PIXELS[0], value), format="rgb24")))
        container.mux(stream.encode())
    path = write_encapsulated(buffer.getvalue(), syntax, photometric="YBR_PARTIAL_420", frame_count=len(values))

    images = read_all_images(path, is_2d=True).values()

    assert [image.array.mean() for image in images] == pytest.approx(values, abs=5)

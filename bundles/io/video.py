"""Reader for the frames of AVI, MP4 and QuickTime clips, based on PyAV (the extra `video`)."""

import io
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from bundles.io.image import MAX_PIXELS, ImageSource, MedicalImage, check_size, create_frame_sources, get_file_version
from bundles.utils.errors import InputError, wrap_read_errors

MAX_FRAME_COUNT = 10_000
_CACHED_FRAME_COUNT = 32  # threads request consecutive frames slightly out of order
# FFmpeg detects the format from the content, and would follow the references in a playlist.
_FILE_FORMATS = "avi,mov"
_DICOM_FORMATS = "mov,mpeg,mpegts,mpegvideo,h264,hevc"
_FORMAT_NAME = "a video"
_TRUNCATED_MESSAGE = "is truncated: its video data is incomplete. Copy or export it again."
_decoder_lock = threading.Lock()


class _SequentialDecoder:
    """Decodes a clip from its start, because seeking is not frame-accurate, and caches the latest frames."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._frames: Iterator[np.ndarray] | None = None
        self._cache: deque[np.ndarray] = deque(maxlen=_CACHED_FRAME_COUNT)
        self._next_index = 0

    def read_frame(self, index: int) -> np.ndarray:
        """Return the frame with the zero-based `index`, as uint8 with shape (H, W, 3)."""
        frames, self._frames = self._frames, None  # after an error, the next call starts again
        if frames is None or index < self._next_index - len(self._cache):
            frames = _decode_file(self._path)
            self._cache.clear()
            self._next_index = 0
        # Reading one frame ahead closes the file as soon as the last frame is requested.
        while self._next_index <= index + 1 and (frame := next(frames, None)) is not None:
            self._cache.append(frame)
            self._next_index += 1
        self._frames = frames
        if index >= self._next_index:
            raise InputError(self._path, f"has only {self._next_index} decodable frames. Export it again.")
        return self._cache[index - self._next_index].copy()


def list_video_sources(path: Path) -> list[ImageSource]:
    """Return a source for each frame of a clip.

    Raises:
        InputError: if PyAV is missing, or the file is unreadable, truncated or too long.
    """
    frame_count = 0
    with _open_file(path) as file, _open_stream(path, file, _FILE_FORMATS) as (container, stream):
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise InputError(path, _TRUNCATED_MESSAGE)
            frame_count += len(packet.decode())
            if frame_count > MAX_FRAME_COUNT:
                raise InputError(path, f"is too long: the limit is {MAX_FRAME_COUNT:,} frames. Trim or split it.")
    if not frame_count:
        raise InputError(path, "is a video without frames. Export it again.")
    return create_frame_sources(path, path.stem, frame_count)


def read_video_frame(source: ImageSource) -> MedicalImage:
    """Read the frame that `source.frames` selects, as 8-bit RGB in display orientation.

    Raises:
        InputError: if the file is unreadable, or no frame is selected.
    """
    path = source.files[0]
    if not source.frames:
        raise InputError(path, "is a video clip, expected a single 2D image.")
    with _decoder_lock:
        pixels = _get_decoder(path, get_file_version(path)).read_frame(source.frames[0])
    return MedicalImage(source.path, pixels, pixels.shape[:2])


def decode_embedded_video(path: Path, content: bytes, frame_count: int, frame_shape: tuple[int, int]) -> np.ndarray:
    """Decode the MPEG-2, H.264 or HEVC stream `content` of the DICOM file `path`.

    Returns:
        A uint8 array with shape (`frame_count`, *`frame_shape`, 3).

    Raises:
        InputError: if PyAV is missing, or the stream is unreadable or does not match the arguments.
    """
    frames = np.empty((frame_count, *frame_shape, 3), np.uint8)
    decoded_count = 0
    for frame in islice(_decode_frames(path, io.BytesIO(content), _DICOM_FORMATS), frame_count):
        if frame.shape[:2] != frame_shape:
            raise InputError(path, f"has video frames of shape {frame.shape[:2]}, but its header says {frame_shape}.")
        frames[decoded_count] = frame
        decoded_count += 1
    if decoded_count < frame_count:
        raise InputError(path, _TRUNCATED_MESSAGE)
    return frames


@lru_cache(2)
def _get_decoder(path: Path, _file_version: tuple[int, int]) -> _SequentialDecoder:
    """Return the shared decoder of a clip. Two clips are in use at the transition between them."""
    return _SequentialDecoder(path)


@contextmanager
def _open_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a video file. FFmpeg reads a truncated AVI file without an error, so its declared size is checked."""
    with wrap_read_errors(path, _FORMAT_NAME), path.open("rb") as file:
        prefix = file.read(8)
        if prefix.startswith(b"RIFF") and int.from_bytes(prefix[4:], "little") > path.stat().st_size:
            raise InputError(path, _TRUNCATED_MESSAGE)
        file.seek(0)
        yield file


@contextmanager
def _open_stream(path: Path, file: IO[bytes], formats: str) -> Iterator[tuple[Any, Any]]:
    """Yield the PyAV container of `file`, which must be in one of FFmpeg's `formats`, and its video stream."""
    if not find_spec("av"):
        raise InputError(
            path, 'is a video, which is unsupported without the extra `video`: run `pip install ".[video]"`.'
        )
    import av

    options = {"format_whitelist": formats}
    with wrap_read_errors(path, _FORMAT_NAME), av.open(file, "r", container_options=options) as container:
        stream: Any = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise InputError(path, "has no video stream in a supported codec. Export it as H.264 or Motion JPEG.")
        check_size(path, (stream.codec_context.width, stream.codec_context.height), MAX_PIXELS)
        yield container, stream


def _decode_file(path: Path) -> Iterator[np.ndarray]:
    """Yield all frames of a video file."""
    with _open_file(path) as file:
        yield from _decode_frames(path, file, _FILE_FORMATS)


def _decode_frames(path: Path, file: IO[bytes], formats: str) -> Iterator[np.ndarray]:
    """Yield all frames in display order and orientation. For the arguments, see `_open_stream`."""
    with _open_stream(path, file, formats) as (container, stream):
        from av.video.reformatter import Interpolation

        # A frame's digest must not depend on the instruction set of the CPU.
        flags = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT
        for packet in container.demux(stream):
            for frame in packet.decode():
                pixels = _decode_jpeg(bytes(packet), frame) if stream.codec_context.name == "mjpeg" else None
                if pixels is None:
                    pixels = frame.to_ndarray(format="rgb24", interpolation=flags | Interpolation.FULL_CHR_H_INT)
                yield np.rot90(pixels, round(frame.rotation / 90))


def _decode_jpeg(content: bytes, frame: Any) -> np.ndarray | None:
    """Decode a Motion JPEG `frame` exactly like a JPEG file. Return None if `content` is not one complete image."""
    try:
        with Image.open(io.BytesIO(content), formats=["JPEG"]) as pil_image:
            is_complete = pil_image.size == (frame.width, frame.height)  # an interlaced frame has two fields
            return np.array(pil_image.convert("RGB")) if is_complete else None
    except OSError:
        return None

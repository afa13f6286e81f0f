"""Fast PNG encoder. Pillow tries five filters on every row, which takes longer than inference for large masks."""

import struct
from typing import IO

import numpy as np
from isal import isal_zlib

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_FILTER_UP = 2
_COLOR_TYPE_GRAY = 0
_COLOR_TYPE_RGB = 2


def write_png(file: IO[bytes], pixels: np.ndarray, text: dict[str, str]) -> None:
    """Write an 8-bit PNG image.

    Args:
        file: binary file to write to.
        pixels: uint8 array with shape (H, W) or (H, W, 3).
        text: Latin-1 key-value pairs, which are written as tEXt chunks before the pixel data.
    """
    height, width = pixels.shape[:2]
    rows = pixels.reshape(height, -1)
    scanlines = np.empty((height, 1 + rows.shape[1]), np.uint8)
    scanlines[:, 0] = _FILTER_UP
    scanlines[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=scanlines[1:, 1:])
    color_type = _COLOR_TYPE_GRAY if pixels.ndim == 2 else _COLOR_TYPE_RGB

    file.write(_SIGNATURE)
    _write_chunk(file, b"IHDR", struct.pack(">IIBBBBB", width, height, 8, color_type, 0, 0, 0))
    for key, value in text.items():
        _write_chunk(file, b"tEXt", f"{key}\0{value}".encode("latin-1"))
    _write_chunk(file, b"IDAT", isal_zlib.compress(scanlines.data, 1))
    _write_chunk(file, b"IEND", b"")


def _write_chunk(file: IO[bytes], chunk_type: bytes, data: bytes) -> None:
    """Write one PNG chunk: length, type, data and CRC."""
    checksum = isal_zlib.crc32(chunk_type + data)
    file.write(struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum))

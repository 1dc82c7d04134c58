"""Ordinary JPEGs straight into arrays, with the `fast` extra. The decoder is libjpeg-turbo, as in Pillow."""

import numpy as np

try:
    import simplejpeg
except ImportError:
    simplejpeg = None

_MOST_PIXELS = 4_000_000  # beyond this, the time saved is nothing beside the decoding
_MAY_ROTATE = (b"Exif\0", b"tiff:Orientation")


def plain_jpeg(data: bytes) -> np.ndarray | None:
    """The RGB pixels, or None for a file that needs more than decoding, or is in any way damaged."""
    if simplejpeg is None or not data.startswith(b"\xff\xd8\xff") or any(mark in data for mark in _MAY_ROTATE):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        return simplejpeg.decode_jpeg(data) if colours == "YCbCr" and height * width <= _MOST_PIXELS else None
    except (ValueError, KeyError):  # KeyError is for a subsampling that it has no name for
        return None

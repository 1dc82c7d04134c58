"""From more than 8 bits a channel to 8. The scale comes from the file itself or from a setting, never from others."""

import dataclasses
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from dptta_jax.errors import BadImage

FULL = 65535
_VALUES_AT_ONCE = 2**22
_BITS, _PHOTOMETRIC, _MAX_VALUE = 258, 262, 281  # TIFF's tags


class Depth(NamedTuple):
    """What a deep file says of its values."""

    white: float | None = None  # None where it gives only the size of their container
    inverted: bool = False  # zero is white
    significant_bits: int = 16  # PNG's sBIT
    wide: bool = False  # integers of 32 bits or more
    largest: int = FULL  # that the container holds


@dataclasses.dataclass(frozen=True)
class DeepImage:
    """An image that Pillow cannot hold, before it is decoded. `read` gives [height, width] and up to 4 channels."""

    size: tuple[int, int]  # width and height
    depth: Depth
    read: Callable[[], np.ndarray]
    bytes_a_pixel: int  # while it is decoded
    orientation: int = 1  # EXIF's
    file: IO[bytes] | None = None

    @classmethod
    def of(cls, pixels: np.ndarray) -> "DeepImage":
        height, width = pixels.shape[:2]
        return cls((width, height), Depth(wide=pixels.itemsize > 2), lambda: pixels, pixels[:1, :1].nbytes)

    def close(self) -> None:
        if self.file:
            self.file.close()


def declared(image: Any) -> Depth | None:
    """Of a Pillow image; None for 8 bits. Ask before it is loaded, which drops its file and the low bits of colour."""
    deep_grey, tiles = image.mode.startswith(("I", "F")), getattr(image, "tile", None)
    if image.format == "TIFF":
        return tiff_depth(image.tag_v2.get) if deep_grey else None
    if tiles and image.format == "PNG" and ";16" in str(tiles[0].args):
        _, found, after = _head(image).partition(b"IDAT")[0].partition(b"sBIT")
        return Depth(significant_bits=after[0] if found and after and 8 <= after[0] < 16 else 16)
    if image.format not in ("PPM", "JPEG2000") or image.mode in ("1", "F"):
        return Depth(wide=image.mode == "I") if deep_grey else None
    if not tiles:  # Pillow has stretched these two from the depth that they declare to 16 bits
        return Depth(FULL) if deep_grey else None
    if image.format == "PPM":
        largest = tiles[0].args[1] if isinstance(tiles[0].args, tuple) else FULL if deep_grey else 255
    else:  # the first channel's bits, less one and with a sign, in the code stream's SIZ segment
        bits = int.from_bytes(_head(image).partition(b"\xff\x4f\xff\x51")[2][38:39] or b"\x0f" * deep_grey)
        largest = 2 ** ((bits & 127) + (bits < 128)) - 1
    return Depth(None if largest >= FULL else largest) if largest > 255 else None


def tiff_depth(tag: Callable[[int], Any]) -> Depth:
    bits, largest = (int(np.max(tag(number) or 0)) for number in (_BITS, _MAX_VALUE))
    white = 2**bits - 1 if 0 < bits < 16 else largest if 255 < largest < FULL else None
    return Depth(white, tag(_PHOTOMETRIC) == 0, wide=bits >= 32)


def to_8_bits(pixels: np.ndarray, depth: Depth, white_level: int | None) -> Image.Image:
    """Pillow's own conversion would clip every value above 255 to white."""
    pixels = np.atleast_3d(pixels)
    colours = 1 if pixels.shape[2] < 3 else 3
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise BadImage("some of its values are not finite")
    white = np.full(pixels.shape[2], depth.white or _white(pixels[..., :colours], depth, white_level), np.float32)
    if (opacity := pixels[..., colours:]).size and opacity.max() > white[0]:  # it is not a brightness
        white[colours:] = FULL
    levels, rows = np.empty(pixels.shape, np.uint8), max(1, _VALUES_AT_ONCE // pixels[0].size)
    for top in range(0, len(pixels), rows):
        levels[top : top + rows] = np.rint(pixels[top : top + rows].astype(np.float32).clip(0, white) * (255 / white))
    if depth.inverted:
        levels[..., :colours] ^= 255
    return Image.fromarray(levels[..., 0] if pixels.shape[2] == 1 else levels)


def _white(pixels: np.ndarray, depth: Depth, white_level: int | None) -> float:
    least, most, bits, fractions = pixels.min(), pixels.max(), depth.significant_bits, pixels.dtype.kind in "fb"
    if least >= 0 and fractions and most <= 1:
        return 1
    if least >= 0 and depth.wide and not fractions and most <= 255:  # 8-bit pixels, saved from an array of ints
        return 255
    if bits < 16:  # PNG asks writers to stretch such values to 16 bits, and some do not
        values, step = np.unique(pixels), 2 ** (16 - bits)
        stretched = not (values % step).any() or np.abs(values // step * (FULL / (2**bits - 1)) - values).max() <= 1.5
        return FULL if stretched or most >= 2**bits else 2**bits - 1
    in_range = least >= 0 and most <= depth.largest and not fractions
    # An image that would come out mostly white is of another depth than the setting is meant for.
    if white_level and not (in_range and (pixels >= 2 ** int(white_level).bit_length()).mean() > 0.5):
        return white_level
    if not in_range:
        raise BadImage(f"its values run from {least:g} to {most:g}; set data.white_level to the value of white")
    return depth.largest


def _head(image: Any) -> bytes:
    image.fp.seek(0)
    return image.fp.read(65536)

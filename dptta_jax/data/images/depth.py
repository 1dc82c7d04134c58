"""From more than 8 bits a channel to 8. The scale comes from the file itself or from a setting, never from others."""

import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dptta_jax.errors import BadImage

_FULL = 65535
_BITS, _PHOTOMETRIC, _MAX_VALUE = 258, 262, 281  # TIFF's tags


class Depth(NamedTuple):
    """What a deep file says of its values."""

    white: float | None = None  # None where it gives only the size of their container
    inverted: bool = False  # zero is white
    significant_bits: int = 16  # PNG's sBIT
    wide: bool = False  # 32-bit integers


def declared(image: Image.Image) -> Depth | None:
    """None for an 8-bit image. Ask before the image is loaded, which drops its file."""
    if "depth" in image.info and isinstance(image.info["depth"], Depth):
        return image.info["depth"]
    if not (image.mode.startswith("I") or image.mode == "F" or _deep_colour(image)):
        return None
    if image.format == "TIFF":
        tags = getattr(image, "tag_v2", {})
        bits, largest = (int(np.max(tags.get(tag, 0))) for tag in (_BITS, _MAX_VALUE))
        white = 4095 if bits == 12 else largest if 255 < largest < _FULL else None
        return Depth(white, tags.get(_PHOTOMETRIC) == 0, wide=bits == 32)
    if image.format == "PNG":
        _, found, after = _head(image).partition(b"IDAT")[0].partition(b"sBIT")
        return Depth(significant_bits=after[0] if found and after and 8 <= after[0] < 16 else 16)
    # Pillow has stretched these two from the depth that they declare to 16 bits.
    if image.format == "PPM" and image.mode != "F":
        return Depth(None if _decoder(image) == "raw" else _FULL)
    if image.format == "JPEG2000":
        return Depth(None if _head(image).partition(b"\xff\x4f\xff\x51")[2][38:39] == b"\x0f" else _FULL)
    return Depth(wide=image.mode == "I")


def low_bytes(image: Any) -> Image.Image | None:
    """Pillow keeps only the high bytes of 16-bit colour. Read in the other byte order, it keeps the low ones."""
    if not _deep_colour(image):
        return None
    image.fp.seek(0)
    other: Any = Image.open(io.BytesIO(image.fp.read()), formats=[image.format])
    layout = _layout(image)
    swapped = layout[:-1] + ("L" if layout.endswith("B") else "B")
    other.tile = [t._replace(args=swapped if isinstance(t.args, str) else (swapped, *t.args[1:])) for t in other.tile]
    return other


def to_8_bits(image: Image.Image, low: Image.Image | None, depth: Depth, white_level: int | None) -> Image.Image:
    """Pillow's own conversion would clip every value above 255 to white."""
    pixels = np.asarray(image, np.float32)
    if pixels.ndim == 3:
        if low is None and depth.white is None:
            return image
        pixels = pixels * 256 + (128 if low is None else np.asarray(low))
    return Image.fromarray(scaled(pixels, depth, white_level, fractions=image.mode == "F"))


def scaled(pixels: np.ndarray, depth: Depth, white_level: int | None, fractions: bool = False) -> np.ndarray:
    if not np.isfinite(pixels).all():
        raise BadImage("some of its values are not finite")
    white = depth.white or _white(pixels, depth, white_level, fractions)
    levels = np.rint(pixels.astype(np.float32).clip(0, white) * (255 / white)).astype(np.uint8)
    if pixels.shape[2:] == (4,):  # opacity is not a brightness
        levels[..., 3] = np.where(pixels[..., 3].max() > white, pixels[..., 3] // 256, levels[..., 3])
    return 255 - levels if depth.inverted else levels


def _white(pixels: np.ndarray, depth: Depth, white_level: int | None, fractions: bool) -> float:
    least, most, bits = pixels.min(), pixels.max(), depth.significant_bits
    if least >= 0 and fractions and most <= 1:
        return 1
    if least >= 0 and depth.wide and not fractions and most <= 255:  # 8-bit pixels, saved from an array of ints
        return 255
    if bits < 16:  # PNG asks writers to stretch such values to 16 bits, and some do not
        kept = pixels // 2 ** (16 - bits)
        stretched = (
            not (pixels % 2 ** (16 - bits)).any() or np.abs(kept * (_FULL / (2**bits - 1)) - pixels).max() <= 1.5
        )
        return _FULL if stretched or most >= 2**bits else 2**bits - 1
    in_range = least >= 0 and most <= _FULL and not fractions
    # An image that would come out mostly white is of another depth than the setting is meant for.
    if white_level and not (in_range and (pixels >= 2 ** int(white_level).bit_length()).mean() > 0.5):
        return white_level
    if not in_range:
        raise BadImage(f"its values run from {least:g} to {most:g}; set data.white_level to the value of white")
    return _FULL


def _deep_colour(image: Image.Image) -> bool:
    return image.mode in ("RGB", "RGBA") and _layout(image)[:-1] in ("RGB;16", "RGBX;16", "RGBA;16")


def _layout(image: Image.Image) -> str:
    tiles = getattr(image, "tile", None)
    args = tiles[0].args if tiles else None
    return str(args[0] if isinstance(args, tuple) and args else args)


def _decoder(image: Image.Image) -> str | None:
    return next((tile.codec_name for tile in getattr(image, "tile", ())), None)


def _head(image: Image.Image) -> bytes:
    if (file := getattr(image, "fp", None)) is None:
        return b""
    file.seek(0)
    return file.read(65536)

"""From an image file, however it was saved, to upright 8-bit pixels."""

import contextlib
import functools
import importlib
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 250_000_000
EXTENSIONS = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .heic .heif .ppm .pgm .pbm .pnm .jp2".split()  # noqa: SIM905
)


@functools.cache
def _formats() -> tuple[str, ...]:
    """Plain raster formats only: some of Pillow's others run an outside program on the file."""
    with contextlib.suppress(ImportError):
        importlib.import_module("pillow_heif").register_heif_opener()
    Image.init()
    names = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "HEIF", "PPM", "JPEG2000")
    return tuple(name for name in names if name in Image.OPEN)


def open_image(file: Path | str | IO[bytes]) -> Image.Image:
    """Reads the header alone. The format comes from the content, not from the name."""
    try:
        return Image.open(file, formats=_formats())
    except Image.UnidentifiedImageError:
        needs_extra = str(file).lower().endswith((".heic", ".heif")) and "HEIF" not in _formats()
        raise ValueError("install the heic extra to read it" if needs_extra else "not an image, or damaged") from None


def check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"{width} × {height} pixels is outside the limit of 1 to {MAX_PIXELS:,}; scale it down")


def as_displayed(image: Image.Image, channels: int) -> Image.Image:
    """Rotated as its EXIF says, on white where it is transparent, in 8-bit RGB or grey."""
    check_size(*image.size)
    if image.getexif().get(0x0112, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_8_bits(image)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip every value above 255 to white."""
    pixels = np.asarray(image, np.float32)
    white = 1.0 if image.mode == "F" else 65535.0
    if not (pixels.min() >= 0 and pixels.max() <= white):
        raise ValueError(f"its values are not between 0 and {white:g}; save it with 8 or 16 bits")
    return Image.fromarray(np.rint(pixels * (255 / white)).astype(np.uint8))

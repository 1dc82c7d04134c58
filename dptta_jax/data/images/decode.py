"""From an image file, however it was saved, to upright 8-bit pixels."""

import contextlib
import errno
import functools
import importlib
import importlib.util
import io
import posixpath
from collections.abc import Iterator
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from dptta_jax.data.images import depth, dicom
from dptta_jax.data.images.jpeg import plain_jpeg
from dptta_jax.data.sources.disk import lost, read_file, reading
from dptta_jax.errors import BadImage, SourceLost, first_line

MAX_PIXELS, MAX_SIDE = 250_000_000, 1_000_000
EXTENSIONS = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .heic .heif .ppm .pgm .pbm .pnm .jp2 .dcm .dicom".split()  # noqa: E501, SIM905
)
_EXTRAS = {".heic": "heic", ".heif": "heic", ".dcm": "dicom", ".dicom": "dicom"}
_MODULES = {"heic": "pillow_heif", "dicom": "pydicom"}
_READ_WHOLE = 64 * 2**20  # bytes


@functools.cache
def _formats() -> tuple[str, ...]:
    """Plain raster formats only: some of Pillow's others run an outside program on the file."""
    with contextlib.suppress(ImportError):
        importlib.import_module("pillow_heif").register_heif_opener()
    Image.init()
    names = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "HEIF", "PPM", "JPEG2000")
    return tuple(name for name in names if name in Image.OPEN)


def is_file_name(text: str) -> bool:
    """It ends as an image file's does."""
    return posixpath.splitext(text)[1].lower() in EXTENSIONS


@functools.cache
def missing_extra(extension: str) -> str | None:
    """The extra that files of this kind need, if it is not installed."""
    extra = _EXTRAS.get(extension)
    return extra if extra and importlib.util.find_spec(_MODULES[extra]) is None else None


@contextlib.contextmanager
def _decoding(file: object) -> Iterator[None]:
    """Decoders raise all sorts on bad bytes, so this goes around them, and around nothing else."""
    try:
        yield
    except (BadImage, SourceLost, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        raise BadImage("not an image, or damaged") from None
    except Exception as error:
        # A damaged header can send a seek out of range. The system's other errors are about the disk.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.EOVERFLOW):
            raise lost(getattr(file, "name", "an image"), error) from error
        if isinstance(error, TimeoutError):  # a signal handler's
            raise
        raise BadImage(first_line(error)) from error


def open_file(path: str, size: int) -> Image.Image | np.ndarray:
    """A huge file is read only as far as its header or first page needs."""
    return open_bytes(read_file(path)) if size <= _READ_WHOLE else open_in_place(path)


def open_bytes(data: bytes) -> Image.Image | np.ndarray:
    pixels = plain_jpeg(data)
    return open_image(io.BytesIO(data)) if pixels is None else pixels


def open_in_place(path: str) -> Image.Image:
    """Closing the image closes the file."""
    with contextlib.ExitStack() as on_failure:
        with reading(path):
            file = on_failure.enter_context(open(path, "rb"))
        image = open_image(file)
        if getattr(image, "fp", None):
            on_failure.pop_all()
        return image


def open_image(file: IO[bytes]) -> Image.Image:
    """Reads the header alone, but for DICOM. The format comes from the content, not from the name."""
    formats = _formats()
    with _decoding(file):
        return dicom.read(file, check_size) if dicom.is_dicom(file) else Image.open(file, formats=formats)


def check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise BadImage(
            f"{width} × {height} pixels is outside the limit of 1 to {MAX_PIXELS:,}, {MAX_SIDE:,} a side; scale it down"
        )


def as_displayed(image: Image.Image, channels: int, white_level: int | None = None) -> Image.Image:
    """Rotated as its EXIF says, on white where it is transparent, in 8-bit RGB or grey."""
    check_size(*image.size)
    with _decoding(getattr(image, "fp", None)):
        declared = depth.declared(image)
        low_bytes = depth.low_bytes(image) if white_level else None
        image, low_bytes = _upright(image), low_bytes and _upright(low_bytes)
    if declared is not None:
        image = depth.to_8_bits(image, low_bytes, declared, white_level)
    mode = "L" if channels == 1 else "RGB"
    with _decoding(None):  # a file's palette and transparency are first used here
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == mode else image.convert(mode)


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    return ImageOps.exif_transpose(image) if image.getexif().get(0x0112, 1) != 1 else image

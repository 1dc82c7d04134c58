"""From an image file, however it was saved, to upright 8-bit pixels."""

import contextlib
import errno
import functools
import importlib
import importlib.util
import io
import logging
import posixpath
import re
import threading
import warnings
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from dptta_jax.data.images import dicom, tiff
from dptta_jax.data.images.depth import DeepImage, declared, to_8_bits
from dptta_jax.data.images.jpeg import plain_jpeg
from dptta_jax.data.sources.disk import lost, read_file, reading
from dptta_jax.errors import BadImage, SourceLost, first_line

OpenImage = Image.Image | DeepImage | np.ndarray
# A phone's largest photo is a JPEG of 16,320 × 12,240. Other formats need more memory for a pixel.
MAX_PIXELS, MAX_JPEG_PIXELS, MAX_BYTES, MAX_SIDE = 128_000_000, 200_000_000, 800_000_000, 1_000_000
EXTENSIONS = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .heic .heif .ppm .pgm .pbm .pnm .jp2 .dcm .dicom".split()  # noqa: E501, SIM905
)
_EXTRAS = {".heic": "heic", ".heif": "heic", ".dcm": "dicom", ".dicom": "dicom"}
_MODULES = {"heic": "pillow_heif", "dicom": "pydicom"}
_READ_WHOLE = 16 * 2**20  # bytes
_ORIENTATION = 0x0112
_this_thread = threading.local()


@functools.cache
def _formats() -> tuple[str, ...]:
    """Plain raster formats only: some of Pillow's others run an outside program on the file."""
    with contextlib.suppress(ImportError):
        importlib.import_module("pillow_heif").register_heif_opener()
    Image.init()
    # malloc would keep smaller blocks for each thread, long after a large image is freed.
    Image.core.set_block_size(max(Image.core.get_block_size(), 64 * 2**20))
    # Decoders log tracebacks and a file's tags. What is wrong with an image is reported once, as a `BadImage`.
    for logger in ("pydicom", "pydicom.pixels.decoders.base", "tifffile", "imagecodecs", "PIL.TiffImagePlugin"):
        logging.getLogger(logger).addFilter(lambda _: not getattr(_this_thread, "decoding", False))
    warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\.", append=True)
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
def decoding(file: object = None) -> Iterator[None]:
    """Decoders raise all sorts on bad bytes, so this goes around them, and around nothing else."""
    _this_thread.decoding = True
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
        if str(error).startswith("out of memory"):  # as Pillow's codecs say it
            raise MemoryError from error
        raise BadImage(first_line(error)) from error
    finally:
        _this_thread.decoding = False


def open_file(path: str, size: int) -> OpenImage:
    """A huge file is read only as far as its header or first page needs."""
    return open_bytes(read_file(path)) if size <= _READ_WHOLE else open_in_place(path)


def open_bytes(data: bytes) -> OpenImage:
    pixels = plain_jpeg(data)
    return open_image(io.BytesIO(data)) if pixels is None else pixels


def open_in_place(path: str) -> Image.Image | DeepImage:
    """Closing the image closes the file."""
    with contextlib.ExitStack() as on_failure:
        with reading(path):
            file = on_failure.enter_context(open(path, "rb"))
        image = open_image(file)
        if isinstance(image, DeepImage) or getattr(image, "fp", None):
            on_failure.pop_all()
        return image


def open_image(file: IO[bytes]) -> Image.Image | DeepImage:
    """Reads the header alone. The format comes from the content, not from the name."""
    formats = _formats()
    with decoding(file):
        head = file.read(132)
        file.seek(0)
        if dicom.is_dicom(head):
            return dicom.open_dicom(file)
        deep = tiff.open_tiff(file) if tiff.is_tiff(head) else None
        return deep or Image.open(file, formats=formats)


def with_all_bits(image: Any) -> Image.Image | DeepImage:
    """A Pillow image of more than 8 bits as a `DeepImage`. Pillow itself would keep only 8 bits of colour."""
    if isinstance(image, DeepImage):
        return image
    unread, file = bool(getattr(image, "tile", None)), getattr(image, "fp", None)
    with decoding(file):
        if unread and image.format == "TIFF" and (deep := tiff.open_tiff(file, image.tell())):
            return deep
        if (depth := declared(image)) is None:
            return image
        orientation = Image.Image.getexif(image).get(_ORIENTATION, 1)  # PNG's own would decode it
    read = _decoded if unread and image.mode != "F" and image.format in ("PNG", "PPM", "JPEG2000") else np.asarray
    return DeepImage(image.size, depth, lambda: read(image), max(4, 2 * len(image.getbands())), orientation, file)


def _decoded(image: Any) -> np.ndarray:
    import imagecodecs

    image.fp.seek(0)
    data, tile = image.fp.read(), image.tile[0]
    if image.format != "PPM":
        return imagecodecs.png_decode(data) if image.format == "PNG" else imagecodecs.jpeg2k_decode(data).clip(0)
    shape = (image.height, image.width, len(image.getbands()))
    if tile.codec_name == "ppm_plain":
        return np.fromstring(re.sub(rb"#.*", b"", data[tile.offset :]), np.uint16, sep=" ").reshape(shape)
    return np.ndarray(shape, ">u2", data, tile.offset)


def decoded_bytes(image: Image.Image | DeepImage) -> int:
    """The memory that its pixels will take. An image past the limits is refused here, from its header."""
    (width, height), each = image.size, image.bytes_a_pixel if isinstance(image, DeepImage) else 4
    is_jpeg = getattr(image, "format", None) in ("JPEG", "MPO")
    limit = min(MAX_JPEG_PIXELS if is_jpeg else MAX_PIXELS, MAX_BYTES // max(each, 1))
    if not 0 < width * height <= limit or max(width, height) > MAX_SIDE:
        raise BadImage(
            f"{width} × {height} pixels is outside the limit of 1 to {limit:,}, {MAX_SIDE:,} a side; scale it down"
        )
    return width * height * each


def as_displayed(image: Image.Image | DeepImage, white_level: int | None = None) -> Image.Image:
    """Rotated as its EXIF says, on white where it is transparent, in 8-bit RGB or grey."""
    if isinstance(deep := image, DeepImage):
        with decoding(deep.file):
            pixels = deep.read()
            if pixels.ndim not in (2, 3) or np.atleast_3d(pixels).shape[2] > 4 or pixels.dtype.kind not in "uifb":
                raise BadImage(f"its pixels are {pixels.dtype}{list(pixels.shape)}; save one or three bands")
        image = to_8_bits(pixels, deep.depth, white_level)
        image.getexif()[_ORIENTATION] = deep.orientation
        del pixels
    assert isinstance(image, Image.Image)
    with decoding(getattr(image, "fp", None)):
        image.load()
        if image.getexif().get(_ORIENTATION, 1) != 1:
            image = ImageOps.exif_transpose(image)
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        if not image.has_transparency_data:
            return image if image.mode == mode else image.convert(mode)
        image = image if image.mode == f"{mode}A" else image.convert(f"{mode}A")
        on_white = Image.new(mode, image.size, "white")
        on_white.paste(image, mask=image)
        return on_white

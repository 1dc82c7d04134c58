"""TIFF that is deep, planar or has several bands, through tifffile. Pillow reads the ordinary kinds."""

from typing import Any

import numpy as np

from dptta_jax.data.images.depth import DeepImage, tiff_depth
from dptta_jax.errors import BadImage

_RGB, _CMYK, _PREMULTIPLIED, _ALPHA, _ORIENTATION = 2, 5, 1, 2, 274


def is_tiff(head: bytes) -> bool:
    return head[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def open_tiff(file: Any, number: int = 0) -> DeepImage | None:
    """One page, or None if it is Pillow's to read."""
    import tifffile

    file.seek(0)
    page: Any = tifffile.TiffFile(file).pages[number]
    bands, extra = page.samplesperpixel, page.extrasamples[:1]
    is_plain = bands == 1 or (page.photometric == _RGB and page.planarconfig == 1 and bands <= 4)
    is_deep = np.max(page.bitspersample) > 8
    if page.photometric > _RGB and is_deep and (page.photometric, page.planarconfig) != (_CMYK, 1):  # Pillow garbles it
        raise BadImage(f"its colours are {tifffile.PHOTOMETRIC(page.photometric).name} of over 8 bits; save it as RGB")
    if page.photometric > _RGB or (is_plain and not is_deep):
        return None
    colours = 3 if page.photometric == _RGB or (bands == 3 and extra != (_ALPHA,)) else 1
    has_alpha = bands == colours + 1 and extra != (0,)
    if bands > colours + has_alpha and page.photometric != _RGB:
        raise BadImage(f"it has {bands} bands; save the one or three that the model takes")

    def read() -> np.ndarray:
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, height, width, bands in a plane]
        pixels = np.moveaxis(planes, 0, 2).reshape(*planes.shape[1:3], bands)[..., : colours + has_alpha]
        if has_alpha and extra == (_PREMULTIPLIED,):
            opaque = 1 if pixels.dtype.kind == "f" else 2**page.bitspersample - 1
            return pixels[..., :colours] + (opaque - pixels[..., colours:])  # on white
        return pixels

    size, bytes_a_pixel = (page.imagewidth, page.imagelength), bands * page.imagedepth * page.dtype.itemsize
    depth = tiff_depth(page.tags.valueof)
    return DeepImage(size, depth, read, bytes_a_pixel, int(page.tags.valueof(_ORIENTATION, 1)), file)

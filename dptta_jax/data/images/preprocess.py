"""Resizes and crops an image as the checkpoint's own library does. The pixels stay uint8: the device normalises."""

import contextlib
import math
import threading

import numpy as np
from PIL import Image

from dptta_jax.data.images.decode import as_displayed, check_size
from dptta_jax.data.images.depth import Depth, scaled
from dptta_jax.data.images.resample import Geometry, resized_crop, size_of
from dptta_jax.errors import BadImage
from dptta_jax.inputs import InputSpec

PREPROCESSING = ("model", "native")
_LARGE = 25_000_000  # pixels
_one_large_image = threading.Lock()  # so that memory does not grow with the count of decoding threads


def preprocess(
    image: Image.Image | np.ndarray, inputs: InputSpec, how: str = "model", white_level: int | None = None
) -> np.ndarray:
    """`model` is the checkpoint's own transform. `native` only crops, unless the image is too small for that."""
    size = inputs.height, inputs.width
    resizes = how == "model" and not inputs.crop_only
    if isinstance(image, np.ndarray):
        image = scaled(image, Depth(), white_level) if image.dtype.itemsize > 1 else image
        if image.shape == inputs.shape and (not resizes or inputs.size_before_crop == size):
            return image
        if not image.shape[2:] == inputs.shape[2:] == (3,):
            image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    check_size(*size_of(image))
    with _one_large_image if math.prod(size_of(image)) > _LARGE else contextlib.nullcontext():
        if isinstance(image, Image.Image):
            image = as_displayed(image, inputs.shape[2], white_level)
        width, height = own_size = size_of(image)
        if resizes or width < inputs.width or height < inputs.height:
            width, height = _resized(own_size, inputs, *(inputs.size_before_crop if resizes else size))
        left, top = _margin(width - inputs.width, inputs), _margin(height - inputs.height, inputs)
        box = (left, top, left + inputs.width, top + inputs.height)
        kernel = Image.Resampling[inputs.interpolation.upper()]
        return resized_crop(image, Geometry(own_size, (width, height), box, kernel)).reshape(inputs.shape)


def _margin(excess: int, inputs: InputSpec) -> int:
    """A negative one pads with black."""
    return int(excess / 2) if inputs.crop_rounds_down or excess < 0 else round(excess / 2)


def _resized(own_size: tuple[int, int], inputs: InputSpec, height: int, width: int) -> tuple[int, int]:
    own_width, own_height = own_size
    if not inputs.squash:
        if height != width:  # timm rounds for an oblong model, and truncates for a square one
            ratio = min(own_height / height, own_width / width)
            height, width = round(own_height / ratio), round(own_width / ratio)
        elif own_width <= own_height:
            height = int(width * own_height / own_width)
        else:
            width = int(height * own_width / own_height)
    if width * height > _LARGE:
        raise BadImage(f"{own_width} × {own_height} pixels is too long and thin to resize; crop it")
    return width, height

"""Resizes and crops an image as the checkpoint's own library does. The pixels stay uint8: the device normalises."""

import contextlib
import threading

import numpy as np
from PIL import Image

from dptta_jax.data.decode import as_displayed, check_size
from dptta_jax.data.depth import Depth, scaled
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
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    check_size(*image.size)
    with _one_large_image if image.width * image.height > _LARGE else contextlib.nullcontext():
        image = as_displayed(image, inputs.shape[2], white_level)
        if resizes or image.width < inputs.width or image.height < inputs.height:
            image = _resized(image, inputs, *(inputs.size_before_crop if resizes else size))
        left, top = _margin(image.width - inputs.width, inputs), _margin(image.height - inputs.height, inputs)
        return np.asarray(image.crop((left, top, left + inputs.width, top + inputs.height))).reshape(inputs.shape)


def _margin(excess: int, inputs: InputSpec) -> int:
    """A negative one pads with black."""
    return int(excess / 2) if inputs.crop_rounds_down or excess < 0 else round(excess / 2)


def _resized(image: Image.Image, inputs: InputSpec, height: int, width: int) -> Image.Image:
    if not inputs.squash:
        if height != width:  # timm rounds for an oblong model, and truncates for a square one
            ratio = min(image.height / height, image.width / width)
            height, width = round(image.height / ratio), round(image.width / ratio)
        elif image.width <= image.height:
            height = int(width * image.height / image.width)
        else:
            width = int(height * image.width / image.height)
    if width * height > _LARGE:
        raise BadImage(f"{image.width} × {image.height} pixels is too long and thin to resize; crop it")
    return image.resize((width, height), Image.Resampling[inputs.interpolation.upper()])

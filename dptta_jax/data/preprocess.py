"""Resizes and crops an image as timm's evaluation transform does. The pixels stay uint8: the device normalises."""

import contextlib
import math
import threading

import numpy as np
from PIL import Image

from dptta_jax.data.decode import as_displayed, check_size
from dptta_jax.inputs import InputSpec

PREPROCESSING = ("model", "native")
_LARGE = 25_000_000  # pixels
_one_large_image = threading.Lock()  # so that memory does not grow with the count of decoding threads


def preprocess(image: Image.Image | np.ndarray, inputs: InputSpec, how: str = "model") -> np.ndarray:
    """`model` is the checkpoint's own transform. `native` only crops, unless the image is too small for that."""
    if isinstance(image, np.ndarray):
        if image.shape == inputs.shape and (how == "native" or inputs.crop_fraction == 1):
            return image
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    check_size(*image.size)
    with _one_large_image if image.width * image.height > _LARGE else contextlib.nullcontext():
        image = as_displayed(image, inputs.shape[2])
        if how == "model" or image.width < inputs.width or image.height < inputs.height:
            image = _resized(image, inputs, inputs.crop_fraction if how == "model" else 1.0)
        left, top = round((image.width - inputs.width) / 2), round((image.height - inputs.height) / 2)
        return np.asarray(image.crop((left, top, left + inputs.width, top + inputs.height))).reshape(inputs.shape)


def _resized(image: Image.Image, inputs: InputSpec, crop_fraction: float) -> Image.Image:
    width, height = math.floor(inputs.width / crop_fraction), math.floor(inputs.height / crop_fraction)
    if not inputs.squash:
        if image.width * height <= image.height * width:
            height = int(width * image.height / image.width)
        else:
            width = int(height * image.width / image.height)
    if width * height > _LARGE:
        raise ValueError(f"{image.width} × {image.height} pixels is too long and thin to resize; crop it")
    return image.resize((width, height), Image.Resampling[inputs.interpolation.upper()])

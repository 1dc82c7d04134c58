"""Resizes and crops an image as the checkpoint's own library does. The pixels stay uint8: the device normalises."""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np
from PIL import Image

from dptta_jax.data.images.decode import OpenImage, as_displayed, decoded_bytes, with_all_bits
from dptta_jax.data.images.depth import DeepImage
from dptta_jax.errors import BadImage
from dptta_jax.inputs import InputSpec

PREPROCESSING = ("model", "native")
_MAX_RESIZED = 25_000_000  # pixels, before the crop


class _MemoryBudget:
    """Makes threads wait, so that memory does not grow with their count. An image over the budget goes alone."""

    def __init__(self, total: int) -> None:
        self._total, self._left, self._changed = total, total, threading.Condition()

    @contextlib.contextmanager
    def taking(self, amount: int) -> Iterator[None]:
        amount = min(amount, self._total)
        with self._changed:
            self._changed.wait_for(lambda: amount <= self._left)
            self._left -= amount
        try:
            yield
        finally:
            with self._changed:
                self._left += amount
                self._changed.notify_all()


_budget = _MemoryBudget(512 * 2**20)  # bytes of decoded pixels


def preprocess(image: OpenImage, inputs: InputSpec, how: str = "model", white_level: int | None = None) -> np.ndarray:
    """`model` is the checkpoint's own transform. `native` only crops, unless the image is too small for that."""
    size = inputs.height, inputs.width
    resizes = how == "model" and not inputs.crop_only
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8:
            image = DeepImage.of(image)
        elif image.shape == inputs.shape and (not resizes or inputs.size_before_crop == size):
            return image
        else:
            image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    needed = decoded_bytes(image := with_all_bits(image))
    needed += 4 * inputs.height * inputs.width * max(image.size) // min(image.size)  # a thin one grows when resized
    with _budget.taking(needed):
        image = as_displayed(image, white_level)
        if inputs.shape[2] == 1 and image.mode != "L":
            image = image.convert("L")
        if resizes or image.width < inputs.width or image.height < inputs.height:
            resized = _resized(image.size, inputs, *(inputs.size_before_crop if resizes else size))
            image = image.resize(resized, Image.Resampling[inputs.interpolation.upper()])
        left, top = _margin(image.width - inputs.width, inputs), _margin(image.height - inputs.height, inputs)
        image = image.crop((left, top, left + inputs.width, top + inputs.height))
    pixels = np.atleast_3d(np.asarray(image))
    return pixels if pixels.shape == inputs.shape else pixels.repeat(3, 2)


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
    if width * height > _MAX_RESIZED:
        raise BadImage(f"{own_width} × {own_height} pixels is too long and thin to resize; crop it")
    return width, height

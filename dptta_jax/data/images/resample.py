"""Resizes and crops as Pillow does. Where one size recurs, the `fast` extra gives the very same pixels sooner."""

import functools
import importlib
import itertools
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

BITS = 22  # of Pillow's fixed-point weights
_RECURS = 300  # images of one size, before it is worth loading Numba
_SIDES = range(48, 2049)
_planning = threading.Lock()
Weights = tuple[np.ndarray, np.ndarray]  # for each output, its first input and the weights from there on


class Geometry(NamedTuple):
    """Sizes are width and height, as in Pillow."""

    size: tuple[int, int]
    resized: tuple[int, int]
    box: tuple[int, int, int, int]  # of the crop. Outside the image is black
    kernel: Image.Resampling


def size_of(image: Image.Image | np.ndarray) -> tuple[int, int]:
    return (image.shape[1], image.shape[0]) if isinstance(image, np.ndarray) else image.size


def resized_crop(image: Image.Image | np.ndarray, geometry: Geometry) -> np.ndarray:
    """An array must be RGB."""
    if (isinstance(image, np.ndarray) or image.mode == "RGB") and next(_uses(geometry)) >= _RECURS:
        with _planning:
            plan = _plan(geometry)
        if plan:
            return _by_numba(np.ascontiguousarray(image), *plan)
    return _by_pillow(Image.fromarray(image) if isinstance(image, np.ndarray) else image, geometry)


def _by_pillow(image: Image.Image, geometry: Geometry) -> np.ndarray:
    resized = image if image.size == geometry.resized else image.resize(geometry.resized, geometry.kernel)
    return np.asarray(resized.crop(geometry.box))


def _by_numba(pixels: np.ndarray, across: Weights, down: Weights) -> np.ndarray:
    """Across first, as Pillow goes, since each pass rounds. The image is turned so that both mix whole rows."""
    from dptta_jax.data.images.resample_kernel import mix_rows, transposed

    starts, weights = down
    top, bottom = starts.min(), starts.max() + weights.shape[1]
    pixels = pixels.reshape(len(pixels), -1)[top:bottom]
    pixels = transposed(mix_rows(transposed(pixels), *across))
    return mix_rows(pixels, starts - top, weights).reshape(len(starts), -1, 3)


@functools.lru_cache(maxsize=64)
def _uses(geometry: Geometry) -> Iterator[int]:
    return itertools.count()


@functools.lru_cache(maxsize=64)
def _plan(geometry: Geometry) -> tuple[Weights, Weights] | None:
    size, resized, (left, top, right, bottom), kernel = geometry
    inside = min(left, top) >= 0 and right <= resized[0] and bottom <= resized[1]
    filtered = size != resized and kernel != Image.Resampling.NEAREST
    if not (inside and filtered and all(side in _SIDES for side in size + resized)):
        return None
    try:
        importlib.import_module("dptta_jax.data.images.resample_kernel")
    except (ImportError, RuntimeError):  # there is no Numba, or it has nowhere to keep its cache
        return None
    plan = _weights(size[0], resized[0], left, right, kernel), _weights(size[1], resized[1], top, bottom, kernel)
    # Which way an image goes depends on the images before it, so the two must agree exactly, with any Pillow.
    noise = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return plan if np.array_equal(_by_numba(noise, *plan), _by_pillow(Image.fromarray(noise), geometry)) else None


def _weights(length: int, resized: int, start: int, stop: int, kernel: Image.Resampling) -> Weights:
    """Pillow's own, read off what it makes of an identity matrix."""
    identity = Image.fromarray(np.eye(length, dtype=np.int32) << BITS)
    dense = np.asarray(identity.resize((length, resized), kernel))[start:stop]
    first, end = (dense != 0).argmax(1), length - (dense[:, ::-1] != 0).argmax(1)
    taps = -(-(end - first).max() // 4) * 4
    first = np.minimum(first, length - taps)
    return first, np.take_along_axis(dense, first[:, None] + np.arange(taps), 1)

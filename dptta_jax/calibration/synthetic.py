"""Synthetic images with the spectrum of photos, for when no public images are named.

They follow the dead leaves model (Lee, Mumford and Huang, 2001): flat shapes of every size that hide each other.
"""

import functools

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

# These give each ring of `methods.equaliser` about the power that it has in photos of 112 to 224 pixels.
_GREY, _COLOUR = 56.0, 13.0  # the spread of the leaves' levels
_SMALLEST, _LARGEST, _FALL = 1.5, 60.0, 1.3  # radii in pixels; the share of leaves above r is r ** -_FALL
_PIXELS_A_LEAF = 25
_BLUR = 0.46


@functools.lru_cache(maxsize=4)
def dead_leaves(height: int, width: int, count: int) -> np.ndarray:
    """uint8 [count, height, width, 3], the same on every call."""
    rng = np.random.default_rng(0)
    return np.stack([_picture(height, width, rng) for _ in range(count)])


def _picture(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    leaves = 1 + height * width // _PIXELS_A_LEAF
    tint = 115 + rng.normal(0, 20, 3)
    colours = tint + rng.normal(0, _GREY, (leaves, 1)) + rng.normal(0, _COLOUR, (leaves, 3))
    radii = np.minimum(_SMALLEST * (1 + rng.pareto(_FALL, (leaves, 1))), _LARGEST) * np.exp(rng.normal(0, 0.3, 2))
    centres = rng.uniform(0, (width, height), (leaves, 2))
    picture = Image.new("RGB", (width, height), tuple(tint.astype(int)))
    canvas = ImageDraw.Draw(picture)
    shape = canvas.ellipse if rng.random() < 0.5 else canvas.rectangle
    for centre, radius, colour in zip(centres, radii, colours.clip(0, 255).astype(int), strict=True):
        shape([*(centre - radius), *(centre + radius)], tuple(colour))
    return np.asarray(picture.filter(ImageFilter.GaussianBlur(_BLUR)))

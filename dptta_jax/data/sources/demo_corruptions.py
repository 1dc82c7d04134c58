"""Corruptions sized for 28-pixel grey images. Each maps floats [count, 28, 28] in [0, 1] at a strength in (0, 1].

The kinds and strengths were chosen on the tuning images, as shifts that the demo's model can adapt to. Under much
stronger ones it puts most images in one class, and minimising entropy then only makes that worse.
"""

import numpy as np
from numpy.random import Generator

_PIXELS = np.arange(28)


def _blurred(images: np.ndarray, sigma: float) -> np.ndarray:
    weights = np.exp(-0.5 * (np.subtract.outer(_PIXELS, _PIXELS) / sigma) ** 2).astype(np.float32)
    weights /= weights.sum(1, keepdims=True)
    return weights @ images @ weights.T


def gaussian_noise(images: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    return images + 0.3 * strength * rng.standard_normal(images.shape, np.float32)


def impulse_noise(images: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    draw, share = rng.random(images.shape, np.float32), 0.08 * strength
    return np.where(draw < share, 0, np.where(draw > 1 - share, 1, images))


def defocus_blur(images: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    return _blurred(images, 1.5 * strength)


def fog(images: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    cloud = _blurred(rng.random(images.shape, np.float32), 4)
    cloud -= cloud.min((1, 2), keepdims=True)
    return images + 0.32 * strength * (cloud / cloud.max((1, 2), keepdims=True) - images)


def brightness(images: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    return images + 0.24 * strength


def contrast(images: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    return images + 0.55 * strength * (0.36 - images)


def banding(images: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    """Every second row is brighter, as from a sensor's readout."""
    return images + np.float32(0.42 * strength * (_PIXELS[:, None] % 2))


def wire_mesh(images: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    """Seen through a pale grid."""
    on_wire = np.logical_or.outer(_PIXELS % 7 == 3, _PIXELS % 7 == 3)
    return np.where(on_wire, images + 0.5 * strength * (1 - images), images)


DEMO_CORRUPTIONS = {
    function.__name__: function
    for function in (gaussian_noise, impulse_noise, defocus_blur, fog, brightness, contrast, banding, wire_mesh)
}

"""Corruptions sized for 28-pixel grey images. Each maps floats [count, 28, 28] in [0, 1] at a strength in (0, 1]."""

import numpy as np
from numpy.random import Generator


def _filtered(images: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
    return np.float32(down) @ images @ np.float32(across).T


def _blur_matrix(sigma: float) -> np.ndarray:
    weights = np.exp(-0.5 * (np.subtract.outer(np.arange(28), np.arange(28)) / sigma) ** 2)
    return weights / weights.sum(1, keepdims=True)


def gaussian_noise(images: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    return images + 0.3 * strength * rng.standard_normal(images.shape, np.float32)


def shot_noise(images: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    photons = 2 / strength**2
    return rng.poisson(images * photons) / photons


def impulse_noise(images: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    draw, share = rng.random(images.shape, np.float32), 0.1 * strength
    return np.where(draw < share, 0, np.where(draw > 1 - share, 1, images))


def defocus_blur(images: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    return _filtered(images, _blur_matrix(1.5 * strength), _blur_matrix(1.5 * strength))


def motion_blur(images: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    return _filtered(images, np.eye(28), _blur_matrix(2.5 * strength))


def fog(images: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    cloud = _filtered(rng.random(images.shape, np.float32), _blur_matrix(4), _blur_matrix(4))
    cloud -= cloud.min((1, 2), keepdims=True)
    return (1 - 0.4 * strength) * images + 0.4 * strength * cloud / cloud.max((1, 2), keepdims=True)


def brightness(images: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    return images + 0.3 * strength


def contrast(images: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    return images + 0.6 * strength * (images.mean((1, 2), keepdims=True) - images)


DEMO_CORRUPTIONS = {
    function.__name__: function
    for function in (gaussian_noise, shot_noise, impulse_noise, defocus_blur, motion_blur, fog, brightness, contrast)
}

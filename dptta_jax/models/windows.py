"""What each place of a convolution sees, for convolving by matmul on a CPU.

One gather does each direction. Slices do the same with a kernel each, and take far longer to compile.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.models.kernels import computed_once

Padding = tuple[tuple[int, int], ...]  # before and after, for rows and for columns


def windows(x: jax.Array, size: int, stride: int, padding: Padding) -> jax.Array:
    """[batch, rows, columns, size², channels] from [batch, height, width, channels]."""
    x = jnp.pad(x, ((0, 0), *padding, (0, 0)))
    return x[:, ::stride, ::stride, None] if size == 1 else _gathered(x, x.shape[1:3], size, stride)


def _corners(shape: tuple[int, ...], size: int, stride: int) -> np.ndarray:
    """The first row and column of each window: [rows, columns, 2]."""
    return np.moveaxis(np.mgrid[: shape[0] - size + 1 : stride, : shape[1] - size + 1 : stride], 0, -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _gathered(x: jax.Array, shape: tuple[int, ...], size: int, stride: int) -> jax.Array:
    corners, numbers = _corners(shape, size, stride), jax.lax.GatherDimensionNumbers((0, 3, 4, 5), (), (1, 2))

    def gather(x: jax.Array) -> jax.Array:
        return jax.lax.gather(x, corners, numbers, (len(x), size, size, x.shape[-1]), mode="promise_in_bounds")

    return computed_once(gather, x).reshape(len(x), *corners.shape[:2], size**2, -1)


def _summed_back(shape: tuple[int, ...], size: int, stride: int, _: None, slope: jax.Array) -> tuple[jax.Array]:
    """Each pixel looks up its places in the windows, since a CPU scatters slowly."""
    places, flat = _places(shape, size, stride), slope.reshape(len(slope), -1, slope.shape[-1])
    found = flat.at[:, places.clip(0)].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return (jnp.where(places[..., None] >= 0, found, 0).sum(3),)


def _places(shape: tuple[int, ...], size: int, stride: int) -> np.ndarray:
    """For each pixel, where it lies among all the windows' pixels. −1 pads those that fewer windows see."""
    corners, taps = _corners(shape, size, stride).reshape(-1, 2), size**2
    places = np.full((*shape, taps), -1)
    for tap, offset in enumerate(np.ndindex(size, size)):
        places[*(corners + offset).T, tap] = np.arange(len(corners)) * taps + tap
    return np.sort(places)[..., -(math.ceil(size / stride) ** 2) :]


_gathered.defvjp(lambda *inputs: (_gathered(*inputs), None), _summed_back)

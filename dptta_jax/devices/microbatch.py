"""Loops over a device's images a few at a time, so that activation memory does not grow with the batch."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from dptta_jax.trees import PyTree

# Sizes that keep the backend's matmuls busy, as a count of input pixels: 224² is one ViT-B/16 image.
_PIXELS_AT_ONCE = {"cpu": 224**2, "gpu": 64 * 224**2, "tpu": 16 * 224**2}
_MOST_ON_A_CPU = 32


def default_microbatch(image_shape: tuple[int, ...], backend: str) -> int:
    size = _PIXELS_AT_ONCE.get(backend, _PIXELS_AT_ONCE["tpu"]) / math.prod(image_shape[:2])
    if backend == "cpu":  # the smaller the image, the more of the time goes to reading and reordering the weights
        size = min(size**2, _MOST_ON_A_CPU)
    return max(1, int(size))


def scan_microbatches(
    function: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]], carry: PyTree, inputs: PyTree, size: int
) -> tuple[PyTree, PyTree]:
    """`lax.scan` over equal slices of the leading axis, of `size` at most. The last is padded with zeros (False)."""
    length = len(jax.tree.leaves(inputs)[0])
    count = math.ceil(length / size)
    size = math.ceil(length / count)

    def sliced(x: jax.Array) -> jax.Array:
        if padding := count * size - length:
            x = jnp.concatenate([x, jnp.zeros_like(x, shape=(padding, *x.shape[1:]))])
        return x.reshape(count, size, *x.shape[1:])

    carry, outputs = jax.lax.scan(function, carry, jax.tree.map(sliced, inputs))
    return carry, jax.tree.map(lambda x: x.reshape(count * size, *x.shape[2:])[:length], outputs)


def map_in_slices(function: Callable[..., PyTree], inputs: tuple[PyTree, ...], size: int) -> PyTree:
    """`vmap(function)(*inputs)`, `size` rows at a time. At a size of 1, a `cond` in `function` skips work."""
    if size == 1:
        return jax.lax.map(lambda one: function(*one), inputs)
    return scan_microbatches(lambda _, some: (None, jax.vmap(function)(*some)), None, inputs, size)[1]

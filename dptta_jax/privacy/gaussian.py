"""Gaussian noise on a fixed grid, and its addition to a sum, so that the low bits of the result tell nothing.

A plain float32 `sum + noise` can take only some values, and which ones depends on the sum. Here both are whole numbers
of grid steps, the noise can be any such number, and a float's addition rounds only the exact result.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jax.typing import ArrayLike

from dptta_jax.privacy import chacha, keys

GRID = 2.0**-20  # in standard deviations. A float32 holds every multiple up to 16; the noise ends before 11.5
_WORDS = 5  # for one value, so that a block gives three
_AT_ONCE = 3 * 2**20  # values. Their words take 64 MB, however large the model


@functools.partial(jax.jit, static_argnums=1)
def sample(key: jax.Array, count: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`count` standard normals in grid steps, as many uniforms on [0, 1) for `add_on_grid`, and the next key."""
    if count <= _AT_ONCE:
        return _sample_part(key, count, np.zeros(3, np.uint32))
    parts = -(-count // _AT_ONCE)
    nonces = np.outer(range(parts), [1, 0, 0]).astype(np.uint32)
    noise, uniforms, following = jax.lax.map(functools.partial(_sample_part, key, -(-count // parts)), nonces)
    return noise.ravel()[:count], uniforms.ravel()[:count], following[0]


def _sample_part(key: jax.Array, count: int, nonce: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Block 0 holds the next key, and gives no noise."""
    stream = chacha.blocks(key, jnp.arange(1 + -(-count // 3), dtype=jnp.uint32), nonce)
    words = stream[: 3 * _WORDS, 1:].reshape(_WORDS, 3, -1)  # a sharded vmap cannot split and merge axes at once
    words = words.reshape(_WORDS, -1)[:, :count]
    uniforms = (words[4] >> 8).astype(jnp.float32) * 2.0**-24
    return normal_steps(words), uniforms, stream[: keys.WORDS, 0]


def normal_steps(words: jax.Array) -> jax.Array:
    """A standard normal, in whole grid steps, from each column of five random words."""
    high, middle, low = words[:3].astype(jnp.float32)
    both_tails = high * 2.0**-32 + (middle * 2.0**-64 + (low + 0.5) * 2.0**-96)
    size = jnp.round(ndtri(both_tails / 2) / GRID)
    # float32 quantiles hit some steps too often and skip others. Two uniform integers even that out, and add 0.03 %
    # to the standard deviation.
    blur = (words[3] >> 16).astype(jnp.float32) - (words[3] & 0xFFFF).astype(jnp.float32)
    return jnp.where(words[4] & 1, size, -size) + blur


@jax.custom_jvp
def add_on_grid(value: jax.Array, noise: jax.Array, uniform: jax.Array) -> jax.Array:
    """⌊value + uniform⌋ + noise, all in grid steps. Rounding at random, unlike to the nearest, adds no sensitivity."""
    whole = jnp.floor(value)
    return whole + (noise + (uniform < value - whole))


add_on_grid.defjvps(lambda tangent, *_: tangent, None, None)

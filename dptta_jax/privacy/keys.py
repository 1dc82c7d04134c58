"""Noise keys. They are as sensitive as the data: whoever has one can subtract the noise."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.privacy import chacha

WORDS = 8
NO_KEY = np.full(WORDS, 2**32 - 1, np.uint32)  # in a new state whose every step takes bits from the operating system


def secret_key() -> np.ndarray:
    """All 256 bits of a key, from the operating system."""
    return np.frombuffer(os.urandom(4 * WORDS), np.uint32).copy()


def key_bits(key: Any) -> jax.Array:
    """The 8 words of an integer seed, of a typed or legacy JAX key, or of 8 words. A short key stays as weak."""
    if isinstance(key, int | np.integer):
        number = int(key) % 2 ** (64 if key < 0 else 256)
        words = np.frombuffer(number.to_bytes(4 * WORDS, "little"), "<u4")
        return jnp.asarray(words[[1, 0, *range(2, WORDS)]])  # a JAX key has the high word first
    if getattr(key, "shape", None) == () and jnp.issubdtype(key.dtype, jnp.integer):  # perhaps traced
        high = key >> 32 if key.dtype.itemsize == 8 else jnp.where(key < 0, -1, 0)
        key = jnp.stack([high.astype(jnp.uint32), key.astype(jnp.uint32)])
    typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    bits = jax.random.key_data(key) if typed else key
    if getattr(bits, "shape", None) not in ((2,), (4,), (WORDS,)) or bits.dtype != jnp.uint32:
        raise ValueError("key must be None for a secret key; or an integer, one JAX key, or 8 words of uint32.")
    return jnp.pad(bits, (0, WORDS - len(bits)))


@jax.jit
def split(bits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The key to carry on with, which is also the one that follows a draw of noise, and a spare one."""
    block = chacha.blocks(bits, jnp.zeros(1, jnp.uint32))[:, 0]
    return block[:WORDS], block[WORDS:]

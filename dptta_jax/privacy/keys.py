"""Noise keys. They are as sensitive as the data: whoever has one can subtract the noise."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback


def secret_key() -> np.ndarray:
    """All 64 bits of a key, from the operating system."""
    return np.frombuffer(os.urandom(8), np.uint32).copy()


def secret_key_at_run_time(*inputs: Any) -> jax.Array:
    """A new secret key each time that the surrounding program runs, also under `jit`.

    The callback takes a value from each of `inputs`, so that a `vmap` over any of them draws a key for each lane.
    """
    witnesses = [jnp.ravel(jax.lax.stop_gradient(leaf))[:1] for leaf in jax.tree.leaves(inputs)]
    if not isinstance(jnp.zeros(()), jax.core.Tracer) and not any(isinstance(x, jax.core.Tracer) for x in witnesses):
        return jnp.asarray(secret_key())
    return io_callback(lambda *_: secret_key(), jax.ShapeDtypeStruct((2,), jnp.uint32), *witnesses)


def key_bits(key: Any) -> jax.Array:
    """The raw bits of an integer seed, a typed JAX key or a legacy one."""
    if isinstance(key, int | np.integer):
        return jnp.asarray(divmod(int(key) % 2**64, 2**32), jnp.uint32)
    bits = jax.random.key_data(key) if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jnp.asarray(key)
    if bits.shape != (2,) or bits.dtype != jnp.uint32:
        raise ValueError("key must be an integer, one threefry JAX key, or None for a secret key.")
    return bits


def split(bits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The bits to carry on with, and a typed key to use once."""
    carried, once = jax.random.split(jax.random.wrap_key_data(bits, impl="threefry2x32"))
    return jax.random.key_data(carried), once

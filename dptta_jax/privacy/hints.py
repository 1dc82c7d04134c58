"""`steps` and `momentum` as arrays, which is how `optax.inject_hyperparams` passes every number.

They choose the strategy and its scale, and the guarantee needs those to stay fixed. So the state keeps them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dptta_jax.privacy.clipping import PyTree
from dptta_jax.privacy.noise import NoiseState
from dptta_jax.privacy.strategies import FOR_MOMENTUM, FOR_PLAIN_SGD, has_momentum


class HintedBuffers(NamedTuple):
    buffers: PyTree
    steps: jax.Array | None
    momentum: jax.Array


def with_hints(state: NoiseState, steps: Any, momentum: Any) -> NoiseState:
    if isinstance(state.buffers, HintedBuffers):
        return state
    steps = None if steps is None else jnp.maximum(jnp.asarray(steps).astype(jnp.int32), 1)
    return state._replace(buffers=HintedBuffers(state.buffers, steps, jnp.asarray(momentum, jnp.float32)))


def as_hinted(add_noise: Callable[..., tuple[PyTree, NoiseState]], state: NoiseState) -> tuple[PyTree, NoiseState]:
    """`add_noise(strategy, steps, state)`, with the strategy and the steps that the state holds."""
    hinted = state.buffers
    branches = (functools.partial(add_noise, strategy) for strategy in (FOR_MOMENTUM, FOR_PLAIN_SGD))
    plain = state._replace(buffers=hinted.buffers)
    total, state = jax.lax.cond(has_momentum(hinted.momentum), *branches, hinted.steps, plain)
    return total, state._replace(buffers=hinted._replace(buffers=state.buffers))

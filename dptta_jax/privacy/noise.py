"""The stream of Gaussian noise, one draw a step, scaled so that either kind gives μ = 2/σ."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from dptta_jax.privacy import keys
from dptta_jax.privacy.strategies import Strategy

PyTree = Any


class NoiseState(NamedTuple):
    """As sensitive as the data: keep it out of logs and of anything that is released."""

    key: jax.Array
    buffers: PyTree
    steps: jax.Array  # taken in this noise epoch

    def __repr__(self) -> str:
        return "NoiseState(<secret>)"


def start_epoch(strategy: Strategy, key: jax.Array, like: PyTree) -> NoiseState:
    zeros = jax.tree.map(lambda leaf: jnp.zeros(jnp.shape(leaf), jnp.float32), like)
    buffers = strategy.inverse().init_multiply(zeros) if strategy.decays else ()
    return NoiseState(key, buffers, jnp.int32(0))


def draw(strategy: Strategy, steps: int | None, state: NoiseState, like: PyTree) -> tuple[PyTree, NoiseState]:
    """This step's noise for σ·C = 1, shaped like `like`."""
    key, once = keys.split(state.key)
    noise = optax.tree.random_like(once, like, dtype=jnp.float32)
    if not strategy.decays:
        return noise, NoiseState(key, (), state.steps)
    # The decays are too near 1 for an accelerator's default matmul precision.
    with jax.default_matmul_precision("highest"):
        noise, buffers = strategy.inverse().multiply_next(noise, state.buffers)
    count = optax.safe_increment(state.steps)
    if steps is not None:
        # s covers `steps` steps and no more, so a longer run goes on in a new epoch.
        ended = count >= steps
        buffers, count = jax.tree.map(lambda leaf: jnp.where(ended, 0, leaf), (buffers, count))
    return optax.tree.scale(strategy.column_norm(steps), noise), NoiseState(key, buffers, count)

"""The exponential moving average that EATA and SAR keep of their kept images."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class RunningMean(NamedTuple):
    value: jax.Array
    started: jax.Array


def empty(shape: tuple[int, ...]) -> RunningMean:
    return RunningMean(jnp.zeros(shape, jnp.float32), jnp.array(False))


def update(mean: RunningMean, value: jax.Array) -> RunningMean:
    return RunningMean(jnp.where(mean.started, 0.9 * mean.value + 0.1 * value, value), jnp.array(True))

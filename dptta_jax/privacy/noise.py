"""The stream of Gaussian noise, one draw a step, scaled so that either kind gives μ = 2/σ."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from dptta_jax.privacy import gaussian
from dptta_jax.privacy.checks import CLIP_NORMS
from dptta_jax.privacy.strategies import Strategy

PyTree = Any

MARGIN = 1 + 2.0**-11  # on the noise, for what float32 rounding in clipping and summing adds to the sensitivity

# Correlated noise is rounded, and rounds differently on a neighbouring stream. That adds to μ² at every later step of
# the noise epoch. benchmarks/rounding.py measures how much.
DRIFT = gaussian.GRID**2  # paid for each value and step
_MAX_DRIFT_SHARE = 1 / 8  # of μ². A noise epoch ends before its drift costs more
_DEFAULT_EPOCH = 2**15  # steps, where the run's length is not known


class NoiseState(NamedTuple):
    """As sensitive as the data: keep it out of logs and of anything that is released."""

    key: jax.Array
    buffers: PyTree
    steps: jax.Array  # taken in this noise epoch

    def __repr__(self) -> str:
        return "NoiseState(<secret>)"


def start_epoch(strategy: Strategy, key: jax.Array, like: PyTree) -> NoiseState:
    buffers = strategy.streaming().init_multiply(_zeros(like)) if strategy.decays else ()
    return NoiseState(key, buffers, jnp.int32(0))


def add_noise(
    strategy: Strategy, steps: Any, state: NoiseState, total: PyTree, clip_norm: jax.Array, sigma: jax.Array
) -> tuple[PyTree, NoiseState]:
    """One step's release of a clipped sum. `steps` is the length of the run, or None if it is not known."""
    epoch, scale = drift_budget(steps, optax.tree.size(total), sigma) if strategy.decays else (None, 1.0)
    drawn, state = draw(strategy, epoch, state, total)
    return noised(total, drawn, clip_norm, sigma * strategy.column_norm(steps) * scale), state


def drift_budget(steps: Any, values: int, sigma: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The longest noise epoch, and the factor on the noise that pays for its drift within μ = 2/σ."""
    steps = jnp.float32(_DEFAULT_EPOCH if steps is None else steps)
    share_of_a_step = DRIFT * values * (sigma / 2) ** 2
    epoch = jnp.clip(jnp.floor(_MAX_DRIFT_SHARE / share_of_a_step), 1, steps)  # one step alone has no drift
    return epoch, jax.lax.rsqrt(1 - jnp.minimum(share_of_a_step * steps, _MAX_DRIFT_SHARE))


class Draw(NamedTuple):
    """One step's randomness. Both trees are shaped like the sum."""

    noise: PyTree  # in whole grid steps
    uniforms: PyTree


def draw(strategy: Strategy, steps: Any, state: NoiseState, like: PyTree) -> tuple[Draw, NoiseState]:
    """This step's M⁻¹ξ. The noise epoch ends after `steps` steps."""
    flat, unravel = ravel_pytree(_zeros(like))
    *drawn, key = gaussian.sample(state.key, flat.size)
    white, uniforms = map(unravel, drawn)
    if not strategy.decays:
        return Draw(white, uniforms), NoiseState(key, (), state.steps)
    noise, buffers = correlate(strategy, white, state.buffers)
    count = optax.safe_increment(state.steps)
    if steps is not None:
        ended = count >= steps
        buffers, count = jax.tree.map(lambda leaf: jnp.where(ended, 0, leaf), (buffers, count))
    return Draw(noise, uniforms), NoiseState(key, buffers, count)


def correlate(strategy: Strategy, white: PyTree, buffers: PyTree) -> tuple[PyTree, PyTree]:
    """One step of M⁻¹, on whole grid steps."""
    # The decays are too near 1 for an accelerator's default matmul precision.
    with jax.default_matmul_precision("highest"):
        advance = strategy.streaming().multiply_next
        earlier, _ = advance(optax.tree.zeros_like(white), buffers)
        # Rounded apart from the new noise, so that it shifts that along the grid and leaves no gaps.
        noise = jax.tree.map(lambda new, old: new - jnp.round(old / gaussian.GRID), white, earlier)
        # The buffers take the noise as it is added. Its rounding then stays in its own step, and M does not amplify it.
        return noise, advance(optax.tree.scale(gaussian.GRID, noise), buffers)[1]


@jax.jit
def grid_step(clip_norm: jax.Array, multiplier: jax.Array) -> jax.Array:
    """0 where there is no noise, and NaN if either is out of range."""
    # The floors keep the step a normal float, and the sum finite when it is counted in steps. They only add noise.
    step = jnp.maximum(jnp.maximum(multiplier, 2.0**-60) * (MARGIN * gaussian.GRID) * clip_norm, 2.0**-125)
    in_range = (multiplier > 0) & (clip_norm >= CLIP_NORMS[0]) & (clip_norm <= CLIP_NORMS[1])
    return jnp.where((multiplier == 0) | (clip_norm == 0), 0, jnp.where(in_range, step, jnp.nan))


@jax.jit
def noised(total: PyTree, drawn: Draw, clip_norm: jax.Array, multiplier: jax.Array) -> PyTree:
    """`total` with noise of `multiplier` · `clip_norm`. All NaN, whatever the data, if they are out of range."""
    step = grid_step(clip_norm, multiplier)

    def add(leaf: jax.Array, noise: jax.Array, uniform: jax.Array) -> jax.Array:
        released = gaussian.add_on_grid(leaf / step, noise, uniform) * step
        return jnp.where(step == 0, leaf, released)

    return jax.tree.map(add, total, *drawn)


def _zeros(like: PyTree) -> PyTree:
    """Not `zeros_like`, which would keep an explicit sharding, and such leaves cannot be joined."""
    return jax.tree.map(lambda leaf: jnp.zeros(jnp.shape(leaf), jnp.float32), like)

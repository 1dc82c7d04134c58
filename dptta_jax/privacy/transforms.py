"""The optax transforms: per-example gradients in, their clipped (and noised) mean out."""

import math
import numbers
import warnings
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from dptta_jax.privacy import devices, keys
from dptta_jax.privacy.clipping import ClippedSum, PyTree, clipped_sum
from dptta_jax.privacy.noise import CLIP_NORMS, NoiseState, draw, noised, start_epoch
from dptta_jax.privacy.strategies import Strategy, strategy_for


def clip_per_example(
    clip_norm: ArrayLike, *, axis_name: Hashable | None = None
) -> optax.GradientTransformationExtraArgs:
    """The mean of per-example gradients, each clipped to `clip_norm`. Stable, but not private.

    It takes its input, `mask=` and `axis_name` as `clip_and_noise` does.

    >>> tx = clip_per_example(clip_norm=1.0)
    >>> mean, _ = tx.update(jnp.array([[0.0, 4.0], [0.5, 0.0]]), tx.init(jnp.zeros(2)))
    >>> mean.tolist()
    [0.25, 0.5]
    """
    _check_number("clip_norm", clip_norm, zero_allowed=False)

    def update(
        updates: PyTree, state: optax.EmptyState, params: PyTree = None, *, mask: ArrayLike | None = None, **_: Any
    ) -> tuple[PyTree, optax.EmptyState]:
        summed = devices.sum_across(_summed(updates, clip_norm, mask, params), axis_name)
        return jax.tree.map(lambda total: total / summed.slots, summed.total), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def clip_and_noise(
    clip_norm: ArrayLike,
    noise_multiplier: ArrayLike,
    key: Any = None,
    noise: str | Strategy = "independent",
    *,
    steps: int | None = None,
    momentum: float = 0.0,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The private mean of per-example gradients: (Σ clip(gᵢ) + σ·C·noise) / B. Put it first in a chain.

    Guarantee: if each example is in one update only, and its gradient depends on other examples only through earlier
    outputs, then all outputs together are μ-GDP with μ = 2/σ, for replacing one example. `epsilon_for` gives ε.

    `update` takes gradients with a leading example axis of length B, and an optional `mask=`, True for a real example.
    Masked and non-finite examples add zero and still count in B. It also takes a sum of `clipped_sum`s, to spread one
    step over microbatches. The output is float32. The state is secret, and each state must be used once.

    >>> tx = optax.chain(clip_and_noise(clip_norm=1.0, noise_multiplier=1.1), optax.sgd(0.1))
    >>> params = {"w": jnp.zeros(3)}
    >>> updates, state = tx.update({"w": jnp.ones((64, 3))}, tx.init(params), params)
    >>> updates["w"].shape
    (3,)

    Args:
        clip_norm: C. It may be traced.
        noise_multiplier: σ. It may be traced.
        key: None draws a secret key from the operating system at each `init`. An integer or a JAX key makes the noise
            reproducible, and so voids the guarantee unless it is secret and used for one `init` only.
        noise: "independent", or "correlated", in which later noise cancels earlier noise at the same guarantee.
        steps: for correlated noise, the length of the run if it is known, which lowers the noise a little. Going on
            for longer is safe: the correlation starts afresh.
        momentum: for correlated noise, the momentum of the optimizer that follows. It picks the better strategy.
        axis_name: under `shard_map`, the axis that the examples are split over. Noise is added once, after the sum.
    """
    _check_number("clip_norm", clip_norm, zero_allowed=False)
    _check_number("noise_multiplier", noise_multiplier, zero_allowed=True)
    if steps is not None and steps < 1:
        raise ValueError(f"steps must be 1 or more, or None if it is not known, not {steps}.")
    _check_range(clip_norm, noise_multiplier)
    strategy = noise if isinstance(noise, Strategy) else strategy_for(noise, momentum)

    def init(params: PyTree) -> NoiseState:
        if key is not None:
            return start_epoch(strategy, keys.key_bits(key), params)
        secret = keys.secret_key_at_run_time(params, clip_norm, noise_multiplier)
        return start_epoch(strategy, devices.agree_on(secret, axis_name), params)

    def update(
        updates: PyTree, state: NoiseState, params: PyTree = None, *, mask: ArrayLike | None = None, **_: Any
    ) -> tuple[PyTree, NoiseState]:
        summed = devices.sum_across(_summed(updates, clip_norm, mask, params), axis_name)
        devices.check_noise_is_not_shared(summed.total, state.key)
        drawn, state = draw(strategy, steps, _with_long_key(state), summed.total)
        multiplier = jnp.asarray(noise_multiplier, jnp.float32) * strategy.column_norm(steps)
        # A sum that was clipped more loosely than this transform's C gets the noise that it needs.
        total = noised(summed.total, drawn, summed.clip_norm, multiplier)
        return jax.tree.map(lambda leaf: leaf / summed.slots, total), state

    return optax.GradientTransformationExtraArgs(init, update)


def _with_long_key(state: NoiseState) -> NoiseState:
    if jnp.shape(state.key) != (2,):
        return state
    warnings.warn(
        "This state is from dptta_jax 0.1, and its noise key has only 64 bits. It goes on with a key of shape (8,) "
        "that is no harder to guess. For a full key, replace this transform's state with that of a new init.",
        stacklevel=3,
    )
    return state._replace(key=keys.key_bits(state.key))


def _summed(updates: PyTree, clip_norm: ArrayLike, mask: ArrayLike | None, params: PyTree) -> ClippedSum:
    if not isinstance(updates, ClippedSum):
        _check_example_axis(updates, params)
        return clipped_sum(updates, clip_norm, mask)
    if mask is not None:
        raise ValueError("A ClippedSum is already summed. Give the mask to clipped_sum instead.")
    return ClippedSum(updates.total, updates.slots, jnp.maximum(updates.clip_norm, jnp.float32(clip_norm)))


def _check_example_axis(grads: PyTree, params: PyTree) -> None:
    if params is None:
        return
    for grad, param in zip(jax.tree.leaves(grads), jax.tree.leaves(params), strict=True):
        if jnp.shape(grad)[1:] != jnp.shape(param) or not jnp.ndim(grad):
            raise ValueError(
                f"A parameter of shape {jnp.shape(param)} has a gradient of shape {jnp.shape(grad)}, with no leading "
                "example axis. Pass per-example gradients: jax.vmap(jax.grad(loss), in_axes=(None, 0))."
            )


def _check_number(name: str, value: Any, zero_allowed: bool) -> None:
    if isinstance(value, jax.core.Tracer):
        return
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not (is_number and math.isfinite(value) and (value > 0 or (zero_allowed and value == 0))):
        raise ValueError(
            f"{name} must be a finite number {'of 0 or more' if zero_allowed else 'above 0'}, not {value}."
        )


def _check_range(clip_norm: Any, noise_multiplier: Any) -> None:
    if isinstance(clip_norm, jax.core.Tracer) or isinstance(noise_multiplier, jax.core.Tracer):
        return
    if noise_multiplier and not CLIP_NORMS[0] <= clip_norm <= CLIP_NORMS[1]:
        raise ValueError(
            f"With noise, clip_norm must be between {CLIP_NORMS[0]} and {CLIP_NORMS[1]}, not {clip_norm}: "
            "float32 cannot hold the sum. Scale the loss instead."
        )

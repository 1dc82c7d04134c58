"""The optax transforms: per-example gradients in, their clipped (and noised) mean out."""

import functools
import numbers
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from dptta_jax.privacy import devices, hints, keys, misuse
from dptta_jax.privacy.checks import check_noise_fits, check_number, whole_steps
from dptta_jax.privacy.clipping import ClippedSum, PyTree, clipped_sum
from dptta_jax.privacy.noise import NoiseState, add_noise, grid_step, start_epoch
from dptta_jax.privacy.strategies import Strategy, strategy_for


def clip_per_example(
    clip_norm: ArrayLike, *, axis_name: Hashable | None = None, expected_batch_size: ArrayLike | None = None
) -> optax.GradientTransformationExtraArgs:
    """The mean of per-example gradients, each clipped to `clip_norm`. Stable, but not private.

    It takes its input, `mask=` and keywords as `clip_and_noise` does.

    >>> tx = clip_per_example(clip_norm=1.0)
    >>> mean, _ = tx.update(jnp.array([[0.0, 4.0], [0.5, 0.0]]), tx.init(jnp.zeros(2)))
    >>> mean.tolist()
    [0.25, 0.5]
    """
    clipping = _Clipping(clip_norm, axis_name, expected_batch_size)

    def init(params: PyTree) -> optax.EmptyState:
        clipping.init(params)
        return optax.EmptyState()

    def update(
        updates: PyTree, state: optax.EmptyState, params: PyTree = None, *, mask: ArrayLike | None = None, **others: Any
    ) -> tuple[PyTree, optax.EmptyState]:
        summed = clipping.sum(updates, params, mask, others)
        return jax.tree.map(lambda total: total / summed.slots, summed.total), state

    return optax.GradientTransformationExtraArgs(init, update)


def clip_and_noise(
    clip_norm: ArrayLike,
    noise_multiplier: ArrayLike,
    key: Any = None,
    noise: str | Strategy = "independent",
    *,
    steps: int | None = None,
    momentum: float = 0.0,
    axis_name: Hashable | None = None,
    expected_batch_size: ArrayLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The private mean of per-example gradients: (Σ clip(gᵢ) + σ·C·noise) / B. It must be first in a chain.

    Guarantee: if each example is in one update only, and its gradient depends on other examples only through earlier
    outputs, then all outputs together are μ-GDP with μ = 2/σ, for replacing one example. `epsilon_for` gives ε,
    also for several epochs, with Poisson sampling or in a fixed order.

    `update` takes gradients with a leading example axis of length B, and an optional `mask=`, True for a real example.
    Masked and non-finite examples add zero and still count in B. It also takes a sum of `clipped_sum`s, to spread one
    step over microbatches. The output is float32. The state of correlated noise is secret.

    >>> tx = optax.chain(clip_and_noise(clip_norm=1.0, noise_multiplier=1.1), optax.sgd(0.1))
    >>> params = {"w": jnp.zeros(3)}
    >>> updates, state = tx.update({"w": jnp.ones((64, 3))}, tx.init(params), params)
    >>> updates["w"].shape
    (3,)

    Args:
        clip_norm: C. It may be traced.
        noise_multiplier: σ. It may be traced.
        key: None takes new randomness from the operating system at each `update`. An integer or a JAX key makes the
            noise reproducible, and so voids the guarantee unless it is secret and each state is used once.
        noise: "independent", or "correlated", in which later noise cancels earlier noise at the same guarantee.
        steps: for correlated noise, the length of the run if it is known, which lowers the noise a little. Going on
            for longer is safe: the correlation starts afresh.
        momentum: for correlated noise, the momentum of the optimizer that follows. It picks the better strategy.
        axis_name: under `shard_map`, the axis that the examples are split over. Noise is added once, after the sum.
        expected_batch_size: for Poisson sampling, the divisor in place of B, over all devices and microbatches. A
            batch may then be empty. The noise must be independent.
    """
    clipping = _Clipping(clip_norm, axis_name, expected_batch_size)
    check_number("noise_multiplier", noise_multiplier, zero_allowed=True)
    check_noise_fits(clip_norm, noise_multiplier)
    if isinstance(steps, numbers.Real) and steps < 1:
        raise ValueError(f"steps must be 1 or more, or None if it is not known, not {steps}.")
    steps = whole_steps(steps) if isinstance(steps, numbers.Real) else steps
    hinted = noise == "correlated" and any(isinstance(hint, jax.Array) for hint in (steps, momentum))
    # Both strategies have buffers of one shape, so either can start the state of a hinted one.
    strategy = noise if isinstance(noise, Strategy) else strategy_for(noise, 0.0 if hinted else momentum)
    misuse.check_pricing(noise_multiplier, strategy, expected_batch_size)

    def init(params: PyTree) -> NoiseState:
        clipping.init(params)
        misuse.warn_of_noise_per_microbatch()
        state = start_epoch(strategy, keys.key_bits(keys.NO_KEY if key is None else key), params)
        return hints.with_hints(state, steps, momentum) if hinted else state

    def update(
        updates: PyTree, state: NoiseState, params: PyTree = None, *, mask: ArrayLike | None = None, **others: Any
    ) -> tuple[PyTree, NoiseState]:
        summed = clipping.sum(updates, params, mask, others)
        total = summed.total
        if expected_batch_size is not None:
            total = _refused_if(_is_unmasked(updates, mask), misuse.MASK_NEEDED, total)
        bits, sigma = keys.key_bits(state.key), _before_rounding(noise_multiplier)
        if key is not None:
            total = _refused_if((bits == keys.NO_KEY).all(), misuse.NO_KEY_IN_STATE, total)
        if not isinstance(noise, Strategy):  # an adaptation step manages its own keys and devices
            scale = (grid_step(summed.clip_norm, sigma), state.buffers, state.steps)
            total, bits = devices.one_release(total, scale, bits, axis_name, fresh=key is None)
        state = state._replace(key=bits)
        # A sum that was clipped more loosely than this transform's C gets the noise that it needs.
        release = functools.partial(add_noise, total=total, clip_norm=summed.clip_norm, sigma=sigma)
        if hinted or isinstance(state.buffers, hints.HintedBuffers):
            total, state = hints.as_hinted(release, hints.with_hints(state, steps, momentum))
        else:
            total, state = release(strategy, steps, state)
        return jax.tree.map(lambda leaf: leaf / summed.slots, total), state

    return optax.GradientTransformationExtraArgs(init, update)


class _Clipping:
    """The half that both transforms share. What `init` notes serves only to refuse gradients of the wrong shape."""

    def __init__(self, clip_norm: ArrayLike, axis_name: Hashable | None, divisor: ArrayLike | None) -> None:
        check_number("clip_norm", clip_norm)
        if divisor is not None:
            check_number("expected_batch_size", divisor)
        self.clip_norm, self.axis_name, self.divisor = clip_norm, axis_name, divisor
        self.initialised: set[misuse.Shapes] = set()

    def init(self, params: PyTree) -> None:
        misuse.check_whole_tree(params)
        misuse.check_wrappers()
        self.initialised.add(misuse.shapes_of(params))

    def sum(self, updates: PyTree, params: PyTree, mask: ArrayLike | None, others: dict[str, Any]) -> ClippedSum:
        """Over all devices, with the divisor as its `slots`."""
        misuse.check_keywords(others)
        misuse.check_whole_tree(updates)
        if not isinstance(updates, ClippedSum):
            misuse.check_example_axis(updates, params, self.initialised)
            if self.divisor is None and any(shape[:1] == (0,) for shape in misuse.shapes_of(updates)):
                raise ValueError(
                    "The batch is empty, so it has no mean. For Poisson sampling, set expected_batch_size."
                )
            updates = clipped_sum(updates, self.clip_norm, mask)
        elif mask is not None:
            raise ValueError("A ClippedSum is already summed. Give the mask to clipped_sum instead.")
        summed = devices.sum_across(updates, self.axis_name)
        slots = summed.slots if self.divisor is None else jnp.float32(self.divisor)
        return ClippedSum(summed.total, slots, jnp.maximum(summed.clip_norm, jnp.float32(self.clip_norm)))


def _before_rounding(sigma: ArrayLike) -> jax.Array:
    """`inject_hyperparams` rounds σ to the parameters' dtype, perhaps down. This is the most that it can have been."""
    halved = getattr(sigma, "dtype", None) in (jnp.bfloat16, jnp.float16)
    return jnp.asarray(sigma, jnp.float32) * (1 + float(jnp.finfo(sigma).eps) / 2 if halved else 1)


def _is_unmasked(given: PyTree, mask: ArrayLike | None) -> Any:
    if isinstance(given, ClippedSum):
        return given.unmasked
    return mask is None and any(leaf.size for leaf in jax.tree.leaves(given))


def _refused_if(fault: Any, message: str, total: PyTree) -> PyTree:
    """A traced fault is known only when the program runs, which cannot raise. It makes the sum NaN."""
    if isinstance(fault, jax.core.Tracer):
        return jax.tree.map(lambda leaf: jnp.where(fault, jnp.nan, leaf), total)
    if fault:
        raise ValueError(message)
    return total

"""Per-example clipping: the bound on what one example can do to a sum."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

PyTree = Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ClippedSum:
    """A sum of clipped gradients, not yet noised, and so as sensitive as the data. Sums add with `+`.

    Attributes:
        total: the sum, shaped like the parameters.
        slots: how many examples it spans, masked ones included.
        clip_norm: the largest norm that any of them was allowed.
        unmasked: whether any part came without a mask, so that its padding may have counted.
    """

    total: PyTree = dataclasses.field(repr=False)
    slots: jax.Array
    clip_norm: jax.Array
    unmasked: Any = np.False_

    @classmethod
    def zeros_like(cls, params: PyTree) -> "ClippedSum":
        """The empty sum, to start a `scan` from."""
        total = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, jnp.float32), params)
        return cls(total, jnp.float32(0), jnp.float32(0), np.False_)

    def __add__(self, other: "ClippedSum") -> "ClippedSum":
        total = jax.tree.map(jnp.add, self.total, other.total)
        unmasked = self.unmasked | other.unmasked
        return ClippedSum(total, self.slots + other.slots, jnp.maximum(self.clip_norm, other.clip_norm), unmasked)

    def __contains__(self, name: object) -> bool:
        """Flax's `TrainState.apply_gradients` looks for a collection of its own in the gradients."""
        return False


def clipped_sum(per_example_grads: PyTree, clip_norm: ArrayLike, mask: ArrayLike | None = None) -> ClippedSum:
    """Clips each example's gradient to `clip_norm`, over all leaves together, and sums them in float32.

    An example that is masked, or has any non-finite value, adds exactly zero and still counts as a slot. Use this to
    accumulate microbatches for one draw of noise: the transforms take the result in place of per-example gradients.

    >>> first, second = jnp.array([[3.0, 4.0]]), jnp.array([[0.0, 0.5], [jnp.nan, 1e6]])
    >>> both = clipped_sum(first, 1.0) + clipped_sum(second, 1.0)
    >>> [round(float(value), 3) for value in both.total], int(both.slots)
    ([0.6, 1.3], 3)
    """
    return weighted_clipped_sum(per_example_grads, clip_norm, None if mask is None else jnp.asarray(mask).astype(bool))


def weighted_clipped_sum(per_example_grads: PyTree, clip_norm: ArrayLike, weights: ArrayLike | None) -> ClippedSum:
    """As `clipped_sum`, with each clipped gradient times its weight, from 0 to 1. A weight of 0 masks the example."""
    if any(jnp.iscomplexobj(leaf) for leaf in jax.tree.leaves(per_example_grads)):
        raise ValueError("Complex gradients are not supported. Keep the real and imaginary parts as real parameters.")
    slots = _batch_length(per_example_grads)
    unmasked = np.bool_(weights is None)  # not traced, so that a missing mask can raise under `jit`
    weights = jnp.ones(slots, jnp.float32) if weights is None else jnp.asarray(weights, jnp.float32)
    if weights.shape != (slots,):
        raise ValueError(f"mask has shape {weights.shape}, but there are {slots} examples. Give one flag for each.")
    # Under explicit sharding, vmap needs the weights to be sharded as the examples are.
    split = jax.typeof(jax.tree.leaves(per_example_grads)[0]).sharding
    if any(split.spec[:1]):
        weights = jax.sharding.reshard(weights, split.update(spec=split.spec[:1]))
    clip_norm = jnp.asarray(clip_norm, jnp.float32)
    clipped = jax.vmap(clip, in_axes=(0, None, 0))(per_example_grads, clip_norm, weights)
    return ClippedSum(jax.tree.map(_sum_of_rows, clipped), jnp.float32(slots), clip_norm, unmasked)


@jax.jit
def clip(grads: PyTree, clip_norm: ArrayLike, weight: ArrayLike = 1.0) -> PyTree:
    """One gradient, in float32, scaled down to norm `clip_norm` at most, times `weight`; zero if not finite."""
    grads = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), grads)
    leaves = jax.tree.leaves(grads)
    # Squares of huge values overflow, and those of tiny ones vanish. A power of two brings the largest near 1.
    largest = functools.reduce(jnp.maximum, (jnp.abs(leaf).max(initial=0) for leaf in leaves))
    exponent = jnp.clip(jax.lax.bitcast_convert_type(largest, jnp.int32) >> 23, 1, 253)  # with its bias of 127
    down, up = (jax.lax.bitcast_convert_type(bits << 23, jnp.float32) for bits in (254 - exponent, exponent))
    norm = jnp.sqrt(sum(jnp.square(leaf * down).sum() for leaf in leaves))
    usable = jnp.logical_and(jnp.isfinite(norm), jnp.greater(weight, 0))
    factor = jnp.where(usable, jnp.where(norm <= down * clip_norm, up, clip_norm / norm) * jnp.minimum(weight, 1), 0)
    # Not a product with zero: 0 · NaN is NaN. The `where` also keeps XLA from merging the two factors.
    return jax.tree.map(lambda leaf: jnp.where(usable, leaf * down, 0) * factor, grads)


def _sum_of_rows(leaf: jax.Array) -> jax.Array:
    if len(leaf) < 2 or any(jax.typeof(leaf).sharding.spec):
        return leaf.sum(0)
    # On a CPU, XLA sums over a leading axis many times more slowly than it multiplies.
    return jnp.tensordot(jnp.ones(len(leaf), leaf.dtype), leaf, 1, precision="highest")


def _batch_length(per_example_grads: PyTree) -> int:
    lengths = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(per_example_grads)}
    if len(lengths) != 1 or () in lengths:
        raise ValueError(
            "Every gradient leaf needs the same leading axis, with one entry for each example. "
            "Compute them with jax.vmap(jax.grad(loss), in_axes=(None, 0))."
        )
    return lengths.pop()[0]

"""What the transforms do under `shard_map`, and the mistakes there that would silently void the guarantee."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.experimental import multihost_utils
from jax.flatten_util import ravel_pytree

from dptta_jax.privacy.clipping import ClippedSum, PyTree


def psum_once(tree: PyTree, axis_name: Hashable) -> PyTree:
    """The sum of a float32 pytree over devices, in a single all-reduce."""
    flat, unravel = ravel_pytree(tree)
    return unravel(jax.lax.psum(flat, axis_name))


def sum_across(summed: ClippedSum, axis_name: Hashable | None) -> ClippedSum:
    if axis_name is None:
        return summed
    if not _varying_axes(jax.lax.axis_index(axis_name)) <= _varying_axes(summed.total):
        raise ValueError(
            f"These gradients are the same on every device of {axis_name!r}: jax.grad has summed them across devices, "
            f"before clipping. Differentiate with respect to jax.lax.pcast(params, {axis_name!r}, to='varying')."
        )
    return ClippedSum(psum_once(summed.total, axis_name), summed.slots * jax.lax.axis_size(axis_name), summed.clip_norm)


def check_noise_is_not_shared(total: PyTree, key: jax.Array) -> None:
    if axes := _varying_axes(total) - _varying_axes(key):
        raise ValueError(
            f"The gradients differ across the devices of {sorted(map(str, axes))}, which would all add the same noise. "
            "Pass that axis as axis_name=, so that the noise is added once, after the sum."
        )


def agree_on(key: jax.Array, axis_name: Hashable | None) -> jax.Array:
    """The first device's key, for all the devices and hosts that share a run."""
    if axis_name is None:
        return key
    if not isinstance(key, jax.core.Tracer) and jax.process_count() > 1:
        return jnp.asarray(multihost_utils.broadcast_one_to_all(key))
    try:
        first = jax.lax.axis_index(axis_name) == 0
    except NameError:  # `init` runs outside the shard_map, so there is one key already
        return key
    return jax.lax.psum(jnp.where(first, key, 0), axis_name)


def _varying_axes(tree: PyTree) -> frozenset:
    """Empty outside `shard_map`, and under `check_vma=False`, where `jax.grad` sums nothing across devices."""
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))

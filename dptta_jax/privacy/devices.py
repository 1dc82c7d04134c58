"""What the transforms do under `shard_map`, and the mistakes there that would silently void the guarantee."""

from collections.abc import Hashable

import jax
from jax.flatten_util import ravel_pytree

from dptta_jax.privacy.clipping import ClippedSum, PyTree


def psum_once(tree: PyTree, axis_name: Hashable) -> PyTree:
    """The sum of a float32 pytree over devices, in a single all-reduce."""
    flat, unravel = ravel_pytree(tree)
    return unravel(jax.lax.psum(flat, axis_name))


def sum_across(summed: ClippedSum, axis_name: Hashable | None) -> ClippedSum:
    if axis_name is None:
        return summed
    if not varying_axes(jax.lax.axis_index(axis_name)) <= varying_axes(summed.total):
        raise ValueError(
            f"These gradients are the same on every device of {axis_name!r}: jax.grad has summed them across devices, "
            f"before clipping. Differentiate with respect to jax.lax.pcast(params, {axis_name!r}, to='varying')."
        )
    return ClippedSum(psum_once(summed.total, axis_name), summed.slots * jax.lax.axis_size(axis_name), summed.clip_norm)


def check_noise_is_not_shared(total: PyTree, key: jax.Array) -> None:
    if axes := varying_axes(total) - varying_axes(key):
        raise ValueError(
            f"The gradients differ across the devices of {sorted(map(str, axes))}, which would all add the same noise. "
            "Pass that axis as axis_name=, so that the noise is added once, after the sum."
        )


def varying_axes(tree: PyTree) -> frozenset:
    """Empty outside `shard_map`, and under `check_vma=False`, where `jax.grad` sums nothing across devices."""
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))

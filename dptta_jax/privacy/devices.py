"""The transforms on several devices: one sum and one key for all of them, and the mistakes that would break that."""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec

from dptta_jax.privacy.clipping import ClippedSum, PyTree
from dptta_jax.privacy.entropy import through_host

Axes = tuple[Hashable, ...]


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
    total, slots = psum_once(summed.total, axis_name), summed.slots * jax.lax.axis_size(axis_name)
    return ClippedSum(total, slots, summed.clip_norm)


def one_release(
    total: PyTree, scale: PyTree, key: jax.Array, axis_name: Hashable | None, fresh: bool
) -> tuple[PyTree, jax.Array]:
    """The sum and the key, such that devices which hold the same sum add the same noise, and no others do.

    With two keys for one sum there would be two releases. With one key for two sums their difference has no noise.
    Nor may one key meet two values of `scale`, which is all else that the release depends on.
    """
    named = () if axis_name is None else axis_name if isinstance(axis_name, tuple) else (axis_name,)
    others = [axis for axis in jax.sharding.get_abstract_mesh().manual_axes if axis not in named]
    # Under pmap and check_vma=False, JAX does not say what differs between devices.
    unknown = tuple(a for a in others if jax.lax.axis_size(a) > 1 and not varying_axes(jax.lax.axis_index(a)))
    if axes := (varying_axes((total, scale)) - varying_axes(key)) or (() if named else unknown):
        raise ValueError(
            f"The devices of {sorted(map(str, axes))} would each add the same noise to gradients of their own. "
            "Pass that axis as axis_name=, so that the noise is added once, after the sum."
        )
    if unknown:
        total = _replicated_or_nan(total, unknown)
    shared = (*named, *(axis for axis in others if axis not in varying_axes(key)))
    return total, _shared_key(key, (total, scale), shared, fresh)


def varying_axes(tree: PyTree) -> frozenset:
    """Empty outside `shard_map`, and under `check_vma=False`, where `jax.grad` sums nothing across devices."""
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))


def varying_like(tree: PyTree, other: PyTree) -> PyTree:
    """`tree`, marked as differing between devices wherever `other` does."""
    axes = varying_axes(other)
    return jax.tree.map(lambda leaf: jax.lax.pcast(leaf, tuple(axes - varying_axes(leaf)), to="varying"), tree)


def _replicated_or_nan(total: PyTree, axes: Axes) -> PyTree:
    flat, unravel = ravel_pytree(total)
    first = _of_first_device(flat, axes)
    same = jax.lax.pmax(jnp.abs(flat - first).max(), axes) <= 1e-2 * jnp.abs(first).max()  # up to rounding
    return unravel(jnp.where(same, first, jnp.nan))


@functools.partial(jax.jit, static_argnums=(2, 3), keep_unused=True)
def _shared_key(key: jax.Array, beside: PyTree, axes: Axes, fresh: bool) -> jax.Array:
    """The key of the first device of `axes`, and of all axes that XLA partitions.

    JAX takes each host's word that a replicated input is the same everywhere, so this agrees inside the program.
    Hosts that compute apart thus never wait for each other. Outside `jit`, `beside` brings in the devices that hold it.
    """
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(beside))]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    automatic = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)

    is_nan = jnp.array([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(beside)]).any()

    def own(key: jax.Array, is_nan: jax.Array) -> jax.Array:
        return through_host(key, fresh, is_nan) if fresh else key

    def agree(key: jax.Array, is_nan: jax.Array) -> jax.Array:
        return _of_first_device(own(key, is_nan), automatic)

    # Outside `shard_map` a callback runs on a program's first device alone. Inside, every axis must be manual.
    hosts_may_differ = not fresh and jax.process_count() > 1
    if automatic and (mesh.manual_axes or hosts_may_differ):
        whole = PartitionSpec()
        key = jax.shard_map(agree, mesh=mesh, in_specs=whole, out_specs=whole, axis_names=set(automatic))(key, is_nan)
    elif mesh.empty and hosts_may_differ:  # a mesh may still be in `jit`'s own arguments
        key = through_host(key, fresh, is_nan)
    else:
        key = own(key, is_nan)
    return _of_first_device(key, axes)


def _of_first_device(value: jax.Array, axes: Axes) -> jax.Array:
    return jax.lax.psum(jnp.where(jax.lax.axis_index(axes) == 0, value, 0), axes) if axes else value

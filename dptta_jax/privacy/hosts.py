"""One key for all the hosts that share a computation. Each key would make a release of its own, and they add up.

JAX takes each host's word that a replicated input is the same everywhere. So every update takes the first device's
key, inside its own program: hosts that compute apart never wait for each other.
"""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec

from dptta_jax.privacy.clipping import PyTree
from dptta_jax.privacy.devices import varying_axes


def agree_at_init(key: jax.Array, params: PyTree, axis_name: Hashable | None) -> jax.Array:
    """As far as `init` can tell who shares the run, so that the state can be saved or placed as a replicated one."""
    if isinstance(key, jax.core.Tracer) or jax.process_count() == 1:
        try:
            return key if axis_name is None else _of_first_device(key, axis_name)
        except NameError:  # `init` runs outside the shard_map
            return key
    placed = [leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array) and leaf.committed]
    if spanning := [leaf for leaf in placed if not leaf.is_fully_addressable]:
        return _across_program(key, spanning[0])
    if axis_name is not None and not placed:
        return jnp.asarray(multihost_utils.broadcast_one_to_all(key))
    return key


def agree_at_update(key: jax.Array, total: PyTree, axis_name: Hashable | None) -> jax.Array:
    if jax.process_count() == 1:
        return key
    if axis_name is not None:
        key = _of_first_device(key, axis_name)
    # Under check_vma=False nothing is known to vary, and the other axes may hold runs with keys of their own.
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if replicated := varying_axes([jax.lax.axis_index(axis) for axis in manual]) - varying_axes(key):
        key = _of_first_device(key, tuple(axis for axis in manual if axis in replicated))
    return _across_program(key, total)


def _of_first_device(key: jax.Array, axis_name: Hashable) -> jax.Array:
    return jax.lax.psum(jnp.where(jax.lax.axis_index(axis_name) == 0, key, 0), axis_name)


@functools.partial(jax.jit, keep_unused=True)
def _across_program(key: jax.Array, beside: PyTree) -> jax.Array:
    """Over the axes that XLA partitions. Outside `jit`, `beside` brings in the devices that hold it."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(beside))]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None:  # it may still be in `jit`'s own arguments. A callback runs on a program's first device alone
        shape = jax.ShapeDtypeStruct(key.shape, key.dtype)
        return jax.pure_callback(lambda same: same, shape, key, vmap_method="expand_dims")
    if not (axes := tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)):
        return key
    first, whole = functools.partial(_of_first_device, axis_name=axes), PartitionSpec()
    return jax.shard_map(first, mesh=mesh, in_specs=whole, out_specs=whole, axis_names=set(axes))(key)

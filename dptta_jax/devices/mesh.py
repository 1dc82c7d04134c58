"""The (trial, data) mesh of devices, and moving arrays on and off it."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dptta_jax.trees import PyTree

TRIAL_AXIS, DATA_AXIS = "trial", "data"
REPLICATED, BY_TRIAL, BY_IMAGE = PartitionSpec(), PartitionSpec(TRIAL_AXIS), PartitionSpec(DATA_AXIS)


def mesh_for(cohort_sizes: Sequence[int], batch_size: int, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """The mesh that leaves the least work on each device; of equal ones, that with the least to sum across devices."""
    devices = devices or jax.devices()

    def images_on_a_device(rows: int) -> int:
        return sum(math.ceil(size / rows) for size in cohort_sizes) * math.ceil(batch_size * rows / len(devices))

    rows = min((n for n in range(len(devices), 0, -1) if len(devices) % n == 0), key=images_on_a_device)
    # Neighbouring devices take the same images for different trials, so that a host decodes as few as it can.
    return Mesh(np.array(devices).reshape(-1, rows).T, (TRIAL_AXIS, DATA_AXIS))


def round_up(count: int, mesh: Mesh, axis: str) -> int:
    return math.ceil(count / mesh.shape[axis]) * mesh.shape[axis]


def local_slots(mesh: Mesh, slots: int) -> np.ndarray:
    """Which of a batch's slots this host's devices read."""
    needed = np.zeros(slots, bool)
    for index in NamedSharding(mesh, BY_IMAGE).addressable_devices_indices_map((slots,)).values():
        needed[index] = True
    return needed


def place(tree: PyTree, mesh: Mesh, spec: PartitionSpec) -> PyTree:
    """Host arrays as global ones. Each host reads only its own devices' parts."""
    sharding = NamedSharding(mesh, spec)
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, lambda index: x[index]), tree)


def fetch(tree: PyTree) -> PyTree:
    """Global arrays as NumPy copies, on every host. All hosts must call it together."""
    if all(leaf.is_fully_addressable for leaf in jax.tree.leaves(tree)):
        # On a CPU a view would pin a buffer that the next step wants to reuse.
        return jax.tree.map(np.array, tree)
    return multihost_utils.process_allgather(tree, tiled=True)

"""Compiles a function of a batch for a mesh, and puts batches on it."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from dptta_jax.devices.mesh import BY_IMAGE, DATA_AXIS, REPLICATED, place, round_up
from dptta_jax.devices.microbatch import map_in_slices
from dptta_jax.trees import PyTree

# Both are experimental, and another XLA may not know them.
_CPU_OPTIONS = {
    # The kernel library gets the matmuls alone: its reductions are slower than the compiler's own.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_use_fusion_emitters": False,  # the older ones compile a convolutional network in two thirds of the time
}


class Batch(NamedTuple):
    images: PyTree
    weight: PyTree  # 0 for padding and unreadable images; in a private sum, 1/k for each of k copies of a picture
    numbers: PyTree = None  # that give the images their random keys, in place of their slots

    @property
    def real(self) -> PyTree:
        return self.weight > 0


def compile_predict(answer: Callable[..., PyTree], microbatch: int, mesh: Mesh) -> Callable[..., PyTree]:
    """`predict(given, images)` from `answer(given, image)`, with no step."""

    def predict(given: PyTree, images: jax.Array) -> PyTree:
        return map_in_slices(functools.partial(answer, given), (images,), microbatch)

    return compile_sharded(predict, mesh, (REPLICATED, BY_IMAGE), BY_IMAGE)


def compile_sharded(
    function: Callable[..., PyTree], mesh: Mesh, inputs: PyTree, outputs: PyTree, **options: Any
) -> Any:
    # With the check on, jax.grad sums different images' gradients across devices.
    sharded = jax.shard_map(
        collector_paused()(function), mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False
    )
    shardings = jax.tree.map(functools.partial(NamedSharding, mesh), outputs)
    flags = compiler_options(mesh.devices.flat[0].platform)
    return jax.jit(sharded, out_shardings=shardings, compiler_options=flags, **options)


def put_batch(images: np.ndarray, weight: np.ndarray, mesh: Mesh) -> Batch:
    """Starts a batch on its way to the devices, padded to a multiple of their count. Flags serve as weights."""
    if padding := round_up(len(weight), mesh, DATA_AXIS) - len(weight):
        images, weight = (np.concatenate([x, np.zeros((padding, *x.shape[1:]), x.dtype)]) for x in (images, weight))
    return place(Batch(images, weight.astype(np.float32)), mesh, BY_IMAGE)


@functools.cache
def compiler_options(platform: str) -> dict[str, Any] | None:
    known = {}
    for name, value in _CPU_OPTIONS.items() if platform == "cpu" else ():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
            known[name] = value
    return known or None


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Importing and tracing make millions of objects that last, and Python would look through them again and again."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()

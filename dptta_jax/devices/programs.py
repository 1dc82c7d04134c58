"""Compiles a function of a batch for a mesh, and puts batches on it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from dptta_jax.devices.mesh import BY_IMAGE, DATA_AXIS, REPLICATED, place, round_up
from dptta_jax.devices.microbatch import map_in_slices
from dptta_jax.trees import PyTree


class Batch(NamedTuple):
    images: PyTree
    real: PyTree  # False for padding and unreadable images


def compile_predict(logits_of: Callable[..., jax.Array], microbatch: int, mesh: Mesh) -> Callable[..., jax.Array]:
    """`predict(given, images)` from `logits_of(given, image)`, with no step."""

    def predict(given: PyTree, images: jax.Array) -> jax.Array:
        return map_in_slices(functools.partial(logits_of, given), (images,), microbatch)

    return compile_sharded(predict, mesh, (REPLICATED, BY_IMAGE), BY_IMAGE)


def compile_sharded(
    function: Callable[..., PyTree], mesh: Mesh, inputs: PyTree, outputs: PyTree, **options: Any
) -> Any:
    # With the check on, jax.grad sums different images' gradients across devices.
    sharded = jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
    shardings = jax.tree.map(functools.partial(NamedSharding, mesh), outputs)
    flags = compiler_options(mesh.devices.flat[0].platform)
    return jax.jit(sharded, out_shardings=shardings, compiler_options=flags, **options)


def put_batch(images: np.ndarray, real: np.ndarray, mesh: Mesh) -> Batch:
    """Starts a batch on its way to the devices, padded to a multiple of their count."""
    if padding := round_up(len(real), mesh, DATA_AXIS) - len(real):
        images, real = (np.concatenate([x, np.zeros((padding, *x.shape[1:]), x.dtype)]) for x in (images, real))
    return place(Batch(images, real), mesh, BY_IMAGE)


@functools.cache
def compiler_options(platform: str) -> dict[str, str] | None:
    """Gives XLA's CPU kernel library the matmuls alone: its reductions are slower than the compiler's own."""
    if platform != "cpu":
        return None
    options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:  # the option is experimental, and another XLA may not know it
        return None
    return options

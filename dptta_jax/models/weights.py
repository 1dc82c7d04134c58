"""Reads a checkpoint's tensors into a model's parameters, and refuses any that do not fit."""

import functools
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.errors import UserError, listed, printable
from dptta_jax.inputs import InputSpec
from dptta_jax.models.architectures.interface import Spec
from dptta_jax.models.layout import Layout
from dptta_jax.models.shards import Shards, opened
from dptta_jax.trees import PyTree, map_named, named_leaves


def parameter_shapes(layout: Layout) -> PyTree:
    return _shapes(layout.spec, layout.inputs.shape)


@functools.lru_cache(maxsize=16)
def _shapes(spec: Spec, image_shape: tuple[int, ...]) -> PyTree:
    key, images = jax.ShapeDtypeStruct((2,), jnp.uint32), jax.ShapeDtypeStruct((1, *image_shape), jnp.float32)
    return jax.eval_shape(spec.build(jnp.float32).init, key, images)["params"]


def read_weights(shards: Shards, layout: Layout, wanted: InputSpec, dtype: Any) -> PyTree:
    """The parameters for images of the `wanted` size. Only the matmuls between stem and head are kept in `dtype`."""
    spec, shapes, files = layout.spec, parameter_shapes(layout), shards.keys()
    expected = named_leaves(shapes)
    _check_names(shards.folder, layout, set(files), {key for name in expected for key in layout.stored_as(name)})

    def read(name: str, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        keys = layout.stored_as(name)
        shape = spec.parts(name, np.broadcast_to(0, leaf.shape), len(keys))[0].shape
        parts = [_tensor(files[key], key, shape) for key in keys]
        parameter = parts[0] if len(parts) == 1 else spec.joined(name, parts)
        if wanted.shape != layout.inputs.shape:
            parameter = spec.resized(name, parameter, layout.inputs, wanted)
        is_matmul = name.endswith("weight") and len(shape) > 1 and parameter.size > shape[-1]
        at_an_end = name == spec.stem or name.startswith((f"{spec.head}.", "head."))
        return _aligned(parameter, dtype if is_matmul and not at_an_end else np.float32)

    return map_named(read, shapes)


def _check_names(folder: Path, layout: Layout, found: set[str], expected: set[str]) -> None:
    if found.isdisjoint(layout.stored_as(f"{layout.spec.head}.weight")) and len(found) > len(expected) / 2:
        raise UserError(
            f"The model in {folder} has no classification head ({layout.stored_as(f'{layout.spec.head}.weight')[0]}). "
            "Use one that is fine-tuned to classify, saved together with its config."
        )
    used = {key for key in found if not (layout.unused and re.search(rf"\.({layout.unused})$", key))}
    faults = [f"{kind}: {printable(listed(sorted(names), 4))}" for kind, names in
              (("missing", expected - found), ("unknown", used - expected)) if names]  # fmt: skip
    if faults:
        raise UserError(
            f"The tensors in {folder} do not fit its config.json ({'; '.join(faults)}). "
            "Use an image classifier, with its head, saved together with its config."
        )


def _tensor(path: Path, key: str, shape: tuple[int, ...]) -> np.ndarray:
    with opened(path) as file:
        tensor = file.get_tensor(key)
    if tensor.shape != shape:
        raise UserError(f"{key} in {path} has shape {tensor.shape}, but config.json implies {shape}. Mend the config.")
    if not jnp.issubdtype(tensor.dtype, jnp.floating) or not np.isfinite(tensor).all():
        raise UserError(f"{key} in {path} is quantised or not finite. Use a sound float32, float16 or bfloat16 model.")
    if key.endswith("running_var") and (tensor < 0).any():
        raise UserError(f"{key} in {path} has a negative variance. Save or download the checkpoint again.")
    return tensor


def _aligned(tensor: np.ndarray, dtype: Any) -> np.ndarray:
    """A copy on a 64-byte boundary, which all of JAX's CPU devices can share without another."""
    size = tensor.size * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    copy = memory[start : start + size].view(dtype).reshape(tensor.shape)
    np.copyto(copy, tensor, casting="unsafe")
    return copy

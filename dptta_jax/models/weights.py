"""Reads a checkpoint's tensors into a model's parameters, and refuses any that do not fit."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.errors import UserError, listed, printable
from dptta_jax.inputs import InputSpec
from dptta_jax.models.architectures.interface import Spec
from dptta_jax.models.layout import Layout
from dptta_jax.models.torch_files import Tensor
from dptta_jax.trees import PyTree, map_named, named_leaves


def parameter_shapes(layout: Layout) -> PyTree:
    return _shapes(layout.spec, layout.inputs.shape)


@functools.lru_cache(maxsize=16)
def _shapes(spec: Spec, image_shape: tuple[int, ...]) -> PyTree:
    key, images = jax.ShapeDtypeStruct((2,), jnp.uint32), jax.ShapeDtypeStruct((1, *image_shape), jnp.float32)
    return jax.eval_shape(spec.build(jnp.float32).init, key, images)["params"]


def read_weights(where: str, tensors: Mapping[str, Tensor], layout: Layout, wanted: InputSpec, dtype: Any) -> PyTree:
    """The parameters for images of the `wanted` size. Only the matmuls between stem and head are kept in `dtype`."""
    spec, shapes = layout.spec, parameter_shapes(layout)
    _check_names(where, layout, {key for name in named_leaves(shapes) for key in layout.stored_as(name)})

    def read(name: str, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        keys = layout.stored_as(name)
        shape = spec.parts(name, np.broadcast_to(0, leaf.shape), len(keys))[0].shape
        parts = [_checked(tensors[key], key, shape, layout.network) for key in keys]
        parameter = parts[0] if len(parts) == 1 else spec.joined(name, parts)
        if wanted.shape != layout.inputs.shape:
            parameter = spec.resized(name, parameter, layout.inputs, wanted)
        is_matmul = name.endswith("weight") and len(shape) > 1 and parameter.size > shape[-1]
        at_an_end = name == spec.stem or name.startswith((f"{spec.head}.", "head."))
        return _aligned(parameter, dtype if is_matmul and not at_an_end else np.float32)

    return map_named(read, shapes)


def _check_names(where: str, layout: Layout, expected: set[str]) -> None:
    found, head = set(layout.keys.values()), layout.stored_as(f"{layout.spec.head}.weight")[0]
    missing, unknown = expected - found, found - expected
    if head in missing and len(missing) <= 4:
        root = re.split(r"[._]", layout.spec.head)[0]
        if layers := sorted(key for key in unknown if root in key or "classifier" in key):
            raise UserError(
                f"The head of {where} is not one linear layer: it has {printable(listed(layers, 4))}. "
                "Only dropout may go with that layer. For another head, give an Adapter your own JAX model."
            )
        raise UserError(
            f"The model {where} has no classification head ({head}). Use one that is fine-tuned to classify."
        )
    faults = [f"{kind}: {printable(listed(sorted(names), 4))}" for kind, names in
              (("missing", missing), ("unknown", unknown)) if names]  # fmt: skip
    if faults:
        raise UserError(
            f"The tensors of {where} do not fit {layout.network} ({'; '.join(faults)}). "
            "Check which architecture it is, and that none of its layers was changed."
        )


def _checked(stored: Tensor, key: str, shape: tuple[int, ...], network: str) -> np.ndarray:
    if stored.shape != shape:
        raise UserError(
            f"{key} in {stored.path} has shape {stored.shape}, but {network} implies {shape}. Check which it is."
        )
    tensor, path = stored.read(), stored.path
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

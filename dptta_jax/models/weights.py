"""Reads a checkpoint's tensors into a model's parameters, and refuses any that do not fit."""

import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from PIL import Image

from dptta_jax.errors import UserError, first_line, listed
from dptta_jax.models.layout import Layout
from dptta_jax.models.vit import ViTSpec
from dptta_jax.trees import PyTree, map_named, named_leaves


def parameter_shapes(layout: Layout) -> PyTree:
    images = jax.ShapeDtypeStruct((1, *layout.inputs.shape), jnp.float32)
    return jax.eval_shape(layout.spec.build().init, jax.ShapeDtypeStruct((2,), jnp.uint32), images)["params"]


def read_weights(path: Path, stored: Layout, wanted: Layout, dtype: Any) -> PyTree:
    """The parameters of `wanted`, which is `stored` at the same or another input size."""
    shapes = parameter_shapes(stored)
    try:
        with safetensors.safe_open(path, framework="np") as file:
            _check_names(
                path, set(file.keys()), {key for name in named_leaves(shapes) for key in stored.stored_as(name)}
            )

            def read(name: str, expected: jax.ShapeDtypeStruct) -> np.ndarray:
                keys = stored.stored_as(name)
                parts = [_checked(path, key, file.get_tensor(key), expected.shape, len(keys)) for key in keys]
                if name == "pos_embed" and wanted.inputs != stored.inputs:
                    parts = [_resized_positions(parts[0].astype(np.float32), stored, wanted)]
                is_matmul = name.endswith("weight") and len(expected.shape) > 1 and not name.startswith("head.")
                return _joined(parts, dtype if is_matmul else np.float32)

            return map_named(read, shapes)
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Save or download the checkpoint again.") from error


def _check_names(path: Path, found: set[str], expected: set[str]) -> None:
    faults = [f"{kind}: {listed(sorted(names), 4)}" for kind, names in
              (("missing", expected - found), ("unknown", found - expected)) if names]  # fmt: skip
    if faults:
        raise UserError(
            f"The tensors of {path} do not fit its config.json ({'; '.join(faults)}). "
            "Use an image classifier, with its head, saved together with its config."
        )


def _checked(path: Path, key: str, tensor: np.ndarray, whole: tuple[int, ...], parts: int) -> np.ndarray:
    expected = (whole[0] // parts, *whole[1:])
    if tensor.shape != expected:
        raise UserError(
            f"{key} in {path} has shape {tensor.shape}, but config.json implies {expected}. Mend the config."
        )
    if not jnp.issubdtype(tensor.dtype, jnp.floating) or not np.isfinite(tensor).all():
        raise UserError(f"{key} in {path} is quantised or not finite. Use a sound float32, float16 or bfloat16 model.")
    return tensor


def _joined(parts: list[np.ndarray], dtype: Any) -> np.ndarray:
    """One array on a 64-byte boundary, which all of JAX's CPU devices can share without a copy."""
    shape = (sum(len(part) for part in parts), *parts[0].shape[1:])
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return np.concatenate(parts, out=memory[start : start + size].view(dtype).reshape(shape), casting="unsafe")


def _resized_positions(positions: np.ndarray, stored: Layout, wanted: Layout) -> np.ndarray:
    """Antialiased bicubic interpolation over the grid of patches, as timm does it."""
    assert isinstance(stored.spec, ViTSpec)
    patch = stored.spec.patch_size
    rows, columns = stored.inputs.height // patch, stored.inputs.width // patch
    prefix, grid = np.split(positions[0], [positions.shape[1] - rows * columns])
    size = (wanted.inputs.width // patch, wanted.inputs.height // patch)
    planes = [Image.fromarray(plane.reshape(rows, columns)).resize(size, Image.Resampling.BICUBIC) for plane in grid.T]
    return np.concatenate([prefix, np.stack([np.asarray(plane).ravel() for plane in planes], axis=1)])[None]

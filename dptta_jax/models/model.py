"""A loaded classifier."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.errors import UserError, first_line
from dptta_jax.models.attention import fused_attention_works
from dptta_jax.models.hub import CONFIG, PREPROCESSOR, WEIGHTS, checkpoint_folder, read_json
from dptta_jax.models.layers import ACTIVATIONS
from dptta_jax.models.layout import Layout
from dptta_jax.models.timm_layout import timm_layout
from dptta_jax.models.transformers_layout import transformers_layout
from dptta_jax.models.vit import ViTSpec
from dptta_jax.models.weights import read_weights
from dptta_jax.trees import PyTree, named_leaves

MAX_IMAGE_SIZE = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    layout: Layout
    params: PyTree = dataclasses.field(repr=False)
    dtype: str
    weights_file: Path
    sha256: str

    @property
    def config_sha256(self) -> str:
        """Of the architecture, the preprocessing and the label names."""
        return hashlib.sha256(json.dumps(self.layout.files, sort_keys=True).encode()).hexdigest()

    def predictor(self, classes: Sequence[int] | None = None) -> Callable[[PyTree, jax.Array], jax.Array]:
        """`predict(params, images)` for pixels from 0 to 255, giving the logits of `classes` (default: all)."""
        return functools.partial(_predict, self.layout, self.dtype, classes)

    def norm_names(self, adapts: Callable[[float], bool]) -> list[str]:
        """The scale and bias of each LayerNorm whose depth `adapts` accepts."""
        leaves = named_leaves(self.params)
        scales = [name for name, leaf in leaves.items() if name.endswith(".weight") and leaf.ndim == 1]
        layers = [name.removesuffix(".weight") for name in scales if adapts(self.layout.spec.depth_of(name))]
        return [f"{layer}.{tensor}" for layer in layers for tensor in ("weight", "bias")]


def _predict(layout: Layout, dtype: str, classes: Sequence[int] | None, params: PyTree, images: jax.Array) -> jax.Array:
    mean, std = np.array(layout.inputs.mean, np.float32), np.array(layout.inputs.std, np.float32)
    logits: PyTree = layout.spec.build(dtype).apply({"params": params}, (images.astype(jnp.float32) / 255 - mean) / std)
    return logits if classes is None else logits[:, np.asarray(classes)]


def load_model(name: str, dtype: str = "float32", image_size: int | None = None) -> Model:
    """Loads `demo`, a folder or a hub id. Another `image_size` interpolates the position embedding."""
    stored, wanted = load_layout(name), load_layout(name, image_size)  # refuses a model before its weights download
    path = checkpoint_folder(name, WEIGHTS) / WEIGHTS
    if not path.is_file():
        raise UserError(
            f"The model {name} has no {WEIGHTS}. Save it as one safetensors file: with timm's "
            "save_for_hf(..., safe_serialization=True), or transformers' save_pretrained."
        )
    params = read_weights(path, stored, wanted, jnp.dtype(dtype))
    return Model(_for_this_backend(wanted, dtype), params, dtype, path, sha256_of(path))


def load_layout(name: str, image_size: int | None = None) -> Layout:
    folder = checkpoint_folder(name)
    config = read_json(folder / CONFIG)
    try:
        if "architecture" in config:
            layout = timm_layout(config, image_size)
        elif "model_type" in config:
            preprocessor = checkpoint_folder(name, PREPROCESSOR) / PREPROCESSOR
            layout = transformers_layout(config, read_json(preprocessor) if preprocessor.exists() else None, image_size)
        else:
            raise UserError(
                f"{folder / CONFIG} is from neither timm nor transformers. Save the model with one of them."
            )
        _check(name, layout, image_size)
    except (KeyError, TypeError, IndexError, AttributeError) as error:
        raise UserError(
            f"{folder / CONFIG} has a missing or malformed setting ({first_line(error)}). Save the model again."
        ) from error
    return layout


def _for_this_backend(layout: Layout, dtype: str) -> Layout:
    spec, inputs = layout.spec, layout.inputs
    if not isinstance(spec, ViTSpec):
        return layout
    tokens = (inputs.height // spec.patch_size) * (inputs.width // spec.patch_size) + spec.class_token
    fused = fused_attention_works(tokens, spec.heads, spec.width // spec.heads, dtype)
    return dataclasses.replace(layout, spec=dataclasses.replace(spec, fused_attention=fused))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _check(name: str, layout: Layout, image_size: int | None) -> None:
    spec = layout.spec
    if spec.num_classes < 2:
        raise UserError(
            f"The model {name} has no classification head. Use one that is fine-tuned on 2 classes or more."
        )
    if layout.label_names and len(layout.label_names) != spec.num_classes:
        raise UserError(
            f"{name} has {spec.num_classes} classes but {len(layout.label_names)} label names. Mend {CONFIG}."
        )
    if len(layout.inputs.mean) not in (1, 3):
        raise UserError(f"The model {name} takes {len(layout.inputs.mean)} channels. Only 1 and 3 are supported.")
    if isinstance(spec, ViTSpec) and spec.activation not in ACTIVATIONS:
        raise UserError(f"The activation {spec.activation} is not supported. These are: {', '.join(ACTIVATIONS)}.")
    if isinstance(spec, ViTSpec) and spec.width % spec.heads:
        raise UserError(f"{name} has a width of {spec.width}, which {spec.heads} heads do not divide. Mend {CONFIG}.")
    unit = spec.patch_size if isinstance(spec, ViTSpec) else 32
    if image_size and (image_size % unit or image_size > MAX_IMAGE_SIZE):
        raise UserError(f"image_size must be a multiple of {unit} up to {MAX_IMAGE_SIZE} for {name}, not {image_size}.")

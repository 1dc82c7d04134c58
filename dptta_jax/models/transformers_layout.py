"""Reads transformers' `config.json` and `preprocessor_config.json`, and knows its names for a ViT's tensors."""

import re
from typing import Any

from dptta_jax.errors import UserError
from dptta_jax.inputs import InputSpec
from dptta_jax.models.hub import CONFIG, PREPROCESSOR
from dptta_jax.models.layout import Layout, pair, refuse_architecture
from dptta_jax.models.vit import ViTSpec

_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh", "swish": "silu"}
_PIL_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_OUTSIDE_BLOCKS = {
    "cls_token": "vit.embeddings.cls_token",
    "pos_embed": "vit.embeddings.position_embeddings",
    "patch_embed.proj": "vit.embeddings.patch_embeddings.projection",
    "norm": "vit.layernorm",
    "head": "classifier",
}
_IN_A_BLOCK = {
    "norm1": ("layernorm_before",),
    "norm2": ("layernorm_after",),
    "attn.qkv": ("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    "attn.proj": ("attention.output.dense",),
    "mlp.fc1": ("intermediate.dense",),
    "mlp.fc2": ("output.dense",),
}


def transformers_layout(config: dict[str, Any], preprocessor: dict[str, Any] | None, image_size: int | None) -> Layout:
    if config["model_type"] != "vit":
        refuse_architecture(f"{config['model_type']} (in transformers' layout)")
    labels = config.get("id2label") or {str(index): f"LABEL_{index}" for index in range(config.get("num_labels", 2))}
    activation = config.get("hidden_act", "gelu")
    spec = ViTSpec(
        len(labels),
        patch_size=config.get("patch_size", 16),
        width=config.get("hidden_size", 768),
        depth=config.get("num_hidden_layers", 12),
        heads=config.get("num_attention_heads", 12),
        hidden=config.get("intermediate_size", 3072),
        eps=config.get("layer_norm_eps", 1e-12),
        activation=_ACTIVATIONS.get(activation, activation),
        qkv_bias=config.get("qkv_bias", True),
    )
    notes = (f"The model has no {PREPROCESSOR}: taking mean 0.5 and std 0.5.",) if preprocessor is None else ()
    size = pair(image_size or config.get("image_size", 224))
    inputs = _inputs(preprocessor or {}, size, config.get("num_channels", 3))
    files = {CONFIG: config | ({"image_size": image_size} if image_size else {})}
    if preprocessor is not None:
        files[PREPROCESSOR] = preprocessor | (_resized(preprocessor, inputs) if image_size else {})
    return Layout(spec, inputs, tuple(labels[str(index)] for index in range(len(labels))), _stored_as, files, notes)


def _inputs(preprocessor: dict[str, Any], size: tuple[int, int], channels: int) -> InputSpec:
    if not preprocessor.get("do_rescale", True) or abs(preprocessor.get("rescale_factor", 1 / 255) * 255 - 1) > 1e-6:
        raise UserError(f"The model's {PREPROCESSOR} does not scale pixels by 1/255, which is not supported.")

    def per_channel(key: str, if_not_normalised: float) -> tuple[float, ...]:
        value = preprocessor.get(key, 0.5) if preprocessor.get("do_normalize", True) else if_not_normalised
        return tuple(value) if isinstance(value, list) else (value,) * channels

    def side(setting: Any) -> int:
        return setting if isinstance(setting, int) else setting.get("height") or setting["shortest_edge"]

    resize = preprocessor.get("size", size[0])
    return InputSpec(
        *size,
        mean=per_channel("image_mean", 0.0),
        std=per_channel("image_std", 1.0),
        interpolation=_PIL_FILTERS[preprocessor.get("resample", 2)],
        crop_fraction=side(preprocessor["crop_size"]) / side(resize) if preprocessor.get("do_center_crop") else 1.0,
        squash=isinstance(resize, int) or not resize.get("shortest_edge"),
    )


def _resized(preprocessor: dict[str, Any], inputs: InputSpec) -> dict[str, Any]:
    side = int(inputs.height / inputs.crop_fraction)
    size = {"size": {"height": side, "width": side} if inputs.squash else {"shortest_edge": side}}
    crop = {"crop_size": {"height": inputs.height, "width": inputs.width}}
    return size | (crop if preprocessor.get("do_center_crop") else {})


def _stored_as(name: str) -> tuple[str, ...]:
    if block := re.fullmatch(r"blocks\.(\d+)\.(.+)\.(weight|bias)", name):
        return tuple(f"vit.encoder.layer.{block[1]}.{part}.{block[3]}" for part in _IN_A_BLOCK[block[2]])
    layer, _, tensor = name.rpartition(".")
    return (f"{_OUTSIDE_BLOCKS[layer]}.{tensor}" if layer else _OUTSIDE_BLOCKS[name],)

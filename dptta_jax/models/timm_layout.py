"""Reads timm's `config.json`."""

import copy
import re
from typing import Any

from dptta_jax.errors import UserError, listed
from dptta_jax.inputs import InputSpec
from dptta_jax.models.convnext import ConvNeXtSpec
from dptta_jax.models.hub import CONFIG
from dptta_jax.models.layout import Layout, pair, refuse_architecture
from dptta_jax.models.vit import ViTSpec

_VITS = {  # width, depth, heads
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "medium": (512, 12, 8),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "huge": (1280, 32, 16),
}
_CONVNEXTS = {  # blocks in the third stage, width of the first
    "tiny": (9, 96),
    "small": (27, 96),
    "base": (27, 128),
    "large": (27, 192),
    "xlarge": (27, 256),
}
_TRAINING_ONLY = re.compile(r".*drop.*_rate|weight_init|fix_init|head_init_scale|dynamic_img_size")


def timm_layout(config: dict[str, Any], image_size: int | None) -> Layout:
    name, preprocessing = config["architecture"], config.get("pretrained_cfg", config)
    args = {key: value for key, value in config.get("model_args", {}).items() if not _TRAINING_ONLY.fullmatch(key)}
    num_classes = args.pop("num_classes", config.get("num_classes", preprocessing.get("num_classes")))
    args.pop("in_chans", None)  # the mean has a value for each channel
    size = pair(args.pop("img_size", preprocessing["input_size"]))
    pool = args.pop("global_pool", config.get("global_pool"))
    spec: ViTSpec | ConvNeXtSpec
    if found := re.fullmatch(rf"(vit|deit|deit3)_({'|'.join(_VITS)})_patch(\d+)_\d+", name):
        spec = _vit(found, args, num_classes, pool or "token")
    elif (found := re.fullmatch(rf"convnext_({'|'.join(_CONVNEXTS)})", name)) and pool in (None, "avg"):
        depth, width = _CONVNEXTS[found[1]]
        widths = args.pop("dims", [width * 2**stage for stage in range(4)])
        spec = ConvNeXtSpec(num_classes, tuple(args.pop("depths", (3, 3, depth, 3))), tuple(widths))
    else:
        refuse_architecture(name)
    if args:
        raise UserError(f"This {name} has model_args that are not supported: {listed(args)}. Use a standard variant.")
    if preprocessing.get("crop_mode", "center") not in ("center", "squash"):
        raise UserError(f"The crop_mode {preprocessing['crop_mode']} is not supported. Use center or squash.")
    if image_size:
        size, config = (image_size, image_size), _resized(config, image_size, isinstance(spec, ViTSpec))
    inputs = InputSpec(
        *size,
        mean=tuple(preprocessing["mean"]),
        std=tuple(preprocessing["std"]),
        interpolation=preprocessing.get("interpolation", "bicubic"),
        crop_fraction=preprocessing.get("crop_pct") or 0.875,
        squash=preprocessing.get("crop_mode") == "squash",
    )
    return Layout(spec, inputs, _label_names(config, num_classes), lambda name: (name,), {CONFIG: config})


def _vit(name: re.Match[str], args: dict[str, Any], num_classes: int, pool: str) -> ViTSpec:
    """Takes the arguments that it understands out of `args`."""
    if pool not in ("token", "avg"):
        raise UserError(f"The global_pool {pool!r} is not supported. Use a ViT with token or avg pooling.")
    deit3 = name[1] == "deit3"
    width, depth, heads = _VITS[name[2]]
    width, fc_norm = args.pop("embed_dim", width), args.pop("fc_norm", None)
    return ViTSpec(
        num_classes,
        patch_size=args.pop("patch_size", int(name[3])),
        width=width,
        depth=args.pop("depth", depth),
        heads=args.pop("num_heads", heads),
        hidden=int(width * args.pop("mlp_ratio", 4)),
        activation=args.pop("act_layer", None) or "gelu",
        qkv_bias=args.pop("qkv_bias", True),
        class_token=args.pop("class_token", True),
        class_token_has_position=not args.pop("no_embed_class", deit3),
        layer_scale=bool(args.pop("init_values", deit3)),
        average_pool=pool == "avg",
        norm_after_pool=pool == "avg" if fc_norm is None else fc_norm,
    )


def _label_names(config: dict[str, Any], num_classes: int) -> tuple[str, ...] | None:
    names = config.get("label_names") or config.get("labels")
    if isinstance(names, dict):
        names = [names.get(str(index), str(index)) for index in range(num_classes)]
    return tuple(map(str, names)) if names else None


def _resized(config: dict[str, Any], size: int, has_fixed_size: bool) -> dict[str, Any]:
    config = copy.deepcopy(config)
    preprocessing = config.get("pretrained_cfg", config)
    preprocessing["input_size"] = [preprocessing["input_size"][0], size, size]
    preprocessing.pop("test_input_size", None)
    if has_fixed_size:
        config.setdefault("model_args", {})["img_size"] = size
    return config

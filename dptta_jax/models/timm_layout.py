"""Reads timm's `config.json`, also as transformers saves it."""

import copy
import re
from typing import Any

from dptta_jax.errors import UserError, listed
from dptta_jax.inputs import InputSpec
from dptta_jax.models.architectures import ARCHITECTURES
from dptta_jax.models.architectures.interface import Architecture
from dptta_jax.models.hub import CONFIG
from dptta_jax.models.layout import CHANNELS, PIL_FILTERS, Layout, per_channel, refuse_architecture
from dptta_jax.models.settings import CROP, LABELS, MEAN, OUTPUTS, SIZE, STD, TEXT, Settings, one_of

_NO_EFFECT = re.compile(r".*drop.*_rate|weight_init|fix_init|head_init_scale|zero_init_last|dynamic_img_size")


def timm_layout(config: Settings, image_size: int | None) -> Layout:
    name, _, tag = config.get("architecture", TEXT).partition(".")
    architecture, found = _find(name)
    if image_size:
        config = Settings(_resized(config.values, image_size, architecture.timm_fixes_size), config.where)
    preprocessing = config.section("pretrained_cfg") if "pretrained_cfg" in config.values else config
    implied = {key: value for key, value in config.values.items() if key in ("num_classes", "global_pool")}
    args = config.section("model_args").over(implied).over({"img_size": preprocessing.get("input_size", SIZE)})
    outputs = (args if "num_classes" in args.values else preprocessing).get("num_classes", OUTPUTS)
    spec, inputs = architecture.from_timm(found, args, outputs), _inputs(preprocessing, args, image_size)
    if unknown := [key for key in args.values if key not in args.read and not _NO_EFFECT.fullmatch(key)]:
        raise UserError(
            f"This {name} has model_args that are not supported: {listed(unknown)}. Use a standard variant."
        )
    names, files = _label_names(config, outputs), {CONFIG: config.values}
    tag = preprocessing.get("tag", TEXT, None) or tag
    return Layout(spec, inputs, names, spec.renames(), architecture.unused, files, tag=tag or None)


def _find(name: str) -> tuple[Architecture, re.Match[str]]:
    for architecture in ARCHITECTURES:
        if found := re.fullmatch(architecture.timm_names, name):
            return architecture, found
    refuse_architecture(name)


def _inputs(preprocessing: Settings, args: Settings, image_size: int | None) -> InputSpec:
    is_grey = preprocessing.get("input_size", SIZE)[:-2] == (1,) or len(preprocessing.get("mean", MEAN)) == 1
    channels = args.get("in_chans", CHANNELS, None) or (1 if is_grey else 3)
    *_, height, width = args.get("img_size", SIZE)
    return InputSpec(
        image_size or height,
        image_size or width,
        mean=per_channel(preprocessing, "mean", MEAN, channels),
        std=per_channel(preprocessing, "std", STD, channels),
        interpolation=preprocessing.get("interpolation", one_of(PIL_FILTERS), "bicubic"),
        crop_fraction=preprocessing.get("crop_pct", CROP, None) or 0.875,
        squash=preprocessing.get("crop_mode", one_of(["center", "squash"]), None) == "squash",
    )


def _label_names(config: Settings, outputs: int) -> tuple[str, ...] | None:
    names = config.get("label_names", LABELS, None) or config.get("labels", LABELS, None)
    if isinstance(names, dict):
        names = [names.get(str(index), index) for index in range(outputs)]
    return tuple(map(str, names)) if names else None


def _resized(config: dict[str, Any], size: int, has_fixed_size: bool) -> dict[str, Any]:
    """Of a config that has been read without fault."""
    config = copy.deepcopy(config)
    preprocessing = config.get("pretrained_cfg", config)
    channels = preprocessing["input_size"][:-2] if isinstance(preprocessing["input_size"], list) else []
    preprocessing["input_size"] = [*channels, size, size]
    preprocessing.pop("test_input_size", None)
    if has_fixed_size:
        config["model_args"] = (config.get("model_args") or {}) | {"img_size": size}
    return config

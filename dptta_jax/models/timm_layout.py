"""Reads timm's `config.json`, also as transformers saves it, and as an export of torchvision's weights has it."""

import copy
import math
import re
from collections.abc import Callable
from typing import Any

from dptta_jax.errors import UserError, listed
from dptta_jax.inputs import InputSpec
from dptta_jax.models.architectures import ARCHITECTURES
from dptta_jax.models.architectures.interface import Architecture, Spec
from dptta_jax.models.hub import CONFIG
from dptta_jax.models.layout import CHANNELS, PIL_FILTERS, Layout, Size, per_channel, refuse_architecture
from dptta_jax.models.settings import CROP, FLAG, LABELS, MEAN, OUTPUTS, SIZE, STD, TEXT, Settings, one_of

_NO_EFFECT = re.compile(
    r".*drop.*_rate|weight_init|fix_init|head_init_scale|zero_init_last|bn_momentum|memory_efficient|exportable|"
    r"scriptable|no_jit"
)
_DEFAULTS: dict[str, Any] = {"output_stride": 32, "aa_layer": None, "block_args": None}
_DEFAULTS |= dict.fromkeys(("features_only", "qk_norm", "pre_norm", "always_partition", "replace_stem_pool"), False)


def timm_layout(config: Settings, size: Size | None) -> Layout:
    name, _, tag = config.get("architecture", TEXT).partition(".")
    architecture, read, found = _find(name, config.get("library", TEXT, None) == "torchvision")
    built_size = _built_size(config, name) if architecture.timm_fixes_size else None
    if size:
        config = Settings(_resized(config.values, size, architecture.timm_fixes_size and not built_size), config.where)
    preprocessing = _preprocessing(config)
    implied = {key: value for key, value in config.values.items() if key in ("num_classes", "global_pool")}
    args = (
        config.section("model_args")
        .over(implied)
        .over({"img_size": built_size or preprocessing.get("input_size", SIZE)})
    )
    outputs = (args if "num_classes" in args.values else preprocessing).get("num_classes", OUTPUTS)
    spec, own_size = read(found, args, outputs), args.get("img_size", SIZE)[-2:]
    if built_size:
        spec, own_size = spec.built_for(*built_size), preprocessing.get("input_size", SIZE)[-2:]
    inputs = _inputs(preprocessing, args, size or own_size)
    args.read.update(
        ["dynamic_img_size", "strict_img_size"], (k for k, v in args.values.items() if _DEFAULTS.get(k, ...) == v)
    )
    if unknown := [key for key in args.values if key not in args.read and not _NO_EFFECT.fullmatch(key)]:
        raise UserError(
            f"This {name} has model_args that are not supported: {listed(unknown)}. Use a standard variant."
        )
    names, files = _label_names(config, outputs), {CONFIG: config.values}
    tag = preprocessing.get("tag", TEXT, None) or tag
    return Layout(spec, inputs, names, spec.renames(), architecture.unused, files, tag=tag or None)


def _find(name: str, is_torchvision: bool) -> tuple[Architecture, Callable[..., Spec], re.Match[str]]:
    for each in ARCHITECTURES:
        if is_torchvision and each.from_torchvision and (found := re.fullmatch(each.torchvision_names or "", name)):
            return each, each.from_torchvision, found
        if found := re.fullmatch(each.timm_names, name):
            return each, each.from_timm, found
    refuse_architecture(name)


def _preprocessing(config: Settings) -> Settings:
    return config.section("pretrained_cfg") if "pretrained_cfg" in config.values else config


def _built_size(config: Settings, name: str) -> Size | None:
    """The size that a model's weights are for, if it takes any size and `input_size` is another."""
    args, usual = config.section("model_args"), re.search(r"\d+$", name.replace("dinov2", "518"))
    if not usual or (args.get("strict_img_size", FLAG, True) and not args.get("dynamic_img_size", FLAG, False)):
        return None
    built = args.get("img_size", SIZE, (int(usual[0]),) * 2)[-2:]
    return built if built != _preprocessing(config).get("input_size", SIZE)[-2:] else None


def _inputs(preprocessing: Settings, args: Settings, size: Size) -> InputSpec:
    is_grey = preprocessing.get("input_size", SIZE)[:-2] == (1,) or len(preprocessing.get("mean", MEAN)) == 1
    channels = args.get("in_chans", CHANNELS, None) or (1 if is_grey else 3)
    return InputSpec(
        *size,
        mean=per_channel(preprocessing, "mean", MEAN, channels),
        std=per_channel(preprocessing, "std", STD, channels),
        interpolation=preprocessing.get("interpolation", one_of(PIL_FILTERS), "bicubic"),
        crop_fraction=preprocessing.get("crop_pct", CROP, None) or 0.875,
        squash=preprocessing.get("crop_mode", one_of(["center", "squash"]), None) == "squash",
    )


def _label_names(config: Settings, outputs: int) -> tuple[str, ...] | None:
    names = config.get("label_names", LABELS, None) or config.get("labels", LABELS, None)
    if not names:  # where a second save puts them. Older versions left the first model's there, whatever the new head
        names = _preprocessing(config).get("label_names", LABELS, None) or ()
        names = names if len(names) == outputs else None
    if isinstance(names, dict):
        names = [names.get(str(index), index) for index in range(outputs)]
    return tuple(map(str, names)) if names else None


def _resized(config: dict[str, Any], size: Size, has_fixed_size: bool) -> dict[str, Any]:
    """Of a config that has been read without fault."""
    config = copy.deepcopy(config)
    preprocessing = config.get("pretrained_cfg", config)
    channels = preprocessing["input_size"][:-2] if isinstance(preprocessing["input_size"], list) else []
    preprocessing["input_size"] = [*channels, *size]
    preprocessing.pop("test_input_size", None)
    if has_fixed_size:
        config["model_args"] = (config.get("model_args") or {}) | {
            "img_size": size[0] if size[0] == size[1] else list(size)
        }
    return config


def with_inputs(config: dict[str, Any], inputs: InputSpec) -> dict[str, Any]:
    """A config of the same size of image, that says to prepare it so."""
    config = copy.deepcopy(config)
    preprocessing = config.get("pretrained_cfg", config)
    preprocessing |= {"mean": list(inputs.mean), "std": list(inputs.std), "interpolation": inputs.interpolation}
    if inputs.resize_to:
        preprocessing |= {
            "crop_pct": crop_fraction(inputs.height, inputs.resize_to[0]),
            "input_size": [inputs.shape[2], *inputs.shape[:2]],
        }
        preprocessing["crop_mode"] = "squash" if inputs.squash else "center"
        for key in ("test_input_size", "test_crop_pct"):
            preprocessing.pop(key, None)
    return config


def crop_fraction(crop: int, before: int) -> float:
    """timm resizes to floor(crop / fraction), so the fraction must not round up."""
    fraction = crop / before
    return fraction if crop / fraction >= before else math.nextafter(fraction, 0)

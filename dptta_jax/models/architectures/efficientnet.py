"""EfficientNet, its Lite form and V2, from timm and torchvision."""

import dataclasses
import math
import re

from dptta_jax.models.architectures.interface import Architecture, multiple_of_8
from dptta_jax.models.architectures.inverted_residuals import (
    BlockSpec,
    InvertedSpec,
    Kind,
    as_torchvision,
    tensorflow_options,
)
from dptta_jax.models.settings import RATIO, Settings

# By the model's number: how many times as wide and as deep as B0 it is.
_SCALES = ((1, 1), (1, 1.1), (1.1, 1.2), (1.2, 1.4), (1.4, 1.8), (1.6, 2.2), (1.8, 2.6), (2, 3.1), (2.2, 3.6))
# For each stage: kind, kernel size, stride, expansion.
_V1: tuple[tuple[Kind, int, int, int], ...] = (
    ("separable", 3, 1, 1),
    *(("inverted", size, stride, 6) for size, stride in ((3, 2), (5, 2), (3, 2), (5, 1), (5, 2), (3, 1))),
)
_V2: tuple[tuple[Kind, int, int, int], ...] = (
    ("plain", 3, 1, 1),
    ("fused", 3, 2, 4),
    ("fused", 3, 2, 4),
    *(("inverted", 3, stride, expansion) for stride, expansion in ((2, 4), (1, 6), (2, 6), (1, 6))),
)
_SIZES = {  # the stem's width, and each stage's width and blocks
    "_b": (32, (16, 24, 40, 80, 112, 192, 320), (1, 2, 2, 3, 3, 4, 1)),
    "v2_b": (32, (16, 32, 48, 96, 112, 192), (1, 2, 2, 3, 5, 8)),
    "v2_s": (24, (24, 48, 64, 128, 160, 256), (2, 4, 4, 6, 9, 15)),
    "v2_m": (24, (24, 48, 80, 160, 176, 304, 512), (3, 5, 5, 7, 14, 18, 5)),
    "v2_l": (32, (32, 64, 96, 192, 224, 384, 640), (4, 7, 7, 10, 19, 25, 7)),
    "v2_xl": (32, (32, 64, 96, 192, 256, 512, 640), (4, 8, 8, 16, 24, 32, 8)),
}


def from_timm(name: re.Match[str], args: Settings, outputs: int) -> InvertedSpec:
    family = name["family"].replace("_v2", "v2")
    lite = family == "_lite"  # no gates, and its stem, head and end stages do not grow
    scale, depth = _SCALES[int(name["number"] or 0)]
    scale, depth = args.get("channel_multiplier", RATIO, scale), args.get("depth_multiplier", RATIO, depth)
    stem, widths, counts = _SIZES["_b" if lite else family]

    def scaled(width: int) -> int:
        return multiple_of_8(width * scale, 0 if family == "v2_b" else 0.9)

    stem = before = stem if lite else scaled(stem)
    stages, activation = [], "relu6" if lite else "silu"
    table = zip(_V2 if "v2" in family else _V1, widths, counts, strict=False)
    for stage, ((kind, size, stride, expansion), width, count) in enumerate(table):
        blocks = []
        for index in range(count if lite and stage in (0, len(widths) - 1) else math.ceil(count * depth)):
            squeezed = before // 4 * (kind in ("separable", "inverted") and not lite)
            blocks.append(
                BlockSpec(kind, size, 1 if index else stride, before * expansion, scaled(width), activation, squeezed)
            )
            before = scaled(width)
        stages.append(tuple(blocks))
    head = scaled(1280) if family in ("_b", "v2_b", "v2_s") else 1280
    return InvertedSpec(outputs, stem, tuple(stages), head, activation, **tensorflow_options(name, args))


def from_torchvision(name: re.Match[str], args: Settings, outputs: int) -> InvertedSpec:
    spec = dataclasses.replace(from_timm(name, args, outputs), eps=1e-5 if int(name["number"] or 5) < 5 else 1e-3)
    last = f"features.{1 + len(spec.stages)}"
    ends = {"conv_head": f"{last}.0", "bn2": f"{last}.1", "classifier": "classifier.1"}
    return as_torchvision(spec, lambda stage, index: f"features.{stage + 1}.{index}.block", ends)


ARCHITECTURE = Architecture(
    timm_names=r"(?:tf_)?efficientnet(?P<family>(?:_b|_lite|v2_b)(?=[0-8])|v2_(?:s|m|l|xl)$)(?P<number>\d)?",
    from_timm=from_timm,
    torchvision_names=r"efficientnet(?P<family>_b(?=[0-7])|_v2_[sml]$)(?P<number>\d)?",
    from_torchvision=from_torchvision,
)

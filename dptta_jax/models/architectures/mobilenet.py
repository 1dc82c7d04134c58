"""MobileNet V2 and V3, from timm and torchvision."""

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
from dptta_jax.models.settings import FLAG, RATIO, Settings

# For each stage: stride, width, blocks, expansion.
_V2 = ((1, 16, 1, 1), (2, 24, 2, 6), (2, 32, 3, 6), (2, 64, 4, 6), (1, 96, 3, 6), (2, 160, 3, 6), (1, 320, 1, 6))
_V2_DEPTHS = {"110d": 1.2, "120d": 1.4}
# For each stage: kernel size, stride, width, each block's expansion, whether it has a gate and a hard swish.
_V3 = {
    "large": (
        (3, 1, 16, (1,), False, False),
        (3, 2, 24, (4, 3), False, False),
        (5, 2, 40, (3, 3, 3), True, False),
        (3, 2, 80, (6, 2.5, 2.3, 2.3), False, True),
        (3, 1, 112, (6, 6), True, True),
        (5, 2, 160, (6, 6, 6), True, True),
    ),
    "small": (
        (3, 2, 16, (1,), True, False),
        (3, 2, 24, (4.5, 3.67), False, False),
        (5, 2, 40, (4, 6, 6), True, True),
        (5, 1, 48, (3, 3), True, True),
        (5, 2, 96, (6, 6, 6), True, True),
    ),
}


def _v2(name: re.Match[str], args: Settings, outputs: int, scale: float) -> InvertedSpec:
    deep = _V2_DEPTHS.get(name["scale"])  # these keep the size of their stem, head and end stages
    depth = deep or args.get("depth_multiplier", RATIO, 1)
    stem = before = 32 if deep else multiple_of_8(32 * scale)
    stages = []
    for stage, (stride, width, count, expansion) in enumerate(_V2):
        blocks, kind = [], _kind(stage)
        for index in range(count if deep and stage in (0, len(_V2) - 1) else math.ceil(count * depth)):
            after = multiple_of_8(width * scale)
            blocks.append(BlockSpec(kind, 3, 1 if index else stride, before * expansion, after, "relu6"))
            before = after
        stages.append(tuple(blocks))
    head = 1280 if deep else max(1280, multiple_of_8(1280 * scale))
    return InvertedSpec(outputs, stem, tuple(stages), head, "relu6", **tensorflow_options(name, args))


def _v3(name: re.Match[str], args: Settings, outputs: int, scale: float) -> InvertedSpec:
    full, table = not name["minimal"], _V3[name["size"]]  # a minimal one has no gate, hard swish or 5 × 5 kernel
    stem = before = 16 if scale < 0.75 else multiple_of_8(16 * scale)
    stages, hard_swish = [], "hard_swish" if full else "relu"
    for stage, (size, stride, width, expansions, gated, hard) in enumerate(table):
        blocks = []
        for index, expansion in enumerate(expansions):
            inner, before = multiple_of_8(before * expansion), multiple_of_8(width * scale)
            shape = size if full else 3, 1 if index else stride, inner, before
            squeezed = multiple_of_8(inner / 4) * (gated and full)
            blocks.append(BlockSpec(_kind(stage), *shape, hard_swish if hard else "relu", squeezed, "hard_sigmoid"))
        stages.append(tuple(blocks))
    stages.append((BlockSpec("plain", 1, 1, 0, multiple_of_8(6 * table[-1][2] * scale), hard_swish),))
    head = 1280 if name["size"] == "large" else 1024
    options = tensorflow_options(name, args)
    return InvertedSpec(outputs, stem, tuple(stages), head, hard_swish, pools_first=True, **options)


def _kind(stage: int) -> Kind:
    return "inverted" if stage else "separable"


def from_timm(name: re.Match[str], args: Settings, outputs: int) -> InvertedSpec:
    return (_v3 if name["size"] else _v2)(name, args, outputs, int(name["scale"][:3]) / 100)


def from_torchvision(name: re.Match[str], args: Settings, outputs: int) -> InvertedSpec:
    as_timm = re.fullmatch(ARCHITECTURE.timm_names, f"mobilenet{name['version']}_100")
    assert as_timm
    spec = from_timm(as_timm, args, outputs)
    depths = list(map(len, spec.stages))

    def place(stage: int, index: int) -> str:
        is_plain = spec.stages[stage][index].kind == "plain"
        return f"features.{1 + sum(depths[:stage]) + index}" + (".block" if spec.pools_first else ".conv") * (
            not is_plain
        )

    if not spec.pools_first:
        last = f"features.{1 + sum(depths)}"
        return as_torchvision(
            spec, place, {"conv_head": f"{last}.0", "bn2": f"{last}.1", "classifier": "classifier.1"}, True
        )
    wide = args.get("wide_layer", FLAG, True)
    spec = dataclasses.replace(spec, eps=1e-3, head_width=spec.head_width * wide)
    return as_torchvision(spec, place, {"classifier": "classifier.3"} | ({"conv_head": "classifier.0"} if wide else {}))


ARCHITECTURE = Architecture(
    timm_names=(
        r"(?:tf_)?mobilenet(?:v2|v3_(?P<size>large|small)(?P<minimal>_minimal)?)"
        r"_(?P<scale>035|050|075|100|140|(?(size)$^|1[12]0d))"
    ),
    from_timm=from_timm,
    torchvision_names=r"mobilenet_(?P<version>v2|v3_large|v3_small)",
    from_torchvision=from_torchvision,
)

"""Rewrites models/usual_inputs.json: how timm and torchvision prepare images for each architecture that we load.

pip install '.[dev,peer]'
python -m tools.record_usual_inputs
"""

import collections
import json
import re
from collections.abc import Iterator
from typing import Any

import timm
import torchvision

from dptta_jax.models.architectures import ARCHITECTURES
from dptta_jax.models.bare import USUAL_INPUTS
from dptta_jax.models.timm_layout import crop_fraction


def timm_names() -> list[str]:
    return [name for name in timm.list_models() if any(re.fullmatch(a.timm_names, name) for a in ARCHITECTURES)]


def torchvision_names() -> list[str]:
    patterns = [pattern for a in ARCHITECTURES for pattern in (a.timm_names, a.torchvision_names) if pattern]
    names = torchvision.models.list_models(torchvision.models)
    return [name for name in names if any(re.fullmatch(p, name) for p in patterns) and "convnext" not in name]


def torchvision_transform(name: str) -> Any:
    """That of the first weights, which is the one that tutorials and most training scripts use."""
    return torchvision.models.get_model_weights(name).IMAGENET1K_V1.transforms()


def usual() -> Iterator[tuple[str, str, dict[str, Any]]]:
    for name in torchvision_names():
        transform = torchvision_transform(name)
        (size,), (before,) = transform.crop_size, transform.resize_size
        geometry = {"input_size": [3, size, size], "crop_pct": crop_fraction(size, before), "crop_mode": "center"}
        values = {"interpolation": transform.interpolation.value, "mean": transform.mean, "std": transform.std}
        yield "torchvision", name, geometry | values
    names = timm_names()
    for name in (*names, *(name for name in timm.list_pretrained() if name.partition(".")[0] in names)):
        config = timm.models.get_pretrained_cfg(name)
        keys = ("input_size", "crop_pct", "crop_mode", "interpolation", "mean", "std")
        yield "timm", name, {key: getattr(config, key) for key in keys}


if __name__ == "__main__":
    groups = collections.defaultdict(list)
    for library, name, inputs in usual():
        groups[library, json.dumps(inputs)].append(name)
    rows = [
        json.dumps({"library": library, "inputs": json.loads(inputs), "names": " ".join(dict.fromkeys(names))})
        for (library, inputs), names in groups.items()
    ]
    USUAL_INPUTS.write_text("[\n" + ",\n".join(rows) + "\n]\n")

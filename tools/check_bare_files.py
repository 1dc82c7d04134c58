"""Holds files of `torch.save` to PyTorch's logits, from the image file on, and loads our exports back into PyTorch.

pip install '.[dev,peer]'
python -m tools.check_bare_files --photos=FOLDER [--only=PATTERN] [--auto]
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
from PIL import Image, ImageEnhance
from safetensors.torch import load_file
from torchvision.transforms._presets import ImageClassification

from dptta_jax.config.schema import Config
from dptta_jax.methods.records import all_norms
from dptta_jax.models.export import export_model
from dptta_jax.models.loading import load_model
from dptta_jax.trees import named_leaves
from tests.models.variants import output_of
from tools.record_usual_inputs import torchvision_transform

CLASSES, PHOTOS = 5, 4
SMALL = {"image_size": 64, "input.resize": "72,bilinear"}  # for auto, which reads its images many times
FAMILIES = ("resnet18", "densenet121", "mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0")
OTHERS = (
    "resnext50_32x4d", "mobilenet_v3_large", "efficientnet_b5", "efficientnet_v2_s", "timm/densenet121",
    "timm/mobilenetv2_110d", "timm/mobilenetv3_large_100", "timm/tf_mobilenetv3_small_075",
    "timm/tf_mobilenetv3_large_minimal_100", "timm/efficientnet_b0", "timm/tf_efficientnet_b1",
    "timm/tf_efficientnet_lite0", "timm/tf_efficientnetv2_b0", "timm/vit_tiny_patch16_224", "timm/convnext_atto",
)  # fmt: skip
# How each is saved, in turn: the prefix of its keys, what is round them, and whether the format is the zip.
WAYS: tuple[tuple[str, Callable[[Any], Any], bool], ...] = (
    ("", lambda state: state, True),
    ("module.", lambda state: {"epoch": np.int64(3), "state_dict": state, "args": argparse.Namespace(lr=0.1)}, False),
    ("model._orig_mod.", lambda state: {"model": state, "best": np.float32(0.9)}, True),
)


def network(name: str) -> tuple[torch.nn.Module, Callable[[Image.Image], torch.Tensor]]:
    """With a head as fine-tuning scripts replace it, and its library's own transform."""
    if name.startswith("timm/"):
        model = timm.create_model(name.removeprefix("timm/"), num_classes=CLASSES)
        return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    model = torchvision.models.get_model(name, num_classes=CLASSES)
    if hasattr(model, "fc"):
        model.fc = torch.nn.Sequential(torch.nn.Dropout(), model.fc)
    elif name == "mobilenet_v3_large":
        model.classifier = torch.nn.Sequential(torch.nn.Linear(960, CLASSES))
    return model, torchvision_transform(name)


def as_if_trained(model: torch.nn.Module, batch: torch.Tensor) -> None:
    """Random norms, with the statistics of these images, so that every layer matters to the logits."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.uniform_(0.5, 1), module.bias.normal_(0.3, 0.3)
        elif isinstance(module, torch.nn.Linear):
            module.weight.normal_(0, module.in_features**-0.5)
    model.train()(batch)
    model.eval()


def fit_head(model: torch.nn.Module, batch: torch.Tensor) -> None:
    """To be sure of these images, each in its cluster of the features, so that a shift has something to spoil."""
    head, seen = [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1], []
    with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model(batch)
    _, spreads, directions = torch.linalg.svd(seen[0] - seen[0].mean(0), full_matrices=False)
    head.weight.copy_(3 * len(batch) ** 0.5 * directions[:CLASSES] / spreads[:CLASSES, None])
    head.bias.copy_(-head.weight @ seen[0].mean(0))


def by_auto(name: str, path: Path, photos: list[Image.Image]) -> Path:
    (images := path.parent / "images").mkdir()
    for number, photo in enumerate(photos):
        photo.save(images / f"{number}.png")
    fields = {"model": path, "architecture": name, "data.source": images, "epsilon": 1000, "batch_size": 8}
    flags = [f"--config.{field}={value}" for field, value in (fields | SMALL).items()]
    subprocess.run(
        [sys.executable, "-m", "dptta_jax.main", "--config=auto", f"--workdir={path.parent}/run", *flags], check=True
    )
    return path.parent / "run/model"


@torch.no_grad()
def check(name: str, photos: list[Path], folder: Path, auto: bool) -> float:
    torch.manual_seed(0)
    (model, transform), path = network(name), folder / "best.pth"
    images = [Image.open(photo).convert("RGB") for photo in (photos if auto else photos[:PHOTOS])]
    if auto:
        transform = ImageClassification(crop_size=64, resize_size=72)
    batch = torch.stack([transform(image) for image in images])
    as_if_trained(model, batch)
    if auto:
        fit_head(model, batch)
        images = [ImageEnhance.Brightness(image).enhance(0.2) for image in images]
        batch = torch.stack([transform(image) for image in images])
    prefix, wrapped, is_zip = WAYS[(*FAMILIES, *OTHERS).index(name) % len(WAYS)]
    torch.save(wrapped(model.state_dict(prefix=prefix)), path, _use_new_zipfile_serialization=is_zip)

    options = Config().updated({"architecture": name} | (SMALL if auto else {})).model_options
    ours, expected = load_model(str(path), *options), model(batch).numpy()
    error = np.abs(output_of(ours, images).logits - expected).max()
    leaves = named_leaves(ours.params)
    if auto:
        export = by_auto(name, path, images)
    else:
        export = folder / "export"
        export_model(ours, {key: leaves[key] * np.float32(1.01) for key in ours.norm_names(all_norms)}, None, export)
    model.load_state_dict(
        {key.removeprefix(prefix): value for key, value in load_file(export / "model.safetensors").items()}
    )
    again = model(batch).numpy()
    after = np.abs(output_of(load_model(str(export)), images).logits - again).max()
    print(
        f"{name}: logits differ by {error:.1e}, and by {after:.1e} for the export. They vary by "
        f"{expected.std(0).mean():.1e} between images, and adapting moved them by {np.abs(again - expected).max():.1e}",
        flush=True,
    )
    return max(error, after)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--only", default="", help="a pattern for the architectures to check")
    parser.add_argument(
        "--auto", action="store_true", help="adapt one of each family by the command, to 64 dark photos"
    )
    options, errors = parser.parse_args(), []
    photos = sorted(path for path in options.photos.rglob("*") if path.is_file())[:64]
    for name in FAMILIES if options.auto else (*FAMILIES, *OTHERS):
        if re.search(options.only, name):
            with tempfile.TemporaryDirectory() as folder:
                errors.append(check(name, photos, Path(folder), options.auto))
    return all(error < 1e-3 for error in errors)


if __name__ == "__main__":
    sys.exit(not main())

"""Holds our logits, from the image on, to timm's and transformers', and checks that both load our exports.

pip install '.[dev,peer]'
python -m tools.check_against_pytorch [--record] [--photos=FOLDER] [--only=PATTERN]
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import huggingface_hub
import numpy as np
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import load_file
from timm.data.model_config import resolve_input_data_config

from dptta_jax.methods.records import all_norms
from dptta_jax.models.export import export_model
from dptta_jax.models.loading import load_layout, load_model
from dptta_jax.models.weights import parameter_shapes
from dptta_jax.trees import named_leaves
from tests.models.variants import EXPECTED, IMAGES, VARIANTS, Variant, output_of, timm_config
from tools.record_usual_inputs import timm_names, torchvision_names

REAL = (
    "google/vit-base-patch16-224",
    "microsoft/swin-tiny-patch4-window7-224",
    "microsoft/resnet-50",
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
)
HEADLESS = "facebook/dinov2-small"
PHOTO_SIZES = ((500, 375), (333, 500), (224, 224), (301, 187))


@torch.no_grad()
def pytorch_logits(folder: Path | str, images: list[Image.Image], **options: int) -> np.ndarray:
    config = json.loads((Path(folder) / "config.json").read_text())
    if config.get("library") == "torchvision":
        model = torchvision.models.get_model(config["architecture"], num_classes=config["num_classes"]).eval()
        model.load_state_dict(load_file(Path(folder) / "model.safetensors"))
        transform = timm.data.create_transform(**config["pretrained_cfg"])
        return model(torch.stack([transform(image) for image in images])).numpy()
    if "model_type" not in config:
        model = timm.create_model(f"local-dir:{folder}", pretrained=True, **options).eval()
        settings = resolve_input_data_config(model)
        transform, mode = timm.data.create_transform(**settings), "L" if settings["input_size"][0] == 1 else "RGB"
        return model(torch.stack([transform(image.convert(mode)) for image in images])).numpy()
    model, report = transformers.AutoModelForImageClassification.from_pretrained(folder, output_loading_info=True)
    assert all(key.endswith("num_batches_tracked") for keys in report.values() for key in keys), report
    backend = {} if model.config.model_type == "timm_wrapper" else {"backend": "pil"}
    processor = transformers.AutoImageProcessor.from_pretrained(folder, **backend)
    logits = model(**processor(images, return_tensors="pt")).logits.numpy()
    return np.pad(logits, ((0, 0), (1, 0))) if logits.shape[1] == 1 else logits


def compare(name: str, source: str, images: list[Image.Image], size: int | None = None) -> tuple[np.ndarray, float]:
    """PyTorch's logits, and the larger error of ours: as loaded, and exported with new norms, stem and head."""
    model = load_model(source, image_size=size)
    leaves, rng = named_leaves(model.params), np.random.default_rng(0)
    changed = [*model.norm_names(all_norms), model.stem, f"{model.head}.weight", f"{model.head}.bias"]
    adapted = {key: leaves[key] * rng.uniform(0.95, 1.05, leaves[key].shape).astype(np.float32) for key in changed}
    with tempfile.TemporaryDirectory() as folder:
        if not size:
            expected = pytorch_logits(model.folder, images)
        elif "img_size" in model.layout.files["config.json"].get("model_args", ()):
            expected = pytorch_logits(source, images, img_size=size)  # timm interpolates the positions by itself
        else:
            export_model(model, {}, None, Path(folder))
            expected = pytorch_logits(folder, images)
        export_model(model, adapted, None, Path(folder))
        exported = pytorch_logits(folder, images)
        assert not np.allclose(exported, expected, atol=1e-3)
        errors = [np.abs(output_of(model, images).logits - expected).max()]
        errors.append(np.abs(output_of(load_model(folder), images).logits - exported).max())
    print(f"{name}: logits differ by {errors[0]:.1e}, and by {errors[1]:.1e} for the export", flush=True)
    return expected, max(errors)


def library_saves(scratch: Path) -> Iterator[tuple[str, Callable[[Path], object]]]:
    """Checkpoints as the libraries themselves write them."""
    grey = timm.create_model("resnet10t", in_chans=1, num_classes=3, zero_init_last=False)
    yield "greyscale by timm", lambda folder: timm.models.save_for_hf(grey, folder, safe_serialization=True)
    plain = Variant(timm_config("resnet10t") | {"model_args": None}).write(scratch / "plain")
    auto = transformers.AutoModelForImageClassification
    yield "timm through transformers", auto.from_pretrained(plain).save_pretrained
    for name in (
        name for name in VARIANTS if re.fullmatch(r"transformers \w+|.* dinov2 gated|.*s deit distilled", name)
    ):
        source = VARIANTS[name].write(scratch / f"unsharded {name}")

        def in_shards(folder: Path, source: str = source) -> None:
            auto.from_pretrained(source).save_pretrained(folder, max_shard_size="4KB")
            transformers.AutoImageProcessor.from_pretrained(source, backend="pil").save_pretrained(folder)

        yield f"{name}, saved again in shards", in_shards


def check_names(scratch: Path, only: str) -> None:
    """Each model whose name we accept has the tensors that we expect, and the same norms."""
    names = [("timm", name) for name in timm_names()] + [("torchvision", name) for name in torchvision_names()]
    names = [(library, name) for library, name in names if re.search(only, f"{library}/{name}")]
    for library, name in names:
        with torch.device("meta"):
            model = (timm.create_model if library == "timm" else torchvision.models.get_model)(name, num_classes=3)
        preprocessing = {
            "input_size": model.pretrained_cfg["input_size"] if library == "timm" else 224,
            "mean": [0] * 3,
            "std": 1,
        }
        config = {"architecture": name, "library": library, "num_classes": 3, "pretrained_cfg": preprocessing}
        layout = load_layout(Variant(config).write_settings(scratch / name))
        ours = {}
        for parameter, leaf in named_leaves(parameter_shapes(layout)).items():
            keys = layout.stored_as(parameter)
            ours |= dict.fromkeys(
                keys, layout.spec.parts(parameter, np.broadcast_to(0, leaf.shape), len(keys))[0].shape
            )
        theirs = {key: tuple(value.shape) for key, value in model.state_dict().items() if "num_batches" not in key}
        assert ours == theirs, (name, set(ours.items()) ^ set(theirs.items()))
        layers = dict.fromkeys(key.rpartition(".")[0] for key in named_leaves(parameter_shapes(layout)))
        norms = {
            layout.stored_as(f"{layer}.weight")[0] for layer in layers if layout.spec.norm_depth(layer) is not None
        }
        for layer, module in model.named_modules():
            is_norm = bool(re.fullmatch(r"(Layer|Batch|Group|Rms|Simple)Norm(Act)?(2d)?", type(module).__name__))
            assert f"{layer}.weight" not in ours or is_norm == (f"{layer}.weight" in norms), (name, layer)
            assert not hasattr(module, "num_heads") or module.num_heads in np.ravel(layout.spec.heads), (name, layer)
            assert not isinstance(module, torch.nn.BatchNorm2d) or module.eps == getattr(layout.spec, "eps", 1e-5), name
    print(f"{len(names)} of timm's and torchvision's architectures have the tensors and norms that we expect")


def check_real(photos: Path, scratch: Path) -> list[float]:
    paths = sorted(path for path in photos.rglob("*") if path.is_file())
    for number, size in enumerate(PHOTO_SIZES):
        Image.open(paths[number]).convert("RGB").resize(size).save(scratch / f"{number}.jpg")
    images = [Image.open(scratch / f"{number}.jpg") for number in range(len(PHOTO_SIZES))]
    transformers.AutoModelForImageClassification.from_pretrained(HEADLESS, num_labels=10).save_pretrained(
        scratch / "head"
    )
    shutil.copy(huggingface_hub.hf_hub_download(HEADLESS, "preprocessor_config.json"), scratch / "head")
    sources = {name: name for name in REAL} | {f"{HEADLESS} with a random head": str(scratch / "head")}
    return [compare(name, source, images)[1] for name, source in sources.items()]


def main(scratch: Path) -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--record", action="store_true", help="rewrite the logits that tests/models expects")
    parser.add_argument("--photos", type=Path, help="check the hub's checkpoints on these photos, and nothing else")
    parser.add_argument("--only", default="", help="a pattern for the names of the variants and architectures")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    if options.photos:
        return all(error < 1e-3 for error in check_real(options.photos, scratch))
    found = {
        name: compare(name, each.write(scratch / name), IMAGES, each.image_size)
        for name, each in VARIANTS.items()
        if re.search(options.only, name)
    }
    if options.record:
        np.savez(EXPECTED, **dict(np.load(EXPECTED)) | {name: logits for name, (logits, _) in found.items()})
    for name, save in library_saves(scratch):
        if re.search(options.only, name):
            save(scratch / name)
            found[name] = compare(name, str(scratch / name), IMAGES)
    check_names(scratch, options.only)
    return all(error < 1e-4 for _, error in found.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not main(Path(temporary)))

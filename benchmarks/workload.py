"""The benchmark's model and images: a network with random weights, in timm's layout, which all sides load."""

import json
import math
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save_file

from dptta_jax.methods.entropies import entropy
from dptta_jax.models.loading import load_layout, load_model
from dptta_jax.models.weights import parameter_shapes
from dptta_jax.trees import named_leaves

FILTER_LEVELS = {"eata": 0.4, "deyo": 0.5}  # of ln K


def write_model(folder: Path, architecture: str, size: int, model_args: dict[str, int]) -> None:
    preprocessing = {"input_size": [3, size, size], "crop_pct": 0.9, "mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": architecture, "num_classes": 1000, "pretrained_cfg": preprocessing}
    is_vit = architecture.startswith("vit")
    config["model_args"] = model_args | ({"img_size": size} if is_vit else {})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    rng, tensors = np.random.default_rng(0), {}
    for name, leaf in named_leaves(parameter_shapes(load_layout(str(folder)))).items():
        is_scale = leaf.ndim == 1 and name.endswith(("weight", "running_var"))
        spread = 0.02 if is_vit or leaf.ndim == 1 else math.prod(leaf.shape[1:]) ** -0.5  # so that no signal dies out
        tensors[name] = np.float32(spread) * rng.standard_normal(leaf.shape, np.float32) + np.float32(is_scale)
    save_file(tensors, folder / "model.safetensors")


def images(count: int, size: int) -> np.ndarray:
    """Coloured blocks, which a random model tells apart better than it does noise."""
    blocks = np.random.default_rng(1).integers(0, 256, (count, 2, 2, 3), np.uint8)
    return blocks.repeat(size // 2, axis=1).repeat(size // 2, axis=2)


def logit_scales(folder: Path, batch: np.ndarray) -> dict[str, float]:
    """For each filtering method, the factor on the logits at which its entropy filter passes half of `batch`."""
    model = load_model(str(folder))
    predict = jax.jit(lambda params, images: model.predictor()(params, images).logits)
    logits = np.concatenate([predict(model.params, batch[start : start + 2]) for start in range(0, len(batch), 2)])
    scales = {}
    for method, level in FILTER_LEVELS.items():
        low, high = 0.0, 1000.0
        for _ in range(40):
            scales[method] = (low + high) / 2
            too_unsure = np.median(entropy(scales[method] * logits)) > level * math.log(1000)
            low, high = (scales[method], high) if too_unsure else (low, scales[method])
    return scales

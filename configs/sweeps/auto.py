"""Scores `auto` on a ViT-B/16 at 112 pixels, with nothing set but ε.

python -m dptta_jax.sweep --config=configs/sweeps/auto.py --workdir=runs/auto --config.data.source=/data/photos

The source is a folder of clean photos in WordNet-id folders. The variants, such as auto.py:clean, are:

    clean    the photos as they are, to see whether it does harm
    parts    the recipe less each of its parts
    paper    the paper's five methods, with independent noise and the best η on --config.tuning_data
"""

from typing import Any

from ml_collections import ConfigDict

from dptta_jax import default_config

CORRUPTIONS = ["gaussian_noise", "defocus_blur", "snow", "fog", "contrast", "jpeg_compression"]


def get_config(variant: str = "") -> ConfigDict:
    config = default_config("auto")
    config.model, config.image_size, config.setting = "google/vit-base-patch16-224", 112, "episodic"
    config.method.name, config.data.limit = "auto", 1024
    budgets: dict[str, Any] = {"epsilon": [10, 1]}
    scored = [{"mode": "source"}, budgets]
    parts = [{"equaliser": False}, {"noise": "independent"}, {"batch_size": 64}, {"pull": 0.0}]
    parts.append({"method.name": "tent", "equaliser": True})
    paper = {"method.name": ["tent", "eata", "sar", "deyo", "deyo_come"], "method.fisher_alpha": 0.0}
    paper |= {"noise": "independent", "batch_size": 64, "clip_norm": 1.0}
    searches = [{"epsilon": 10, "tuning_rates": "0.05,0.125,0.3"}, {"epsilon": 1, "tuning_rates": "0.006,0.015,0.04"}]
    config.sweep = {
        "": scored,
        "clean": scored,
        "parts": [budgets | part for part in parts],
        "paper": [paper | search for search in searches],
    }[variant]
    if variant != "clean":
        config.data.generate, config.data.severity = True, 4
        config.sweep = [grid | {"data.corruptions": CORRUPTIONS} for grid in config.sweep]
    return config

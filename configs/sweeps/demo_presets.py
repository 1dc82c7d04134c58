"""The search, on the tuning images, whose presets.csv is dptta_jax/experiment/demo_presets.csv.

python -m dptta_jax.sweep --config=configs/sweeps/demo_presets.py --workdir=runs/presets

At C = 0.1 nearly every image is clipped, so that only η·C matters and C can stay fixed.
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.corruptions = "tuning"
    config.clip_norm = 0.1
    every = {"method.name": ["tent", "eata", "sar", "deyo", "deyo_come"]}
    # Clipping shrinks the data's gradient and not the penalty's, so EATA's α shrinks with it.
    clipped = every | {"method.fisher_alpha": 10.0, "learning_rate": [0.05, 0.15]}
    config.sweep = [
        every | {"mode": "plain", "learning_rate": [0.0005, 0.002, 0.008]},
        clipped | {"mode": "clip"},
        clipped | {"epsilon": 10},
        clipped | {"epsilon": 1, "learning_rate": [0.015, 0.04]},
        clipped | {"epsilon": 1, "noise": "correlated"},
        {"epsilon": [5, 10, 15, 20], "noise": ["independent", "correlated"], "learning_rate": [0.05, 0.15]},
    ]
    return config

"""The search, on the tuning images, whose presets.csv is dptta_jax/experiment/demo_presets.csv.

python -m dptta_jax.sweep --config=configs/sweeps/demo_presets.py --workdir=runs/presets

Every arm gets seven step sizes. At C = 0.1 nearly every image is clipped, so only η·C matters and C stays fixed.
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.corruptions = "tuning"
    config.clip_norm = 0.1
    every = {"setting": ["continual", "episodic"], "method.name": ["tent", "eata", "sar", "deyo", "deyo_come"]}
    # Clipping shrinks the data's gradient and not the penalty's, so EATA's α shrinks with it.
    clipped = every | {"method.fisher_alpha": 10.0, "learning_rate": [0.008, 0.02, 0.05, 0.12, 0.3, 0.75, 1.8]}
    config.sweep = [
        every | {"mode": "plain", "learning_rate": [0.0005, 0.0012, 0.003, 0.008, 0.02, 0.05, 0.12]},
        clipped | {"mode": "batch_clip", "learning_rate": [0.0012, 0.003, 0.008, 0.02, 0.05, 0.12, 0.3]},
        clipped | {"mode": "clip"},
        clipped | {"epsilon": [1, 5, 10, 15, 20], "noise": ["independent", "correlated"]},
    ]
    return config

"""The search, on the tuning images, whose winners are dptta_jax/config/demo_presets.csv.

python -m dptta_jax.sweep --config=configs/sweeps/demo_presets.py --workdir=runs/presets

At C = 0.1 most images are clipped, so that η·C is what matters and C can stay fixed.
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.corruptions = "tuning"
    config.clip_norm = 0.1
    every = {"method.name": ["tent", "eata", "sar", "deyo", "deyo_come"]}
    # Clipping shrinks the data's gradient and not the penalty's, so EATA's α shrinks with it.
    clipped = every | {"method.fisher_alpha": 10.0}
    batch_clip = clipped | {"mode": "batch_clip", "learning_rate": [0.0012, 0.003, 0.008, 0.02, 0.05, 0.12, 0.3]}
    tent = {"epsilon": [5, 10, 15, 20], "noise": ["independent", "correlated"]}
    continual = {"learning_rate": [0.05, 0.15]}
    episodic = {"setting": "episodic", "learning_rate": [0.008, 0.02, 0.05, 0.12, 0.3, 0.75, 1.8]}
    config.sweep = [
        every | {"mode": "plain", "learning_rate": [0.0005, 0.002, 0.008]},
        clipped | continual | {"mode": "clip"},
        clipped | continual | {"epsilon": 10},
        clipped | {"epsilon": 1, "learning_rate": [0.015, 0.04]},
        clipped | continual | {"epsilon": 1, "noise": "correlated"},
        tent | continual,
        batch_clip | {"setting": ["continual", "episodic"]},
        every | episodic | {"mode": "plain", "learning_rate": [0.0005, 0.0012, 0.003, 0.008, 0.02, 0.05, 0.12]},
        clipped | episodic | {"mode": "clip"},
        clipped | episodic | {"epsilon": 1, "noise": ["independent", "correlated"]},
        tent | episodic,
    ]
    return config

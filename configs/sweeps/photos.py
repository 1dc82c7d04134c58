"""Tent and DeYO-COME on a ViT-B/16 and about 1,000 of your own photos, with the step sizes that photos_tune.py chose.

python -m dptta_jax.sweep --config=configs/sweeps/photos.py --workdir=runs/photos \
    --config.model=google/vit-base-patch16-224 --config.data.source=/data/photos
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.image_size, config.clip_norm, config.setting = 112, 1.0, "episodic"
    config.data.generate, config.data.corruptions = True, "gaussian_noise,defocus_blur"
    both = {"method.name": ["tent", "deyo_come"]}
    config.sweep = [
        {"mode": "source"},
        {"mode": "plain", "method.name": "tent", "learning_rate": 0.01},
        {"mode": "plain", "method.name": "deyo_come", "learning_rate": 0.003},
        {"mode": "clip", "method.name": "tent", "learning_rate": 0.4},
        {"mode": "clip", "method.name": "deyo_come", "learning_rate": 1.0},
        both | {"epsilon": 10, "learning_rate": 0.125},
        both | {"epsilon": 10, "noise": "correlated", "learning_rate": 0.25},
        both | {"epsilon": 1, "learning_rate": 0.006},
        both | {"epsilon": 1, "noise": "correlated", "learning_rate": 0.04},
    ]
    return config

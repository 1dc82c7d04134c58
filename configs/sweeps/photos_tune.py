"""Step sizes for a ViT-B/16 on about 1,000 of your own photos, chosen under generated speckle noise.

python -m dptta_jax.sweep --config=configs/sweeps/photos_tune.py --workdir=runs/tune \
    --config.model=google/vit-base-patch16-224 --config.data.source=/data/photos

Every arm gets three step sizes. In dp the noise limits the step, so Tent's serve DeYO-COME too. photos.py scores the
winners under other corruptions.
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.image_size, config.clip_norm, config.setting = 112, 1.0, "episodic"
    config.data.generate, config.data.corruptions = True, "speckle_noise"
    both = {"method.name": ["tent", "deyo_come"]}
    config.sweep = [
        both | {"mode": "plain", "learning_rate": [0.003, 0.01, 0.03]},
        both | {"mode": "clip", "learning_rate": [0.15, 0.4, 1.0]},
        {"epsilon": 10, "learning_rate": [0.05, 0.125, 0.3]},
        {"epsilon": 10, "noise": "correlated", "learning_rate": [0.1, 0.25, 0.6]},
        {"epsilon": 1, "learning_rate": [0.006, 0.015, 0.04]},
        {"epsilon": 1, "noise": "correlated", "learning_rate": [0.015, 0.04, 0.1]},
    ]
    return config

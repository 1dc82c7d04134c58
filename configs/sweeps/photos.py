"""Tent and DeYO-COME on a ViT-B/16 and your own photos, with the step sizes that photos_tune.py chose.

python -m dptta_jax.sweep --config=configs/sweeps/photos.py --workdir=runs/photos \
    --config.model=google/vit-base-patch16-224 --config.data.source=/data/photos --config.presets=runs/tune/presets.csv
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.image_size, config.setting = 112, "episodic"
    config.data.generate, config.data.corruptions = True, "gaussian_noise,defocus_blur"
    arms = [{"mode": ["source", "plain", "clip"]}, {"epsilon": [1, 10], "noise": ["independent", "correlated"]}]
    config.sweep = [arm | {"method.name": ["tent", "deyo_come"]} for arm in arms]
    return config

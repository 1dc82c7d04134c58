"""Searches η × C on tuning data: ImageNet-C's four extra corruptions, or the demo's tuning images.

python -m dptta_jax.sweep --config=configs/sweeps/tune.py --config.epsilon=5 --workdir=runs/tune
python -m dptta_jax.main --config=configs/tent.py --config.epsilon=5 --config.presets=runs/tune/presets.csv
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.corruptions = "tuning"
    config.sweep = {"learning_rate": [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3], "clip_norm": [0.1, 1, 10]}
    return config

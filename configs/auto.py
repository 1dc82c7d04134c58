"""The recommended recipe, with nothing to tune, at ε = 10. It runs on the demo unless data is named.

python -m dptta_jax.main --config=configs/auto.py --config.model=/models/mine --config.data.source=/data/scans \
    --config.epsilon=3
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config() -> ConfigDict:
    return default_config("auto")

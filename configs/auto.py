"""The recommended recipe, with nothing to tune, at ε = 10. It runs on the demo unless data is named.

python -m dptta_jax.main --config=configs/auto.py --config.model=/models/mine --config.data.source=/data/scans \
    --config.epsilon=3
"""

from ml_collections import ConfigDict

from dptta_jax import default_config
from dptta_jax.methods import auto


def get_config() -> ConfigDict:
    config = default_config()
    config.method.name = "auto"
    config.update(auto.FIELDS)
    return config

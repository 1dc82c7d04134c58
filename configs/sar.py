"""DP-SAR at ε = 10, on the demo unless data is named. BENCHMARKS.md has its score.

python -m dptta_jax.main --config=configs/sar.py
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.method.name = "sar"
    return config

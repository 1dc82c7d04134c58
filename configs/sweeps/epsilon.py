"""Tent's accuracy against ε, under both kinds of noise, with its baselines.

python -m dptta_jax.sweep --config=configs/sweeps/epsilon.py --workdir=runs/eps
python -m dptta_jax.report runs/eps
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.sweep = [
        {"mode": ["source", "plain", "clip"], "seed": [0, 1]},
        {"mode": ["dp"], "noise": ["independent", "correlated"], "epsilon": [1, 5, 10, 15, 20], "seed": [0, 1]},
    ]
    return config

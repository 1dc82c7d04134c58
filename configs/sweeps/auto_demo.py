"""Scores `auto` on the demo at ε = 1, beside Tent with its tuned preset and correlated noise.

python -m dptta_jax.sweep --config=configs/sweeps/auto_demo.py --workdir=runs/auto-demo

With auto_demo.py:long it makes four passes, or 20,000 steps, at the σ that is ε = 1 for one appearance of an image.
"""

from ml_collections import ConfigDict

from dptta_jax import default_config, noise_multiplier_for


def get_config(variant: str = "") -> ConfigDict:
    config = default_config()
    config.epsilon, config.noise = 1, "correlated"
    recipe = {"method.name": "auto", "batch_size": 16, "noise": "correlated"}
    config.sweep = {
        "": [{"mode": "source"}, {"method.name": "tent"}, recipe],
        "long": [recipe | {"data.rounds": 4, "noise_multiplier": noise_multiplier_for(1)}],
    }[variant]
    return config

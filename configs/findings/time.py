"""How much time does DP add to each method? See time.png, and run nothing else meanwhile.

python -m dptta_jax.sweep --config=findings/time --workdir=runs/time --report
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.trials_per_wave, config.data.limit = 1, 1280
    config.sweep = {
        "seed": [0, 1, 2],
        "method.name": ["tent", "eata", "sar", "deyo", "deyo_come"],
        "mode": ["plain", "dp"],
        "noise": ["independent", "correlated"],
    }
    return config

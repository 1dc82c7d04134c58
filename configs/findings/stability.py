"""Where does each mode collapse? Tent over ten rounds of all corruptions, at a range of η.

python -m dptta_jax.sweep --config=findings/stability --workdir=runs/stability --report

See stability.png and learning_rate.png. ε = 10 covers all ten rounds, so σ is larger than in one.
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.rounds, config.clip_norm = 10, 0.1
    config.sweep = {
        "mode": ["source", "plain", "batch_clip", "clip", "dp"],
        "learning_rate": [0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3],
        "seed": [0, 1, 2],
    }
    return config

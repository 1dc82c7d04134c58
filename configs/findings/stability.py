"""Where does each mode collapse? Tent over two rounds of the whole stream, at a range of η.

python -m dptta_jax.sweep --config=findings/stability --workdir=runs/stability --report

See stability.png and learning_rate.png. ε = 10 covers both rounds, so σ is larger than in one.
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.rounds, config.clip_norm = 2, 0.1
    config.sweep = {
        "mode": ["source", "plain", "batch_clip", "clip", "dp"],
        "learning_rate": [0.003, 0.01, 0.03, 0.1, 0.3, 1, 3],
    }
    return config

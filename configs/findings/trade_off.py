"""What does privacy cost? Five methods at five ε, in both settings and under both noises. See epsilon-*.png.

python -m dptta_jax.sweep --config=findings/trade_off --workdir=runs/trade_off --report
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.limit, config.clip_norm, config.method.fisher_alpha = 1024, 0.1, 10
    config.tuning_rates = "0.008,0.03,0.12,0.5,2"
    shared = {
        "setting": ["continual", "episodic"],
        "method.name": ["tent", "eata", "sar", "deyo", "deyo_come"],
        "seed": [0, 1, 2],
    }
    config.sweep = [
        shared | {"mode": ["source", "plain", "clip"]},
        shared | {"epsilon": [1, 5, 10, 15, 20], "noise": ["independent", "correlated"]},
    ]
    return config

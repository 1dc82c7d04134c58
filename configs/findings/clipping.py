"""Does per-sample clipping help without noise, for each method and corruption? See clipping-*.png.

python -m dptta_jax.sweep --config=findings/clipping --workdir=runs/clipping --report
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.limit, config.clip_norm, config.method.fisher_alpha = 1024, 0.1, 10
    config.tuning_rates = "0.008,0.03,0.12,0.5,2"
    config.sweep = {
        "setting": ["continual", "episodic"],
        "method.name": ["tent", "eata", "sar", "deyo", "deyo_come"],
        "mode": ["plain", "clip"],
        "seed": [0, 1, 2],
    }
    return config

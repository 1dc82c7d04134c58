"""Is it better to clip hard images or to drop them? Tent, with η tuned for each limit.

python -m dptta_jax.sweep --config=findings/filtering --workdir=runs/filtering --report

See max_gradient_norm.png and max_loss.png.
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.tuning_rates = "0.0001,0.00025,0.0006,0.0015,0.004,0.01,0.025,0.06,0.15,0.4,1"
    config.data.limit, config.diagnostics = 1024, True
    arms = [
        {"mode": ["source", "plain", "clip"], "clip_norm": 1},
        {"mode": "plain", "max_gradient_norm": [0.3, 1, 3, 10, 30]},
        {"mode": "plain", "max_loss": [0.25, 0.5, 1, 2, 4]},
    ]
    config.sweep = [arm | {"seed": [0, 1, 2]} for arm in arms]
    return config

"""Does clipping a batch do as well as clipping each image? Tent, with η tuned at each C. See clip_norm.png.

python -m dptta_jax.sweep --config=findings/batch_clipping --workdir=runs/batch_clipping --report
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.tuning_rates = "0.0001,0.00025,0.0006,0.0015,0.004,0.01,0.025,0.06,0.15,0.4,1"
    config.data.limit, config.diagnostics = 1024, True
    arms = [
        {"mode": ["source", "plain"]},
        {"mode": ["batch_clip", "clip"], "clip_norm": [0.03, 0.1, 0.3, 1, 3, 10, 30]},
    ]
    config.sweep = [arm | {"seed": [0, 1, 2]} for arm in arms]
    return config

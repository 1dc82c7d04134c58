"""Do the images with a large loss have the large gradients? See gradients.png, which is not private.

python -m dptta_jax.sweep --config=findings/gradients --workdir=runs/gradients --report

In dp no method filters, so every image has a gradient.
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.limit, config.diagnostics = 1024, True
    arms = [{"mode": "plain"}, {"method.name": ["tent", "eata", "sar", "deyo", "deyo_come"]}]
    config.sweep = [arm | {"seed": [0, 1, 2]} for arm in arms]
    return config

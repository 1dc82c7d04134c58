"""The paper's 70 settings, each over 5 seeds. They are the paper's own when the data is ImageNet-C.

python -m dptta_jax.sweep --config=configs/sweeps/paper.py --workdir=runs/paper \
    --config.data.source=/data/imagenet-c --config.method.fisher_data=/data/train-sample

`method.fisher_data` is for the two plain EATA settings; the paper's other methods ignore it.
With --config=configs/sweeps/paper.py:auto, `auto` runs beside them, in both settings and at each ε.
"""

from ml_collections import ConfigDict

from dptta_jax import default_config


def get_config(variant: str = "") -> ConfigDict:
    config = default_config()
    shared = {
        "setting": ["continual", "episodic"],
        "method.name": ["tent", "eata", "sar", "deyo", "deyo_come"],
        "seed": [0, 1, 2, 3, 4],
    }
    config.sweep = [shared | {"mode": ["plain", "clip"]}, shared | {"mode": ["dp"], "epsilon": [1, 5, 10, 15, 20]}]
    if variant == "auto":
        config.sweep.append(config.sweep[1] | {"method.name": "auto", "batch_size": 16, "noise": "correlated"})
    elif variant:
        raise ValueError(f"it has no variant {variant!r}, only auto")
    return config

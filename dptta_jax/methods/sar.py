"""SAR (Niu et al., 2023): sharpness-aware entropy minimisation on reliable images, with recovery from collapse."""

import math

from dptta_jax.methods import running_mean
from dptta_jax.methods.entropies import entropy
from dptta_jax.methods.records import Method, Objective, Selection, early_norms


def sar(num_classes: int, rho: float = 0.05) -> Method:
    collapse_entropy = 0.2 * math.log(num_classes) / math.log(1000)
    return Method(
        Objective(entropy, adapts=early_norms, rho=rho),
        Selection(
            init=lambda: running_mean.empty(()),
            keep=lambda _, logits: entropy(logits) < 0.5 * math.log(num_classes),
            observe=entropy,
            update=running_mean.update,
            collapsed=lambda mean: mean.started & (mean.value < collapse_entropy),
        ),
    )

"""The paper's published figures, and whether a comparison may be set beside them."""

import math

from dptta_jax.data.catalog import CORRUPTIONS
from dptta_jax.models.hub import PAPER_MODEL
from dptta_jax.reporting.collect import Arm, Comparison
from dptta_jax.reporting.protocol import fields_of

# Continual ImageNet-C top-1, for ViT-B/16 at severity 5, from Li, Tang, Lécuyer and Shelhamer (ICML 2026).
FIGURES = {
    Arm("tent", "plain", "", math.inf, ""): 60.8,
    Arm("tent", "dp", "independent", 1.0, ""): 58.5,  # from a third party's summary, not from the paper itself
    Arm("tent", "dp", "independent", 10.0, ""): 62.2,
    Arm("tent", "dp", "independent", 15.0, ""): 62.6,
    Arm("tent", "dp", "independent", 20.0, ""): 62.9,
    Arm("deyo_come", "clip", "", math.inf, ""): 67.5,
}
CAVEAT = "The rows marked (paper) are the published, online figures; that for ε = 1 is from a third party's summary."
_PROTOCOL = {
    "model": PAPER_MODEL,
    **dict.fromkeys(("image_size", "input.mean", "input.std", "input.resize")),
    "setting": "continual",
    "batch_size": 64,
    "dtype": "float32",
    "data.severity": 5,
    "data.preprocess": "model",
    "data.order": "sequential",
    "data.shuffle": True,
}


def follows_the_paper(comparison: Comparison) -> bool:
    run = comparison.sample
    return (
        _PROTOCOL.items() <= fields_of(run).items()
        and comparison.predictions != ["final"]
        and (run["data"]["kind"], run["num_classes"]) == ("imagenet_c", 1000)
        and [(domain["name"], domain["scored"]) for domain in run["domains"]] == [(c, 50_000) for c in CORRUPTIONS]
    )

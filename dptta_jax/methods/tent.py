"""Tent (Wang et al., 2021): minimise the entropy of every prediction."""

from dptta_jax.methods.entropies import entropy
from dptta_jax.methods.records import Method, Objective


def tent(num_classes: int) -> Method:
    return Method(Objective(entropy))

"""EATA (Niu et al., 2022): learn from confident images unlike those seen before, and stay near the source model."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from dptta_jax.methods import running_mean
from dptta_jax.methods.entropies import confidence_weight, entropy
from dptta_jax.methods.records import Method, Objective, Selection


class Anchor(NamedTuple):
    """The source model's adapted tensors, and their Fisher information on public data, by name."""

    source: dict[str, jax.Array]
    fisher: dict[str, jax.Array]


def eata(
    num_classes: int,
    redundancy_threshold: float | None = None,
    fisher_alpha: float = 2000.0,
    anchor: Anchor | None = None,
) -> Method:
    threshold = 0.05 * math.sqrt(1000 / num_classes) if redundancy_threshold is None else redundancy_threshold
    if fisher_alpha and anchor is None:
        raise ValueError("EATA's penalty needs an anchor from public data. Give one, or set fisher_alpha=0.")

    def loss(logits: jax.Array) -> jax.Array:
        return entropy(logits) * confidence_weight(entropy(logits), num_classes)

    def penalty(adapted: dict[str, jax.Array]) -> jax.Array:
        assert anchor is not None
        terms = [(anchor.fisher[name] * (value - anchor.source[name]) ** 2).sum() for name, value in adapted.items()]
        return fisher_alpha * jnp.stack(terms).sum()

    def keep(seen: running_mean.RunningMean, logits: jax.Array) -> jax.Array:
        similarity = optax.cosine_similarity(jax.nn.softmax(logits), seen.value, epsilon=1e-16)
        novel = ~seen.started | (jnp.abs(similarity) < threshold)
        return (entropy(logits) < 0.4 * math.log(num_classes)) & novel

    return Method(
        Objective(loss, penalty=penalty if fisher_alpha else None),
        Selection(lambda: running_mean.empty((num_classes,)), keep, observe=jax.nn.softmax, update=running_mean.update),
    )

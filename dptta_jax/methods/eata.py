"""EATA (Niu et al., 2022): learn from confident images unlike those seen before, and stay near the source model."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dptta_jax.methods import running_mean
from dptta_jax.methods.entropies import confidence_weight, entropy
from dptta_jax.methods.inputs import Public
from dptta_jax.methods.records import Method, Objective, Selection
from dptta_jax.output import Output


class Anchor(NamedTuple):
    """The source model's adapted tensors, and their Fisher information on public data, by name."""

    source: dict[str, jax.Array]
    fisher: dict[str, jax.Array]


def eata(num_classes: int, redundancy_threshold: float | None = None, fisher_alpha: float = 2000.0) -> Method:
    threshold = 0.05 * math.sqrt(1000 / num_classes) if redundancy_threshold is None else redundancy_threshold

    def loss(logits: jax.Array) -> jax.Array:
        return entropy(logits) * confidence_weight(entropy(logits), num_classes)

    def penalty(adapted: dict[str, jax.Array], anchor: Anchor) -> jax.Array:
        terms = [(anchor.fisher[name] * (value - anchor.source[name]) ** 2).sum() for name, value in adapted.items()]
        return fisher_alpha * jnp.stack(terms).sum()

    def keep(seen: running_mean.RunningMean, logits: jax.Array) -> jax.Array:
        similarity = optax.cosine_similarity(jax.nn.softmax(logits), seen.value, epsilon=1e-16)
        novel = ~seen.started | (jnp.abs(similarity) < threshold)
        return (entropy(logits) < 0.4 * math.log(num_classes)) & novel

    return Method(
        Objective(loss, penalty=penalty, prepare=fisher_anchor) if fisher_alpha else Objective(loss),
        Selection(lambda: running_mean.empty((num_classes,)), keep, observe=jax.nn.softmax, update=running_mean.update),
    )


def fisher_anchor(public: Public) -> Anchor:
    """The mean, over public batches, of the squared gradient of the cross-entropy against the model's own argmax."""

    def own_cross_entropy(logits: jax.Array) -> jax.Array:
        return -jax.nn.log_softmax(logits)[logits.argmax()]

    def gradient(model: Callable[..., Output], image: jax.Array) -> dict[str, jax.Array]:
        return jax.grad(lambda adapted: own_cross_entropy(model(image, adapted).logits))(public.adapted)

    batches = [mean for mean, _ in public.batch_means(gradient)]
    return Anchor(public.adapted, jax.tree.map(lambda *means: np.square(means).mean(0), *batches))

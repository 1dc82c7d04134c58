"""The one vector that a private step releases: the gradient and the statistics, side by side.

One image adds C · [√(1 − Σs) clip(g)/C, √s₁ clip(t₁)/C₁, ...], whose norm is C at most. So one draw of noise covers
all of it, and the guarantee is that of the gradient alone.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from dptta_jax.adapt.adaptation import Adaptation
from dptta_jax.adapt.state import Hyper
from dptta_jax.methods.records import Objective
from dptta_jax.privacy.clipping import weighted_clipped_sum
from dptta_jax.trees import PyTree


def gradient_weight(objective: Objective) -> float:
    """The noise on the gradient is σ·C over this."""
    return math.sqrt(1 - sum(statistic.share for statistic in objective.statistics)) if objective.learns else 0.0


class Release:
    def __init__(self, adaptation: Adaptation) -> None:
        self._learns, self._statistics = adaptation.objective.learns, adaptation.objective.statistics
        self._theta = adaptation.network.source
        shares = [statistic.share for statistic in self._statistics]
        self._gradient_weight = gradient_weight(adaptation.objective)
        self._weights = [math.sqrt(share / (1 if self._learns else sum(shares))) for share in shares]
        self._like = (self._theta if self._learns else (), list(adaptation.measures))
        self.size = sum(leaf.size for leaf in jax.tree.leaves(self._like))

    def bound(self, hyper: Hyper) -> jax.Array:
        """On the norm of what one image adds."""
        return hyper.clip_norm if self._learns else jnp.float32(1)

    def summed(self, grads: jax.Array, measured: list[PyTree], weights: jax.Array, hyper: Hyper) -> jax.Array:
        """Over some images. One with anything that is not finite adds zero to every part."""
        if self._statistics:
            weights *= jax.vmap(lambda *one: jnp.isfinite(ravel_pytree(one)[0]).all())(grads, measured)
        summed = functools.partial(weighted_clipped_sum, weights=weights)
        parts = [self._gradient_weight * summed(grads, hyper.clip_norm).total] if self._learns else []
        for statistic, values, weight in zip(self._statistics, measured, self._weights, strict=True):
            unit = ravel_pytree(summed(values, statistic.clip_norm).total)[0] / statistic.clip_norm
            parts.append(weight * self.bound(hyper) * unit)
        return jnp.concatenate(parts)

    def split(self, mean: jax.Array, hyper: Hyper, noise: jax.Array) -> tuple[jax.Array, list[PyTree], list[jax.Array]]:
        """Δ, each statistic's mean, and its noise level, in their own units. `noise` is σ / B."""
        gradient, parts = ravel_pytree(self._like)[1](mean)
        scales = [
            statistic.clip_norm / weight for statistic, weight in zip(self._statistics, self._weights, strict=True)
        ]

        def rescaled(part: PyTree, scale: float) -> PyTree:
            return jax.tree.map(lambda leaf: leaf / self.bound(hyper) * scale, part)

        delta = gradient / self._gradient_weight if self._learns else jnp.zeros_like(self._theta)
        return delta, list(map(rescaled, parts, scales)), [noise * scale for scale in scales]

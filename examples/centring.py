"""Centres the logits: moves the head's bias until no class leads on average. It suits an even mix of classes."""

import numpy as np

from dptta_jax import Context, Observation, Phase, Query, Recipe, Release


def centring(num_classes: int, rounds: int = 3, clip_norm: float = 5.0) -> Recipe:
    def measure(offset: np.ndarray, observation: Observation) -> np.ndarray:
        logits = observation.output.logits
        return logits - logits.mean() - offset

    def update(offset: np.ndarray, release: Release, context: Context) -> np.ndarray:
        signal = np.square(release.mean).mean()
        return offset + release.mean * max(0, 1 - release.noise**2 / signal)  # less the part that is noise

    def propose(offset: np.ndarray, context: Context) -> dict[str, np.ndarray]:
        bias = f"{context.anatomy.head}.bias"
        return {bias: context.candidate[bias] - offset}

    return Recipe([Phase(Query(measure, update, propose=propose, clip_norm=clip_norm), rounds, name="centring")])

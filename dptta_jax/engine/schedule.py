"""Which images each round reads, and the noise that pays for it. Both are fixed before any image is read.

A round with noise f·σ costs each image that it reads (2/fσ)² of μ². Over a whole recipe that must not exceed (2/σ)².
"""

import math
from typing import NamedTuple

import numpy as np

from dptta_jax.methods.phases import Phase, Query, Recipe


class Round(NamedTuple):
    length: int | None  # in batches; None has no end
    noise: float = 1.0  # the factor on σ
    batches: tuple[int, ...] = ()  # of a folder, in the order in which they are read


def schedule(recipe: Recipe, batch_size: int, folder: int | None) -> list[list[Round]]:
    """The rounds of each phase. `folder` is the count of batches that can be read again, or None online."""
    if folder is None:
        # Each arrival is in one round alone, so every round has the whole budget.
        alone = len(recipe.phases) == 1
        return [[Round(_arrivals(phase, batch_size, alone))] * len(phase.weights) for phase in recipe.phases]
    return [_rereading(*pair, batch_size, folder) for pair in zip(recipe.phases, recipe.shares, strict=True)]


def _arrivals(phase: Phase, batch_size: int, alone: bool) -> int | None:
    if phase.images is None and alone and not isinstance(phase.work, Query):
        return None
    return math.ceil((phase.images or 1) / batch_size)


def _rereading(phase: Phase, share: float, batch_size: int, folder: int) -> list[Round]:
    length = min(folder, math.ceil(phase.images / batch_size)) if phase.images else folder
    # A part of the folder is drawn from all over it, since the folder may be sorted by class.
    order = np.arange(folder) if length == folder else np.random.default_rng(0).permutation(folder)
    reads = [order[(number * length + np.arange(length)) % folder] for number in range(len(phase.weights))]
    cost = np.zeros(folder)
    for batches, weight in zip(reads, phase.weights, strict=True):
        cost[batches] += weight
    return [
        Round(length, math.sqrt(cost.max() / (weight * share)), tuple(batches.tolist()))
        for batches, weight in zip(reads, phase.weights, strict=True)
    ]

"""What it costs when a stream shows one record more than once. The stream's order is public, so this may read it."""

import math
from collections.abc import Sequence

import numpy as np

from dptta_jax.privacy.strategies import Strategy


def content_cost(cancels: bool) -> float:
    """The factor on μ for knowing pictures by their content, and learning from the first copy of each alone.

    Replacing a picture changes one term by 2C, and takes out that of a later copy of the new picture. If that picture's
    two terms cancel when they are in one sum, and different sums have independent noise, the squares add.
    """
    return (math.hypot(2, 1) if cancels else 2 + 1) / 2


def repeat_cost(epochs: Sequence[np.ndarray], strategy: Strategy) -> float:
    """A bound on the factor by which repeats multiply μ, for the worst record.

    Each noise epoch is an array [steps, batch] of record numbers, with -1 for padding. The noise must be scaled for
    the longest of them.
    """
    steps = max(len(epoch) for epoch in epochs)
    squared = np.zeros(max(int(epoch.max()) for epoch in epochs) + 1)
    for epoch in epochs:
        records, step_of = epoch[epoch >= 0], np.nonzero(epoch >= 0)[0]
        counts = np.bincount(records, minlength=len(squared))
        order = np.argsort(records, kind="stable")
        gaps = np.diff(step_of[order])[np.diff(records[order]) == 0]
        min_gap = int(gaps.min()) if len(gaps) else steps
        for count in np.unique(counts[counts > 0]):
            # Epochs have independent noise, so a record's μ² add across them.
            squared[counts == count] += strategy.repeat_cost(int(count), min_gap, steps) ** 2
    return math.sqrt(squared.max())

"""Confidence intervals for the difference between two models' accuracies on the same images."""

from collections.abc import Sequence

import numpy as np
import scipy.special

LEVEL = 0.95


def totals(differences: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The count of independent units, and the sums of their differences and of the squares of those.

    A difference is +1 for an image that only the adapted model gets right, and −1 for one that only the source does.
    The images of a group, such as the versions of one photo, are one unit.
    """
    group_of = np.unique(groups, return_inverse=True)[1]
    sizes, mean = np.bincount(group_of), differences.mean()
    units = mean + (np.bincount(group_of, differences) - mean * sizes) / sizes.mean()
    return np.array([len(units), units.sum(), (units**2).sum()])


def paired_interval(strata: Sequence[np.ndarray] | np.ndarray, margin: float = 0.0) -> tuple[float, float]:
    """Of the mean gain over the strata, in points, from the `totals` of each. `margin` adds standard errors.

    It is Wald's interval after one image is added in each model's favour (Bonett and Price's adjustment), with
    Student's t at Welch's degrees of freedom, so that a handful of images of a rare class settles nothing.
    """
    counts, sums, squares = np.transpose(strata)
    added = 2 / len(counts)
    means = sums / (counts + added)
    variances = ((squares + added) / (counts + added) - means**2) / (counts + added)
    freedom = variances.sum() ** 2 / (variances**2 / np.maximum(counts - 1, 1)).sum()
    half = (scipy.special.stdtrit(freedom, (1 + LEVEL) / 2) + margin) * np.sqrt(variances.sum()) / len(counts)
    return 100 * max(float(means.mean() - half), -1.0), 100 * min(float(means.mean() + half), 1.0)

"""Between σ and (ε, δ), for one pass over the data under replace-one adjacency.

The whole run is a single Gaussian mechanism with μ = 2/σ: there is no composition over steps, and no sampling.
"""

import functools
import math
from collections.abc import Iterable

SMALLEST_DELTA = 1e-15  # the accountant's tails are cut not far below this
_PLD_OVERFLOWS = 500.0


def noise_multiplier_for(epsilon: float, delta: float = 1e-6, *, max_appearances: int = 1) -> float:
    """The smallest σ, rounded up to six places, for which one pass is (ε, δ)-DP, with either kind of noise.

    `max_appearances` is how often one record may appear, anywhere in the stream.

    >>> round(noise_multiplier_for(epsilon=10, delta=1e-6), 4)
    1.0822
    """
    _check(delta, max_appearances)
    if not 0 < epsilon < math.inf:
        raise ValueError(f"epsilon must be a finite number above 0, not {epsilon}. Try 1 (strong) to 20 (weak).")
    return calibrate(float(epsilon), float(delta), float(max_appearances))


def epsilon_for(noise_multiplier: float, delta: float = 1e-6, *, max_appearances: int = 1) -> float:
    """The ε of one pass at this σ, by dp-accounting's PLD accountant. It is infinite for σ = 0.

    >>> round(epsilon_for(noise_multiplier=8.594, delta=1e-6), 2)
    0.98
    """
    _check(delta, max_appearances)
    if not 0 <= noise_multiplier < math.inf:
        raise ValueError(f"noise_multiplier must be a finite number of 0 or more, not {noise_multiplier}.")
    return _epsilon(float(noise_multiplier) / max_appearances, float(delta))


def calibrate(epsilon: float, delta: float, repeat_cost: float) -> float:
    """σ for a record whose repeats multiply μ by `repeat_cost`."""
    import dp_accounting  # slow to import

    sigma = math.ceil(2 * dp_accounting.get_sigma_gaussian(epsilon, delta) * repeat_cost * 1e6) / 1e6
    raise_by = 1e-6
    while _epsilon(sigma / repeat_cost, delta) > epsilon:
        sigma, raise_by = round(sigma + raise_by, 6), 2 * raise_by
    return sigma


def composed_epsilon(noise_multipliers: Iterable[float], delta: float) -> float:
    """The ε of releasing several runs on the same records: their μ² add."""
    sigmas = list(noise_multipliers)
    return math.inf if 0 in sigmas else epsilon_for(sum(sigma**-2 for sigma in sigmas) ** -0.5, delta)


@functools.lru_cache(maxsize=1024)
def _epsilon(sigma: float, delta: float) -> float:
    import dp_accounting

    if sigma < 1e-6:
        return math.inf
    analytic = float(dp_accounting.get_epsilon_gaussian(sigma / 2, delta))
    if not 0 < analytic < _PLD_OVERFLOWS:
        return analytic
    # The accountant is exact on its grid, so a grid through the analytic value is both tight and quick.
    # It doubles the sensitivity for REPLACE_ONE itself.
    accountant = dp_accounting.pld.PLDAccountant(dp_accounting.NeighboringRelation.REPLACE_ONE, analytic / 500)
    accountant.compose(dp_accounting.GaussianDpEvent(sigma))
    return max(analytic, float(accountant.get_epsilon(delta)))


def _check(delta: float, max_appearances: int) -> None:
    if not SMALLEST_DELTA <= delta < 1:
        raise ValueError(f"delta must be at least {SMALLEST_DELTA} and below 1, not {delta}. The usual value is 1e-6.")
    if max_appearances < 1 or max_appearances != int(max_appearances):
        raise ValueError(f"max_appearances must be a whole number of 1 or more, not {max_appearances}.")

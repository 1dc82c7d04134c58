"""Between σ and (ε, δ).

Without sampling, the whole run is a single Gaussian mechanism under replace-one adjacency, with μ = 2/σ times the
cost of a record's repeats. With Poisson sampling, the steps compose under add-or-remove adjacency.
"""

import functools
import math
from collections.abc import Iterable

from dptta_jax.privacy.checks import check_rate, whole_count, whole_steps
from dptta_jax.privacy.sampling import calibrate_sampled, sampled_epsilon
from dptta_jax.privacy.strategies import FOR_MOMENTUM, FOR_PLAIN_SGD, INDEPENDENT, Strategy, strategy_for

SMALLEST_DELTA = 1e-15  # the accountant's tails are cut not far below this
_PLD_OVERFLOWS = 500.0


class NarrowlyPriced(float):
    """A σ that is enough for some kinds of noise only, so that `clip_and_noise` can refuse the others."""

    strategies: tuple[Strategy, ...]
    sampled: bool


def noise_multiplier_for(
    epsilon: float,
    delta: float = 1e-6,
    *,
    max_appearances: int = 1,
    sampling_rate: float | None = None,
    steps: int | None = None,
    min_separation: int | None = None,
    noise: str | None = None,
    momentum: float | None = None,
) -> float:
    """The smallest σ, rounded up to six places, for which a run is (ε, δ)-DP. By default the run is one pass.

    >>> round(noise_multiplier_for(epsilon=10, delta=1e-6), 4)
    1.0822

    Args:
        max_appearances: how often one record may appear. Without `min_separation`, anywhere in the stream.
        sampling_rate: for `poisson_batches`, with `steps`. The guarantee is then for adding or removing one record,
            not for replacing one, and for independent noise only.
        steps: the length of the whole run. A fraction is rounded up, as in `poisson_batches`.
        min_separation: the fewest steps between two appearances: for epochs in a fixed order, the steps of an epoch.
        noise: with `min_separation`, the noise that `clip_and_noise` is given. None covers either.
        momentum: likewise.
    """
    _check_delta(delta)
    if not 0 < epsilon < math.inf:
        raise ValueError(f"epsilon must be a finite number above 0, not {epsilon}. Try 1 (strong) to 20 (weak).")
    if steps is not None and not whole_steps(steps):
        raise ValueError("steps is 0, and such a run needs no noise. Give the length of the whole run.")
    strategies = _strategies(noise, momentum)
    if sampling_rate is not None:
        run = _sampled_run(sampling_rate, steps, max_appearances, min_separation, noise)
        sigma, strategies = calibrate_sampled(float(epsilon), float(delta), *run), (INDEPENDENT,)
    else:
        sigma = calibrate(float(epsilon), float(delta), _cost(max_appearances, min_separation, steps, strategies))
        if min_separation is None or max_appearances == 1 or strategies == _strategies(None, None):
            return sigma
    priced = NarrowlyPriced(sigma)
    priced.strategies, priced.sampled = strategies, sampling_rate is not None
    return priced


def epsilon_for(
    noise_multiplier: float,
    delta: float = 1e-6,
    *,
    max_appearances: int = 1,
    sampling_rate: float | None = None,
    steps: int | None = None,
    min_separation: int | None = None,
    noise: str | None = None,
    momentum: float | None = None,
) -> float:
    """The ε of a run at this σ, by dp-accounting's PLD accountant. It is infinite for σ = 0.

    The keywords are those of `noise_multiplier_for`.

    >>> round(epsilon_for(noise_multiplier=8.594, delta=1e-6), 2)
    0.98
    """
    _check_delta(delta)
    if not 0 <= noise_multiplier < math.inf:
        raise ValueError(f"noise_multiplier must be a finite number of 0 or more, not {noise_multiplier}.")
    sigma, strategies = float(noise_multiplier), _strategies(noise, momentum)
    if sampling_rate is not None:
        run = _sampled_run(sampling_rate, steps, max_appearances, min_separation, noise)
        return sampled_epsilon(sigma, float(delta), *run)
    cost = _cost(max_appearances, min_separation, steps, strategies)
    return _epsilon(sigma / cost, float(delta)) if cost else 0.0


@functools.lru_cache(maxsize=1024)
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


def _strategies(noise: str | None, momentum: float | None) -> tuple[Strategy, ...]:
    """Those that `clip_and_noise` may be using."""
    if noise is not None and strategy_for(noise) == INDEPENDENT:
        return (INDEPENDENT,)
    return (FOR_PLAIN_SGD, FOR_MOMENTUM) if momentum is None else (strategy_for("correlated", momentum),)


def _cost(appearances: int, separation: int | None, steps: int | None, strategies: tuple[Strategy, ...]) -> float:
    appearances = whole_count("max_appearances", appearances)
    if separation is None:
        if steps is not None:
            raise ValueError("steps needs sampling_rate, or min_separation. For a single pass, leave it out.")
        return float(appearances)
    separation = whole_count("min_separation", separation)
    if steps is None:
        raise ValueError("min_separation needs steps, the length of the whole run, and max_appearances, its epochs.")
    if not (steps := whole_steps(steps)):
        return 0.0
    if appearances == 1 and steps > separation:
        raise ValueError(
            f"{steps} steps at a min_separation of {separation} are {math.ceil(steps / separation)} epochs. "
            "Give that count as max_appearances."
        )
    return max(strategy.repeat_cost(appearances, separation, steps) for strategy in (INDEPENDENT, *strategies))


def _sampled_run(
    rate: float, steps: int | None, appearances: int, separation: int | None, noise: str | None
) -> tuple[float, int]:
    check_rate(rate)
    if steps is None:
        raise ValueError("sampling_rate needs steps: the count of batches in the whole run, epochs / sampling_rate.")
    if noise == "correlated":
        raise ValueError(
            "Poisson sampling is accounted for independent noise only. For correlated noise, use a fixed order, "
            "and give max_appearances, min_separation and steps."
        )
    if appearances != 1 or separation is not None:
        raise ValueError(
            "With sampling_rate, steps pays for every epoch. Leave out max_appearances and min_separation."
        )
    return float(rate), whole_steps(steps)


def _check_delta(delta: float) -> None:
    if not SMALLEST_DELTA <= delta < 1:
        raise ValueError(f"delta must be at least {SMALLEST_DELTA} and below 1, not {delta}. The usual value is 1e-6.")

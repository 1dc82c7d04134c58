"""Chooses the noise strategy for an optimizer. Any choice has the same guarantee; a good one piles up less noise."""

import functools

from dptta_jax.privacy.strategies import FOR_MOMENTUM, FOR_PLAIN_SGD, Strategy, strategy_for

_LONGEST_COMPARED = 2000


@functools.lru_cache(maxsize=256)
def fitted_strategy(noise: str, momentum: float, pull: float, steps: int | None) -> Strategy:
    """A pull forgets old noise by itself, so the strategy need not pay to cancel it: its memory fades too."""
    if not pull or noise != "correlated":
        return strategy_for(noise, momentum)
    fades = [(1 - pull) ** power for power in (0.5, 1, 2, 4)]
    candidates = [_faded(base, fade) for base in (FOR_PLAIN_SGD, FOR_MOMENTUM) for fade in fades]
    horizon = min(steps or _LONGEST_COMPARED, _LONGEST_COMPARED)

    def piled_up(strategy: Strategy) -> float:
        longer = strategy.column_norm(steps) / strategy.column_norm(horizon)
        return longer * strategy.piled_up_noise(horizon, momentum, pull)

    return min(candidates, key=piled_up)


def _faded(strategy: Strategy, fade: float) -> Strategy:
    """Multiplies entry t of the first column by fade ** t."""
    return Strategy(*(tuple(fade * value for value in values) for values in (strategy.decays, strategy.scales)))

"""An attack on the noise's tails, which a linear test cannot see.

A Gaussian made from one float32 has few values in its tails, and then none. An output out there can come from one
stream only. The generator is the same at every σ, so this plays at a small ε, which few runs can refute.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.stats import binomtest

from dptta_jax.auditing.attack import SIGNIFICANCE
from dptta_jax.privacy.accounting import noise_multiplier_for
from dptta_jax.privacy.clipping import ClippedSum
from dptta_jax.privacy.transforms import clip_and_noise

EPSILON, DELTA = 1.0, 1e-6
MOST_RUNS = 2**22
_TAIL = 2.5  # standard deviations


class TailFinding(NamedTuple):
    runs: int  # scored, on each of the two streams
    right: int  # runs of the first stream that the attacker took for it
    wrong: int  # runs of the second that it took for the first
    lower_bound: float  # on ε, by Clopper-Pearson

    @property
    def is_violation(self) -> bool:
        return self.lower_bound > EPSILON


def attack_tails(
    runs: int, transform: Callable[[float, float], optax.GradientTransformation] = clip_and_noise
) -> TailFinding:
    """The streams' gradients are C and −C on one value. After runs of its own, the attacker names the first stream
    for an output that it has seen in that stream's upper tail, or that is above all that it has seen of the second.
    """
    sigma = noise_multiplier_for(EPSILON, DELTA)
    tx = transform(1.0, sigma)
    update = jax.jit(tx.update)

    def play(gradient: float) -> np.ndarray:
        # Each value has noise of its own, so one update of many values is many runs.
        summed = ClippedSum(jnp.full(runs, gradient), jnp.float32(1), jnp.float32(1))
        return np.asarray(update(summed, tx.init(summed.total))[0])

    practice, ceiling = play(1.0), play(-1.0).max()
    seen = practice[practice > 1 + _TAIL * sigma]
    right, wrong = (int((np.isin(out, seen) | (out > ceiling)).sum()) for out in (play(1.0), play(-1.0)))
    found, false = (binomtest(count, runs).proportion_ci(1 - SIGNIFICANCE) for count in (right, wrong))
    return TailFinding(runs, right, wrong, float(np.log(max(1, (found.low - DELTA) / false.high))))

"""Poisson sampling: its batches, and the ε of many steps on them, under add-or-remove adjacency."""

import functools
import math
import operator
import secrets
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dptta_jax.privacy.checks import check_rate, whole_count, whole_steps

_SMALLEST_SIGMA = 0.1  # below it the accountant's grid outgrows memory, and ε is in the tens or more


class PoissonBatch(NamedTuple):
    """As sensitive as the data, and so is its size. Padding has index 0, and False in `mask`."""

    indices: np.ndarray
    mask: np.ndarray

    def __repr__(self) -> str:
        return "PoissonBatch(<secret>)"


def poisson_batches(
    num_examples: int, sampling_rate: float, steps: int, *, multiple: int | None = None, seed: int | None = None
) -> Iterator[PoissonBatch]:
    """`steps` pairs (indices, mask), each of which holds each example with probability `sampling_rate`.

    Take a step on every batch, also on an empty one. No batch is cut short: each is padded to a multiple of
    `multiple`, by default about twice the spread of their sizes, so that a step compiles for about four shapes.
    The sampling is secret, as the guarantee needs, unless `seed` makes it reproducible.

    >>> indices, mask = next(poisson_batches(60_000, sampling_rate=256 / 60_000, steps=4688))
    >>> len(indices) % 32, indices.shape == mask.shape
    (0, True)
    """
    from jax_privacy import batch_selection  # slow to import
    from randomgen import ChaCha

    num_examples, steps = whole_count("num_examples", num_examples), whole_steps(steps)
    check_rate(sampling_rate)
    if multiple is None:
        spread = math.sqrt(num_examples * sampling_rate * (1 - sampling_rate))
        multiple = 2 ** math.ceil(math.log2(max(8, 2 * spread)))
    multiple = whole_count("multiple", multiple)
    # numpy's own generators are not cryptographic.
    key = secrets.randbits(256) if seed is None else operator.index(seed) % 2**256
    generator = np.random.Generator(ChaCha(key=key, rounds=20))
    sampler = batch_selection.CyclicPoissonSampling(
        float(sampling_rate), steps, partition_type=batch_selection.PartitionType.INDEPENDENT
    )
    return (_padded(chosen, multiple) for chosen in sampler.batch_iterator(num_examples, generator))


def _padded(chosen: np.ndarray, multiple: int) -> PoissonBatch:
    length = multiple * max(1, math.ceil(len(chosen) / multiple))
    return PoissonBatch(np.pad(chosen.astype(np.int64), (0, length - len(chosen))), np.arange(length) < len(chosen))


@functools.lru_cache(maxsize=1024)
def sampled_epsilon(sigma: float, delta: float, rate: float, steps: int) -> float:
    """By the PLD accountant; or by the looser Rényi one where that gives out, at a tiny σ or δ."""
    import dp_accounting  # slow to import

    if not steps:
        return 0.0
    if sigma < 1e-6:
        return math.inf
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(sigma))
    run = dp_accounting.SelfComposedDpEvent(step, steps)
    adjacency = dp_accounting.NeighboringRelation.ADD_OR_REMOVE_ONE
    # Whole orders always converge. They lose much only at a large ε, which the next two cover.
    orders = [*range(2, 65), 128, 256, 512, 1024]
    loose = float(dp_accounting.rdp.RdpAccountant(orders, adjacency).compose(run).get_epsilon(delta))
    loose = min(loose, float(dp_accounting.get_epsilon_gaussian(sigma / math.sqrt(steps), delta)))
    if sigma < _SMALLEST_SIGMA or loose > 1e4:
        return loose
    # Any grid gives an upper bound. This is the accountant's own, but coarser where a step's losses spread widely.
    grid = 1e-4 * max(1, (0.6 / sigma) ** 3, min(loose, 1000) / 50)
    return min(loose, float(dp_accounting.pld.PLDAccountant(adjacency, grid).compose(run).get_epsilon(delta)))


def calibrate_sampled(epsilon: float, delta: float, rate: float, steps: int) -> float:
    from scipy.optimize import brentq

    def excess(sigma: float) -> float:
        return math.log((sampled_epsilon(sigma, delta, rate, steps) + 1e-12) / epsilon)

    low, high = 0.7, 1.0
    while excess(high) > 0:
        low, high = high, 2 * high
    while excess(low) <= 0:
        low, high = max(0.7 * low, 1e-6), low
        if high == low:
            return low
    sigma, raise_by = math.ceil(brentq(excess, low, high, xtol=1e-6) * 1e6) / 1e6, 1e-6
    while sampled_epsilon(sigma, delta, rate, steps) > epsilon:
        sigma, raise_by = round(sigma + raise_by, 6), 2 * raise_by
    return sigma

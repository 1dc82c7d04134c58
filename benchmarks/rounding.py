"""Measures what float32 leaves of the guarantee on this backend, and the noise's cost: python benchmarks/rounding.py"""

import time

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax import clip_and_noise, clipped_sum, epsilon_for, noise_multiplier_for
from dptta_jax.privacy.gaussian import GRID, normal_steps
from dptta_jax.privacy.noise import DRIFT, MARGIN, correlate, drift_budget
from dptta_jax.privacy.strategies import FOR_MOMENTUM

VALUES = 38_400  # that Tent adapts in ViT-B/16
BUDGETS = (1, 10, 20)
HALF, BLUR = 12 * 2**20, 2**16  # in grid steps


def sampler_distribution() -> np.ndarray:
    """The probability of each grid step, by going through the sampler's inputs, an octave of them at a time."""

    @jax.jit
    def octave(zeros: jax.Array, leading: jax.Array) -> jax.Array:
        place, shift = jnp.divmod(zeros, 32)
        row = jnp.arange(5, dtype=jnp.uint32)[:, None]
        words = jnp.where(row == place, leading >> shift, jnp.where(row == place + 1, leading << (32 - shift), 0))
        return normal_steps(words).astype(jnp.int32)

    sizes = np.zeros(HALF)
    for zeros in range(64):
        bits = 23 if zeros < 6 else 20  # all floats where each step has few, and further out every eighth
        leading = (np.arange(2**bits, dtype=np.uint32) + 2**bits) << (31 - bits)
        counts = np.bincount(octave(np.uint32(zeros), leading))
        sizes[: len(counts)] += counts * 2.0 ** (-zeros - bits - 2)
    left = np.concatenate([sizes[:0:-1], [2 * sizes[0]], sizes[1 : 2 * BLUR]])
    for _ in range(2):  # summed from the tail inwards, which keeps the small probabilities exact
        sums = np.concatenate([np.zeros(BLUR), np.cumsum(left)])
        left = (sums[BLUR:] - sums[:-BLUR]) / BLUR
    left = left[BLUR - 1 : BLUR - 1 + HALF]
    return np.concatenate([left, left[-2::-1]])


def sampler() -> None:
    mass = sampler_distribution()
    inner = np.arange(HALF - 7 * 2**20, HALF + 7 * 2**20)
    logs, weights = np.log(np.maximum(mass, 1e-300)), mass[inner]
    ratios = []
    for shift in (4**power for power in range(11)):
        loss = logs[inner] - logs[inner + shift]
        ratios.append(np.sqrt(weights @ (loss - weights @ loss) ** 2) / (shift * GRID))
    print(f"The loss's spread over a Gaussian's, at shifts of 1 to 2^20 steps: {min(ratios):.5f} to {max(ratios):.5f}")
    for epsilon in BUDGETS:
        shift = int(np.ceil(2 / (noise_multiplier_for(epsilon) * MARGIN * GRID)))
        delta = np.maximum(mass[:-shift] - np.exp(epsilon) * mass[shift:], 0).sum() + mass[-shift:].sum()
        print(f"δ for ±C on one value, at ε = {epsilon}: {delta:.3e}")


def sensitivity() -> None:
    """Gradients that all point one way make the largest sums, and so the largest rounding errors."""
    random = np.random.default_rng(0)
    summed = jax.jit(lambda first, rest: clipped_sum(jnp.concatenate([first[None], rest]), 1.0).total)
    for batch, tries in ((64, 20), (4096, 2)):
        moves = []
        for _ in range(tries):
            shared = random.standard_normal(VALUES, np.float32)
            rest = jnp.asarray(shared + 0.1 * random.standard_normal((batch - 1, VALUES), np.float32))
            moves.append(np.linalg.norm(np.float64(summed(shared, rest)) - np.float64(summed(-shared, rest))) / 2)
        print(f"One example's largest move of a sum of {batch}, over 2C: 1 {max(moves) - 1:+.1e}")


def correlated(width: int = 256) -> None:
    """The white noise that gives a neighbour the very same outputs. Its distance from the first is the true μ."""

    def step(buffers: tuple, inputs: tuple) -> tuple[tuple, jax.Array]:
        white, moved = inputs
        released, first = correlate(FOR_MOMENTUM, white, buffers[0])
        other = released + moved - correlate(FOR_MOMENTUM, 0 * white, buffers[1])[0]
        return (first, correlate(FOR_MOMENTUM, other, buffers[1])[1]), other - white

    for steps in (781, 11_715, 32_768):
        white = np.float32(np.round(np.random.default_rng(0).standard_normal((steps, width)) / GRID))
        found, drifts = [], []
        for epsilon in BUDGETS:
            sigma, moved = noise_multiplier_for(epsilon), np.zeros_like(white)
            scale = MARGIN * FOR_MOMENTUM.column_norm(steps) * float(drift_budget(steps, VALUES, sigma)[1])
            shift = 2 / (sigma * scale * VALUES**0.5 * GRID)
            moved[0] = whole = round(shift)
            apart = np.float64(jax.lax.scan(step, (jnp.zeros((4, width)),) * 2, (white, moved))[1])
            mu = np.linalg.norm(apart) * shift / whole * GRID * (VALUES / width) ** 0.5
            drifts.append(np.mean((apart - whole * FOR_MOMENTUM.column(steps)[:, None]) ** 2) * GRID**2)
            found.append(f"{epsilon_for(2 / mu):.4f}")
        print(f"ε with correlated noise over {steps:,} steps, for a stated {BUDGETS}: {', '.join(found)}")
        print(f"The drift in μ² for each value and step: {max(drifts):.1e}, where {DRIFT:.1e} is paid for")


def cost(repeats: int = 200) -> None:
    summed = clipped_sum(jnp.ones((1, VALUES)), 1.0)
    for noise in ("independent", "correlated"):
        tx = clip_and_noise(1.0, 1.0, noise=noise)
        update, state = jax.jit(tx.update), tx.init(summed.total)
        jax.block_until_ready(update(summed, state))
        start = np.array([time.process_time(), time.perf_counter()])
        for _ in range(repeats):
            _, state = jax.block_until_ready(update(summed, state))
        cpu, wall = ([time.process_time(), time.perf_counter()] - start) * 1000 / repeats
        print(f"A step's {noise} noise: {cpu:.2f} ms of CPU time, {wall:.2f} ms by the clock")


if __name__ == "__main__":
    print(f"{VALUES:,} values, on {jax.default_backend()}")
    for part in (cost, sampler, sensitivity, correlated):
        part()

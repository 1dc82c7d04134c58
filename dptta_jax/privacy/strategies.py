"""Strategy matrices for correlated noise, and what they make one record's influence cost.

A strategy M is lower-triangular Toeplitz, with first column (1, Σ scale, Σ scale·decay, Σ scale·decay², ...).
The noise of step t is s · (M⁻¹ξ)_t, where s is M's largest column norm.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

NOISE_KINDS = ("independent", "correlated")


@dataclasses.dataclass(frozen=True)
class Strategy:
    """A buffered linear Toeplitz matrix. With no buffers it is the identity: independent noise."""

    decays: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()

    def _as_run(self, dtype: type) -> tuple[np.ndarray, np.ndarray]:
        # The noise is made in float32, so every norm is that of the rounded matrix.
        return np.array(self.decays, np.float32).astype(dtype), np.array(self.scales, np.float32).astype(dtype)

    def column(self, steps: int) -> np.ndarray:
        decays, scales = self._as_run(np.float64)
        return np.append(1.0, decays ** np.arange(steps - 1)[:, None] @ scales)

    def column_norm(self, steps: Any) -> Any:
        """s for a noise epoch of `steps` steps, which may be traced; for None, its limit, which covers any length."""
        decays, scales = self._as_run(np.float64)
        ratios = np.outer(decays, decays)
        limits = np.outer(scales, scales) / (1 - ratios)
        if steps is None:
            return math.sqrt(1 + limits.sum())
        if isinstance(steps, jax.Array):
            return jnp.sqrt(1 - (limits * jnp.expm1((steps - 1) * np.log(ratios))).sum()).astype(jnp.float32)
        return math.sqrt(1 + (limits * (1 - ratios ** (steps - 1))).sum())

    def streaming(self) -> Any:
        """M as one of jax-privacy's streaming matrices."""
        from jax_privacy.matrix_factorization.buffered_toeplitz import BufferedToeplitz  # slow to import

        decays, scales = self._as_run(np.float32)
        return BufferedToeplitz(buf_decay=decays, output_scale=scales).as_streaming_matrix()

    def repeat_cost(self, appearances: int, min_gap: int, steps: int) -> float:
        """The factor on μ for a record seen `appearances` times in one noise epoch, `min_gap` or more steps apart."""
        if appearances == 1 or min_gap == 0:
            return float(appearances)
        if not self.decays:
            return math.sqrt(appearances)
        # Entries fall down a column, so the worst record comes as early and as often as it may (McMahan et al., 2024).
        # jax-privacy computes this on a device, in a float64 that a TPU lacks.
        column, total = self.column(steps), np.zeros(steps)
        for start in range(0, steps, min_gap)[:appearances]:
            total[start:] += column[: steps - start]
        # No less than in separate noise epochs, since the noise may start one early.
        return max(float(np.linalg.norm(total)) / self.column_norm(steps), math.sqrt(appearances))

    def piled_up_noise(self, steps: int, momentum: float = 0.0, pull: float = 0.0) -> float:
        """The RMS, over an epoch, of the noise in the parameters of SGD, in units of σ·C·η / (B·(1 − momentum))."""
        from scipy.signal import lfilter

        direction = (1 - momentum) * momentum ** np.arange(steps, dtype=np.float64)
        response = lfilter([1 - pull], [1, pull - 1], direction)  # of θ, to one step's update
        if self.decays:
            # M is a ratio of two short polynomials, so its inverse is a recursion, and long runs cost little.
            below = np.poly(self._as_run(np.float64)[0])
            response = lfilter(below, np.convolve(below, self.column(len(below)))[: len(below)], response)
        return self.column_norm(steps) * math.sqrt(np.cumsum(response**2).mean())


INDEPENDENT = Strategy()
# Both are fitted for 11,715 steps, and lose little on shorter runs. tools/fit_strategy.py fits and compares them.
FOR_PLAIN_SGD = Strategy((0.999912, 0.998189, 0.976478, 0.734027), (0.013003, 0.035251, 0.121919, 0.308151))
FOR_MOMENTUM = Strategy((0.99976, 0.997501, 0.985145, 0.928611), (0.062303, 0.095127, 0.224223, 0.562742))


def strategy_for(noise: str, momentum: float = 0.0) -> Strategy:
    if noise not in NOISE_KINDS:
        raise ValueError(f"noise must be 'independent' or 'correlated', not {noise!r}.")
    if noise == "independent":
        return INDEPENDENT
    return FOR_MOMENTUM if has_momentum(momentum) else FOR_PLAIN_SGD


def has_momentum(momentum: Any) -> Any:
    return momentum >= 0.8

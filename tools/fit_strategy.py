"""Fits the correlated-noise strategy for SGD with momentum, and compares it with the others.

    python tools/fit_strategy.py

Its output is `FOR_MOMENTUM` in dptta_jax/privacy/strategies.py.
"""

import jax
import jax.numpy as jnp
from jax_privacy.matrix_factorization import buffered_toeplitz

from dptta_jax.methods.records import MOMENTUM
from dptta_jax.privacy.strategies import FOR_MOMENTUM, FOR_PLAIN_SGD, INDEPENDENT, Strategy


def fit(steps: int, buffers: int = 4) -> Strategy:
    def mean_error(inverse: buffered_toeplitz.BufferedToeplitz) -> jax.Array:
        spectra = [jnp.fft.rfft(x, 2 * steps) for x in (inverse.toeplitz_coefs(steps), response)]
        return jnp.cumsum(jnp.fft.irfft(spectra[0] * spectra[1])[:steps] ** 2).mean()

    response = 1 - MOMENTUM ** jnp.arange(1, steps + 1)  # of θ, to one step's update
    loss = buffered_toeplitz.LossFn(
        error_for_inv=mean_error,
        sensitivity_squared=lambda strategy: buffered_toeplitz.sensitivity_squared(strategy, steps),
        n=steps,
        min_sep=1,
        max_participations=1,
    )
    fitted, _ = buffered_toeplitz.optimize_loss(loss, num_buffers=buffers)
    return Strategy(*(tuple(round(float(x), 6) for x in values) for values in (fitted.buf_decay, fitted.output_scale)))


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    fitted = fit(11_715)
    print(fitted, "\n\nRMS noise in the parameters, with momentum")
    strategies = {"independent": INDEPENDENT, "plain": FOR_PLAIN_SGD, "momentum": FOR_MOMENTUM, "just fitted": fitted}
    for steps in (51, 781, 1_256, 11_715):
        print(steps, {name: round(s.piled_up_noise(steps, MOMENTUM), 2) for name, s in strategies.items()})


if __name__ == "__main__":
    main()

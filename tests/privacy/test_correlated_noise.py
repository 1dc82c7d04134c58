import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_privacy.matrix_factorization.toeplitz import minsep_sensitivity_squared
from scipy.linalg import toeplitz

from dptta_jax import clip_and_noise, epsilon_for
from dptta_jax.privacy import gaussian
from dptta_jax.privacy.repeats import repeat_cost
from dptta_jax.privacy.strategies import FOR_MOMENTUM, FOR_PLAIN_SGD, INDEPENDENT

SIGMA = 2.0


@functools.cache
def emitted(length, width, **options):
    """[length, width] of the noise that the transform adds to a sum, for C = 1."""
    tx = clip_and_noise(1.0, SIGMA, key=0, **options)
    step = lambda state, _: tx.update(jnp.zeros((1, width)), state)[::-1]  # noqa: E731
    return np.float64(jax.lax.scan(step, tx.init(jnp.zeros(width)), length=length)[1])


@pytest.mark.parametrize(
    ("options", "at_least"),
    [
        ({"noise": "independent"}, 0.99),
        ({"noise": "correlated", "steps": 24}, 0.99),
        ({"noise": "correlated", "steps": 24, "momentum": 0.9}, 0.99),
        ({"noise": "correlated", "steps": 7, "momentum": 0.9}, 0.99),  # runs past its stated length
        ({"noise": "correlated"}, 0.65),
    ],
)
def test_mu_recovered_from_the_emitted_noise_is_within_the_claim(options, at_least):
    """Moving step t's sum by 2C is a Gaussian mechanism with μ = 2C √(Σ⁻¹)ₜₜ. The noise is a linear map of the
    independent noise of the same key, whose covariance test_noise.py checks. So Σ follows with no sampling error.
    """
    white = emitted(24, 200) / SIGMA
    mixing, residuals, *_ = np.linalg.lstsq(white.T, emitted(24, 200, **options).T)
    mu = 2 * np.sqrt(np.diag(np.linalg.inv(mixing.T @ mixing))).max()
    assert residuals.max() < 1e-6 and at_least * 2 / SIGMA < mu < 1.00001 * 2 / SIGMA


def test_a_long_run_in_float32_follows_the_strategy_exactly():
    steps = 3000
    white, correlated = emitted(steps, 4), emitted(steps, 4, noise="correlated", momentum=0.9)
    recovered = toeplitz(FOR_MOMENTUM.column(steps), np.zeros(steps)) @ correlated / FOR_MOMENTUM.column_norm(None)
    np.testing.assert_allclose(recovered, white, atol=5e-3)


@pytest.mark.parametrize(("sigma", "hint"), [(2500.0, None), (500.0, 3000), (9000.0, 3000)])
def test_mu_holds_with_the_drift_of_float32(monkeypatch, sigma, hint):
    """Finds the white noise under which a neighbouring stream has the very same outputs. Its distance is the true μ.

    The drift's share of μ² grows with values · steps · σ², so a huge σ stands for a long stream on a real model.
    """
    steps, width = 3000, 64
    planted = []
    monkeypatch.setattr(gaussian, "sample", lambda key, _: (planted.pop(), jnp.full(width, 0.5), key))
    tx = clip_and_noise(1.0, sigma, 0, "correlated", steps=hint, momentum=0.9)

    def release(white, grad, state):
        planted.append(white)
        return tx.update(grad[None], state)

    def step(states, inputs):
        white, grad = inputs
        zero, one, minus = (jnp.full(width, value) for value in (0.0, 1.0, -1.0))
        grid = (release(one, zero, start)[0] - release(minus, zero, start)[0]) / 2
        output, first = release(white, grad, states[0])
        other = jnp.round(output / grid) - jnp.round(release(zero, -grad, states[1])[0] / grid)
        return (first, release(other, -grad, states[1])[1]), other - white

    start = tx.init(jnp.zeros(width))
    white = np.float32(np.round(np.random.default_rng(0).standard_normal((steps, width)) / gaussian.GRID))
    grads = np.zeros_like(white)
    grads[0] = width**-0.5
    mu = np.linalg.norm(np.float64(jax.lax.scan(step, (start, start), (white, grads))[1])) * gaussian.GRID
    assert 0.6 * 2 / sigma < mu <= 2 / sigma


def test_an_endless_stream_starts_new_noise_epochs():
    tx = clip_and_noise(1.0, SIGMA, 0, "correlated")
    state = tx.update(jnp.zeros((1, 3)), tx.init(jnp.zeros(3))._replace(steps=jnp.int32(10**6)))[1]
    assert state.steps == 0 and not state.buffers.any()


def test_later_noise_cancels_earlier_noise():
    piled_up = np.sqrt(np.mean(emitted(781, 300, noise="correlated", steps=781).cumsum(0) ** 2)) / SIGMA
    assert piled_up == pytest.approx(3.0, rel=0.05)
    assert FOR_PLAIN_SGD.piled_up_noise(781) == pytest.approx(piled_up, rel=0.05)
    assert FOR_MOMENTUM.piled_up_noise(781, 0.9) < 0.9 * FOR_PLAIN_SGD.piled_up_noise(781, 0.9)


def test_column_norms():
    assert FOR_PLAIN_SGD.column_norm(None) == pytest.approx(2.04043, abs=2e-4)
    assert FOR_MOMENTUM.column_norm(500) == pytest.approx(np.linalg.norm(FOR_MOMENTUM.column(500)))


def test_buffers_are_updated_at_full_precision():
    tx = clip_and_noise(1.0, 1.0, 0, "correlated")
    text = jax.jit(tx.update).lower(jnp.ones((2, 3)), tx.init(jnp.ones(3))).as_text()
    dots = [line for line in text.splitlines() if "dot_general" in line]
    assert dots and all("HIGHEST" in line for line in dots)


def test_rule_7_the_cost_of_fifteen_corruptions_of_each_photo():
    domains = [np.arange(781)[:, None]] * 15

    def per_photo(epochs, strategy):
        return epsilon_for(1.082174 / repeat_cost(epochs, strategy))

    assert per_photo([np.concatenate(domains)], INDEPENDENT) == pytest.approx(59, abs=1)
    assert per_photo(domains, FOR_PLAIN_SGD) == pytest.approx(59, abs=1)
    assert per_photo([np.concatenate(domains)], FOR_PLAIN_SGD) == pytest.approx(136, abs=1)


@pytest.mark.parametrize("strategy", [INDEPENDENT, FOR_PLAIN_SGD, FOR_MOMENTUM])
@pytest.mark.parametrize("seed", range(4))
def test_rule_7_the_bound_covers_the_exact_cost_of_any_pattern(strategy, seed):
    records = np.random.default_rng(seed).integers(-1, 40, (20, 1 + seed))
    matrix = toeplitz(strategy.column(20), np.zeros(20)) / strategy.column_norm(20)
    exact = max(np.linalg.norm(matrix @ (records == record).sum(1)) for record in range(40))
    assert exact <= repeat_cost([records], strategy) * (1 + 1e-9)


@pytest.mark.parametrize("run", [(5, 20, 100), (3, 7, 100), (9, 30, 100)])
def test_rule_7_repeats_are_priced_as_jax_privacy_does_and_on_no_device(run):
    appearances, gap, steps = run
    squared = minsep_sensitivity_squared(np.float32(FOR_MOMENTUM.column(steps)), gap, appearances)
    with jax.transfer_guard("disallow_explicit"):
        cost = FOR_MOMENTUM.repeat_cost(*run)
    assert cost**2 == pytest.approx(max(float(squared) / FOR_MOMENTUM.column_norm(steps) ** 2, appearances), rel=1e-5)


def test_rule_7_twice_in_one_batch_costs_double():
    assert repeat_cost([np.array([[0, 0, 1], [2, -1, -1]])], INDEPENDENT) == 2

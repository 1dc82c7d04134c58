import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from dptta_jax import epsilon_for, noise_multiplier_for
from dptta_jax.privacy.accounting import composed_epsilon

EXACT = {1: 8.449358, 5: 1.960098, 10: 1.082174, 15: 0.776334, 20: 0.618169}


@pytest.mark.parametrize(("epsilon", "sigma"), EXACT.items())
def test_matches_the_exact_sigma(epsilon, sigma):
    assert noise_multiplier_for(epsilon, 1e-6) == pytest.approx(sigma, abs=2.1e-6)


@given(st.floats(0.01, 200), st.sampled_from([1e-3, 1e-6, 1e-12]))
def test_never_exceeds_the_budget_and_wastes_little(epsilon, delta):
    sigma = noise_multiplier_for(epsilon, delta)
    mu = 2 / sigma
    true_delta = norm.cdf(mu / 2 - epsilon / mu) - np.exp(epsilon + norm.logcdf(-mu / 2 - epsilon / mu))
    assert 0.9 * delta < true_delta <= delta * (1 + 1e-6)
    assert epsilon_for(sigma, delta) <= epsilon


def test_repeats_and_releases_cost():
    assert noise_multiplier_for(10, max_appearances=3) == pytest.approx(3 * EXACT[10], rel=1e-5)
    assert epsilon_for(3 * EXACT[10], max_appearances=3) == pytest.approx(10, rel=1e-4)
    assert composed_epsilon(EXACT.values(), 1e-6) == pytest.approx(32.2, abs=0.05)


def test_extremes():
    assert epsilon_for(0) == math.inf
    assert 1e5 < epsilon_for(1e-3) < math.inf
    assert epsilon_for(1e9) < 1e-6


@pytest.mark.parametrize(
    ("epsilon", "delta"), [(0, 1e-6), (-1, 1e-6), (math.inf, 1e-6), (math.nan, 1e-6), (1, 0), (1, 1)]
)
def test_refuses_a_bad_budget(epsilon, delta):
    with pytest.raises(ValueError, match="must be"):
        noise_multiplier_for(epsilon, delta)

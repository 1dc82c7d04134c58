import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from dptta_jax.auditing import verdict
from dptta_jax.auditing.tails import attack_tails
from dptta_jax.privacy import keys


@pytest.fixture(autouse=True)
def seeded_system_keys(monkeypatch):
    random = np.random.default_rng(0)
    monkeypatch.setattr(keys, "secret_key", lambda: random.integers(2**32, size=8, dtype=np.uint32))


def attacked(monkeypatch, *transform):
    optimized = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 2})
    monkeypatch.setattr(jax, "jit", optimized)
    return attack_tails(2**19, *transform)


def adding(normal):
    def transform(clip_norm, sigma):
        def update(summed, key):
            return summed.total + clip_norm * sigma * normal(key, summed.total.shape), key

        return optax.GradientTransformation(lambda _: jnp.asarray(keys.secret_key()[:2]), update)

    return transform


def test_the_products_noise_passes(monkeypatch):
    finding = attacked(monkeypatch)
    assert finding.right > 0 and finding.wrong > 0 and not verdict.is_refuted({}, 10.0, finding)


@pytest.mark.parametrize(
    "normal", [jax.random.normal, lambda key, shape: jax.random.truncated_normal(key, -3, 3, shape)]
)
def test_jaxs_float32_normal_and_a_cut_tail_are_caught(monkeypatch, normal):
    finding = attacked(monkeypatch, adding(normal))
    assert finding.lower_bound > 2 and "VIOLATION" in verdict.describe({}, 10.0, finding)

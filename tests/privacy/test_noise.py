"""The generator, the Gaussians made from it, and what their addition to a sum gives away."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from dptta_jax import clip_and_noise
from dptta_jax.privacy import chacha, gaussian, keys
from dptta_jax.privacy.strategies import strategy_for

OPTIMIZED = {"xla_backend_optimization_level": 2}


def words(text):
    return np.frombuffer(bytes.fromhex(text), "<u4")


@pytest.mark.parametrize(
    ("key", "counter", "nonce", "expected"),
    [
        (  # section 2.3.2
            bytes(range(32)).hex(),
            1,
            "000000090000004a00000000",
            "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
            "d2826446079faa0914c2d705d98b02a2b5129cd1de164eb9cbd083e8a2503c4e",
        ),
        (  # appendix A.1, vectors 1 and 2
            "00" * 32,
            0,
            "00" * 12,
            "76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7"
            "da41597c5157488d7724e03fb8d84a376a43b8f41518a11cc387b669b2ee6586"
            "9f07e7be5551387a98ba977c732d080dcb0f29a048e3656912c6533e32ee7aed"
            "29b721769ce64e43d57133b074d839d531ed1f28510afb45ace10a1f4b794d6f",
        ),
    ],
)
def test_rule_4_the_generator_gives_the_vectors_of_rfc_8439(key, counter, nonce, expected):
    counters = counter + np.arange(len(expected) // 128, dtype=np.uint32)
    np.testing.assert_array_equal(chacha.blocks(words(key), counters, words(nonce)).T.ravel(), words(expected))


def test_rule_4_every_word_of_the_key_counts_and_the_next_key_is_not_in_the_noise():
    assert keys.secret_key().shape == (8,) and keys.secret_key().dtype == np.uint32
    starts = np.eye(9, 8, dtype=np.uint32)
    noise, uniforms, following = jax.jit(jax.vmap(lambda key: gaussian.sample(key, 50)))(starts)
    assert len(np.unique(noise, axis=0)) == 9
    np.testing.assert_array_equal(following, jax.vmap(keys.split)(starts)[0])
    assert not np.isin(np.uint32(uniforms * 2**24), following >> 8).any()


def test_rule_3_a_large_draw_comes_in_parts_that_repeat_nothing(monkeypatch):
    monkeypatch.setattr(gaussian, "_AT_ONCE", 30)
    noise, uniforms, following = gaussian.sample(keys.key_bits(0), 101)
    assert noise.shape == uniforms.shape == np.unique(noise).shape == (101,)
    np.testing.assert_array_equal(following, keys.split(keys.key_bits(0))[0])


def test_every_form_of_key_gives_eight_words():
    forms = [7, np.int64(7), jax.random.key(7), jax.random.PRNGKey(7), np.uint32([0, 7, 0, 0, 0, 0, 0, 0])]
    for bits in (*map(keys.key_bits, forms), *map(jax.jit(keys.key_bits), forms)):
        assert bits.dtype == np.uint32 and bits.tolist() == forms[-1].tolist()
    assert keys.key_bits(-3).tolist() == keys.key_bits(jnp.int32(-3)).tolist()
    assert keys.key_bits(2**256 - 1).tolist() == [2**32 - 1] * 8


def test_rule_4_the_noise_is_standard_normal_by_count():
    count = 600_000
    noise, uniforms, _ = jax.jit(lambda key: gaussian.sample(key, count), compiler_options=OPTIMIZED)(keys.key_bits(0))
    noise, edges = np.float64(noise) * gaussian.GRID, np.r_[-np.inf, np.arange(-4.25, 4.3, 0.25), np.inf]
    assert stats.chisquare(np.histogram(noise, edges)[0], count * np.diff(stats.norm.cdf(edges))).pvalue > 0.01
    assert stats.chisquare(np.histogram(uniforms, 64, (0, 1))[0]).pvalue > 0.01
    same_block = np.concatenate([noise.reshape(3, -1), np.reshape(uniforms, (3, -1))])
    np.testing.assert_allclose(np.corrcoef(same_block), np.eye(6), atol=0.008)


@pytest.mark.parametrize("zeros", [20, 32, 50, 64, 80])
def test_rule_4_the_far_tails_are_right_by_count(zeros):
    """The share 2^-zeros of all draws whose 96 bits start with so many zeros: from 4.9 to beyond 10.3 σ."""
    random = np.random.default_rng(zeros).integers(2**32, size=(5, 100_000), dtype=np.uint64)
    random[:3] >>= np.clip(zeros - 32 * np.arange(3), 0, 32).astype(np.uint64)[:, None]
    random[3] = 0  # no blur, which would carry draws across the edge of this share
    noise = np.float64(jax.jit(gaussian.normal_steps)(np.uint32(random))) * gaussian.GRID
    shares = np.array([1.001, 0.5, 0.1, 0.01, 0.001])
    for side in (noise, -noise):
        counts = (side[:, None] > stats.norm.isf(shares * 2.0**-zeros / 2)).sum(0)
        assert (np.abs(counts - 50_000 * shares) < 4 * np.sqrt(50_000 * shares)).all()


def test_the_largest_draw_is_finite_and_still_on_the_grid():
    largest = -float(jax.jit(gaussian.normal_steps)(np.uint32([0, 0, 0, 0xFFFF, 1])))
    assert 11.3 < largest * gaussian.GRID < 11.5 and largest < 2**24


@pytest.mark.parametrize("noise", ["independent", "correlated"])
def test_the_values_that_can_come_out_do_not_depend_on_the_sum(noise):
    """Plain float32 addition fails this: near zero, 0 + noise has low bits that 0.01 + noise cannot have."""
    tx = clip_and_noise(1.0, 0.02, 0, noise)
    update = jax.jit(tx.update)
    state = update(jnp.zeros((1, 9000)), tx.init(jnp.zeros(9000)))[1]
    outputs = np.float64([update(jnp.full((1, 9000), value), state)[0] for value in (0.0, 0.01)])
    step = 0.02 * (1 + 2**-11) * gaussian.GRID * strategy_for(noise).column_norm(None)
    steps = outputs[np.abs(outputs) < 1e5 * step] / step
    assert len(steps) > 500 and np.abs(steps - np.round(steps)).max() < 0.03
    assert len(np.unique(np.round(steps) % 32)) == 32


def test_rounding_to_the_grid_has_no_bias_and_passes_gradients():
    uniforms = jnp.arange(1000) / 1000
    assert gaussian.add_on_grid(jnp.float32(-2.25), jnp.float32(5), uniforms).mean() == pytest.approx(2.75)
    tx = clip_and_noise(10.0, 1.0, 0)
    slope = jax.jit(jax.grad(lambda grads: tx.update(grads, tx.init(grads[0]))[0].sum()))(jnp.ones((4, 2)))
    np.testing.assert_allclose(slope, 0.25, rtol=1e-6)


@jax.jit
def released(clip_norm, sigma):
    tx = clip_and_noise(clip_norm, sigma, 0)
    return tx.update(jnp.zeros((1, 3000)).at[0, 0].set(3e38), tx.init(jnp.zeros(3000)))[0]


@pytest.mark.parametrize(
    ("clip_norm", "sigma"), [(1e-30, 1.0), (1e-25, 1.0), (1e30, 1e3), (1.0, 1e-12), (1e-25, 1e-20), (1e20, 1e-30)]
)
def test_the_noise_is_never_less_than_stated_at_any_scale(clip_norm, sigma):
    out = np.float64(released(clip_norm, sigma))
    assert np.isfinite(out).all() and out[1:].std() > 0.95 * clip_norm * sigma
    assert abs(out[0] - clip_norm) < 5 * clip_norm * sigma + 1e-5 * clip_norm
    assert sigma < 1e-12 or out[1:].std() < 1.05 * clip_norm * sigma


@pytest.mark.parametrize(
    ("clip_norm", "sigma"),
    [(1e-35, 1.0), (1e35, 1.0), (-1.0, 1.0), (np.nan, 1.0), (1.0, -1.0), (1.0, np.nan), (1e30, 1e30), (1.0, np.inf)],
)
def test_traced_numbers_out_of_range_release_nothing(clip_norm, sigma):
    assert not np.isfinite(released(clip_norm, sigma)).any()

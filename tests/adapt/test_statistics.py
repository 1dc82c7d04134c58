"""Rule 8: a statistic of the stream is released as the gradient is, and with it."""

import functools
import math

import jax.numpy as jnp
import numpy as np
import pytest

from dptta_jax import Method, Objective, Statistic, UserError
from dptta_jax.methods.entropies import entropy
from dptta_jax.methods.registry import METHODS
from tests.helpers import TOY_PARAMS, Driver, random_images, shared_driver, toy_method

IMAGES, NONE = np.float32(random_images(8)), np.zeros(8, bool)
C, C_T, SHARE = 0.01, 20.0, 0.36
COLOUR = Statistic(lambda example: example.image.mean((0, 1)), C_T, SHARE, update=lambda state, mean, noise: mean)
WITH_STATISTICS = [name for name in METHODS if toy_method(name).objective.statistics]


@functools.cache
def driver(mode="dp"):
    return Driver(Method(Objective(entropy, statistic=COLOUR)), mode)


def replaced(image):
    return np.where(np.arange(8)[:, None, None, None] == 3, np.float32(image), IMAGES)


def gathered(run, images, real=None):
    """The un-noised vector, over its bound."""
    return run.gather(images, real) / (C if run.adaptation.objective.learns else 1)


@pytest.mark.parametrize("mode", ["dp", "clip", "plain"])
def test_the_statistic_is_the_clipped_mean_over_b_in_every_mode(mode):
    run = driver(mode).start(clip=C)
    run.step(IMAGES, np.arange(8) < 5)
    colours = IMAGES[:5].mean((1, 2))
    expected = (C_T * colours / np.linalg.norm(colours, axis=1, keepdims=True)).sum(0) / 8
    np.testing.assert_allclose(run.learner.released[0], expected, rtol=1e-5)


def test_rule_8_one_image_adds_a_vector_of_norm_1_at_most_in_the_stated_shares():
    run = driver().start(clip=C)
    delta = run.step(IMAGES, np.arange(8) == 0)[0]
    assert np.linalg.norm(8 * delta) == pytest.approx(C, rel=1e-4)
    gradient, colour = np.split(gathered(run.start(clip=C), IMAGES, np.arange(8) == 0), [-3])
    assert (gradient @ gradient, colour @ colour) == pytest.approx((1 - SHARE, SHARE), rel=1e-4)


def test_rule_8_each_part_gets_the_noise_that_its_share_asks_for():
    run = driver().start(rate=0.0, clip=2.0, sigma=3.0)
    deltas, colours = zip(*((run.step(IMAGES, NONE)[0], run.learner.released[0]) for _ in range(300)), strict=True)
    assert np.std(deltas) == pytest.approx(3 * 2 / 8 / math.sqrt(1 - SHARE), rel=0.05)
    assert np.std(colours) == pytest.approx(3 * C_T / 8 / math.sqrt(SHARE), rel=0.08)
    assert np.abs(np.corrcoef(np.c_[deltas, colours].T) - np.eye(15)).max() < 0.25


@pytest.mark.parametrize("name", WITH_STATISTICS)
def test_rules_1_2_and_8_hold_for_the_built_in_statistics(name):
    run = shared_driver(name, "dp").start(clip=C)
    whole, masked = gathered(run, IMAGES), gathered(run, IMAGES, np.arange(8) != 3)
    logits = run.step(IMAGES)[1]
    assert 0 < np.linalg.norm(whole - masked) <= 1 + 1e-5
    run.start(clip=C)
    np.testing.assert_array_equal(gathered(run, replaced(np.nan)), masked)
    for other in (255 - IMAGES[3], np.inf, 1e30, -1e18, 0.0):
        assert np.linalg.norm(gathered(run, replaced(other)) - masked) <= 1 + 1e-5
    np.testing.assert_array_equal(np.delete(run.step(replaced(0.0))[1], 3, 0), np.delete(logits, 3, 0))


def test_rule_8_a_loss_reads_earlier_releases_only():
    def loss(example):
        return example.released.sum() * entropy(example.output.logits)

    run = Driver(Method(Objective(example_loss=loss, statistic=COLOUR)), "dp")
    assert not run.step(IMAGES)[0].any() and run.step(IMAGES)[0].any()


def test_neo_centres_the_features_and_takes_no_gradient():
    run = shared_driver("neo", "dp").start()
    source = run.step(IMAGES)[1]
    np.testing.assert_allclose(run.step(IMAGES)[1], source - source.mean(0) + TOY_PARAMS["head"]["bias"], atol=1e-4)
    np.testing.assert_array_equal(run.learner.theta, run.adaptation.network.source)


def test_shares_must_leave_the_gradient_something():
    with pytest.raises(UserError, match="shares"):
        Objective(jnp.sum, statistic=COLOUR, parts=(COLOUR, COLOUR))

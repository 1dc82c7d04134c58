"""Rules 1 to 4 of the guarantee, for every method, on the product's compiled step."""

import dataclasses

import jax
import numpy as np
import pytest

from dptta_jax import clip_and_noise
from dptta_jax.adapt import private_step
from dptta_jax.methods.registry import METHODS
from tests.helpers import TOY, Driver, plan, random_images, shared_driver, toy_method, toy_predict, toy_with

IMAGES = np.float32(random_images(8))
C = 0.01  # below most gradients' norms
# Those whose release is a gradient alone. test_statistics.py holds the others to the same rules.
GRADIENT_ALONE = [name for name in METHODS if not toy_method(name).objective.statistics]
every_method = pytest.mark.parametrize("name", GRADIENT_ALONE)
both_noises = pytest.mark.parametrize("noise", ["independent", "correlated"])


def driver(name, noise="independent", devices=2, microbatch=2):
    return shared_driver(name, "dp", noise=noise, devices=devices, microbatch=microbatch)


def replaced(image):
    images = IMAGES.copy()
    images[3] = image
    return images


def second_step(name, images, real=None):
    """The un-noised sum and the logits, after a first step has given SAR a direction."""
    run = driver(name).start(clip=C)
    run.step(IMAGES[::-1])
    delta, logits, _ = run.step(images, real)
    return 8 * np.float64(delta), logits


@every_method
@pytest.mark.parametrize("other", [random_images(1, 5)[0], 255 - IMAGES[3], np.nan, np.inf, 1e30, -1e18, 0.0])
def test_rule_1_one_image_moves_the_sum_by_2c_at_most_and_no_other_prediction(name, other):
    (before, logits), (after, other_logits) = second_step(name, IMAGES), second_step(name, replaced(other))
    assert np.linalg.norm(after - before) <= 2 * C * (1 + 1e-5)
    assert name == "spa" or (after != before).any()  # SPA's loss is itself zero for some images
    np.testing.assert_array_equal(np.delete(logits, 3, 0), np.delete(other_logits, 3, 0))


@every_method
def test_rule_1_the_sum_is_the_sum_of_each_image_alone(name):
    alone = [second_step(name, IMAGES, np.arange(8) == slot)[0] for slot in range(8)]
    norms = np.linalg.norm(alone, axis=1)
    assert (norms <= C * (1 + 1e-5)).all()
    assert norms.any() if name == "spa" else norms.all()  # so nothing was filtered; SPA's loss is itself zero for some
    np.testing.assert_allclose(second_step(name, IMAGES)[0], np.sum(alone, 0), atol=1e-7)


@pytest.mark.parametrize(("name", "leak"), [*((name, 0.0) for name in METHODS), ("tent", 1e-4)])
def test_rules_1_and_9_the_state_depends_on_images_only_through_the_noised_sum(name, leak, monkeypatch):
    """The sum is withheld from the noise, so any trace of the images came another way, as the planted leak does."""

    def blinded(*given, **options):
        def update(summed, state):
            noised, state = real.update(dataclasses.replace(summed, total=0 * summed.total), state)
            return noised + leak * summed.total, state

        real = clip_and_noise(*given, **options)
        return real._replace(update=update)

    monkeypatch.setattr(private_step, "clip_and_noise", blinded)
    run, states = Driver(toy_method(name), "dp", noise="correlated", devices=1, microbatch=8), []
    for images in (IMAGES, np.float32(random_images(8, 9))):
        run.start(rate=0.1, sigma=1.0).step(images)
        run.step(images)
        states.append(jax.tree.leaves(run.runner.get(run.state)))
    assert all(map(np.array_equal, *states)) == (not leak)


def test_rule_1_a_model_with_batch_statistics_still_sees_one_image():
    classifier = toy_with(lambda p, x: toy_predict(p, x - 0.5 * x.mean(0)))
    run = Driver(toy_method("tent"), "dp", classifier=classifier, microbatch=4)
    first, second = run.start().step(IMAGES)[1], run.start().step(replaced(255.0))[1]
    np.testing.assert_array_equal(first[:3], second[:3])


@every_method
def test_rule_2_padding_and_non_finite_images_add_zero_and_keep_their_slots(name):
    masked = second_step(name, IMAGES, np.arange(8) != 3)[0]
    np.testing.assert_array_equal(masked, second_step(name, replaced(np.nan))[0])
    np.testing.assert_array_equal(masked, second_step(name, replaced(np.nan), np.arange(8) != 3)[0])
    only = driver(name).start(clip=1e-6).step(IMAGES, np.arange(8) == 0)[0]
    assert np.linalg.norm(only) == pytest.approx(1e-6 / 8, rel=1e-4)


@every_method
def test_rule_2_an_empty_batch_takes_a_noised_step(name):
    run = driver(name).start(sigma=1.0)
    run.step(IMAGES, np.zeros(8, bool))
    assert (run.learner.theta != TOY.source).all()


@every_method
@both_noises
def test_rule_3_noise_is_added_once_and_never_replayed(name, noise):
    def noises(run):
        drawn = []
        for step in range(6):
            if step in (2, 4):
                run.reset()
            drawn.append(run.step(IMAGES, np.zeros(8, bool))[0])
        return np.array(drawn)

    drawn = noises(driver(name, noise).start(sigma=1.0))
    assert len(np.unique(drawn)) == drawn.size
    if name == "tent":
        for devices, microbatch in ((1, 8), (3, 2), (8, 1)):
            np.testing.assert_allclose(
                noises(driver(name, noise, devices, microbatch).start(sigma=1.0)), drawn, rtol=1e-6
            )


@every_method
def test_rule_3_the_noise_is_sigma_c_over_b(name):
    run = driver(name).start(rate=0.0, clip=2.0, sigma=3.0)
    drawn = [run.step(IMAGES, np.zeros(8, bool))[0] for _ in range(150)]
    assert np.std(drawn) == pytest.approx(6 / 8, rel=0.05)


@pytest.mark.parametrize("name", METHODS)
def test_rule_4_the_key_is_from_the_system_unless_noise_seed_gives_up_the_guarantee(name, monkeypatch):
    fields = {"method.name": name, "data.limit": 8, "data.corruptions": "fog"}
    secret, seeded = plan(fields).recipe, plan(fields | {"noise_seed": 1}).recipe
    assert secret.privacy and (secret.noise_key() != secret.noise_key()).all()
    assert seeded.privacy is None and (seeded.noise_key() == seeded.noise_key()).all()
    monkeypatch.setattr("os.urandom", lambda count: b"\x01" * count)
    assert secret.noise_key().tolist() == [0x01010101] * 8

"""The modes against their formulas, on the paths that the reference trajectories do not reach."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dptta_jax import Method, Objective, Selection
from dptta_jax.adapt.modes import MODES
from dptta_jax.methods.entropies import entropy
from tests.helpers import TOY, Driver, random_images, toy_logits, toy_method

IMAGES = random_images(8)
REAL = np.arange(8) < 7
C = 0.3


def own_loss(logits):
    return -jnp.square(jax.nn.softmax(logits)).sum()


def clip(vector):
    return vector / max(1, np.linalg.norm(vector) / C)


@pytest.mark.parametrize("microbatch", [1, 3])
@pytest.mark.parametrize("mode", MODES)
def test_a_users_own_loss_and_filter_get_every_mode_on_a_partial_batch(mode, microbatch):
    def one(theta, image):
        logits = toy_logits(theta, image)
        return own_loss(logits), logits

    grads, logits = map(np.array, jax.vmap(jax.grad(one, has_aux=True), (None, 0))(jnp.array(TOY.source), IMAGES))
    cut = np.median(entropy(logits))
    kept = REAL & (entropy(logits) > cut)
    assert 0 < kept.sum() < 7 and np.linalg.norm(grads[kept].mean(0)) > C
    expected = {
        "source": 0 * grads[0],
        "plain": grads[kept].mean(0),
        "batch_clip": clip(grads[kept].mean(0)),
        "clip": sum(clip(grad * 8 / kept.sum()) for grad in grads[kept]) / 8,
        "dp": sum(map(clip, grads[REAL])) / 8,
    }[mode]

    method = Method(Objective(own_loss), Selection(keep=lambda _, logits: entropy(logits) > cut))
    run = Driver(method, mode, microbatch=microbatch, devices=3).start(rate=0.1, clip=C)
    delta, predicted, _ = run.step(IMAGES, REAL)
    np.testing.assert_allclose(delta, expected, atol=1e-5)
    np.testing.assert_allclose(predicted, logits, atol=1e-4)
    np.testing.assert_allclose(run.learner.theta, TOY.source - 0.1 * expected, atol=1e-5)


@pytest.mark.parametrize("mode", ["plain", "batch_clip", "clip"])
@pytest.mark.parametrize("name", ["tent", "eata", "sar", "deyo", "deyo_come"])
def test_with_nothing_kept_momentum_still_moves_and_memory_stands_still(name, mode):
    method = toy_method(name, **({"fisher_alpha": 0} if name == "eata" else {}))
    run = Driver(
        dataclasses.replace(method, selection=dataclasses.replace(method.selection, collapsed=lambda _: False)), mode
    ).start(rate=1.0)
    first, _, kept = run.step(IMAGES)
    memory = run.runner.get(run.state.memory)
    second, *_ = run.step(IMAGES, np.zeros(8, bool))
    assert kept.any() and first.any() and not second.any()
    np.testing.assert_allclose(run.learner.theta, TOY.source - 1.9 * first, atol=1e-5)
    jax.tree.map(np.testing.assert_array_equal, run.runner.get(run.state.memory), memory)


@pytest.mark.parametrize("mode", ["batch_clip", "clip", "dp"])
def test_the_penalty_is_added_after_clipping(mode):
    run = Driver(toy_method("eata", fisher_alpha=2000.0), mode).start(rate=0.5, clip=1e-3)
    first, *_ = run.step(IMAGES)
    moved = run.learner.theta - TOY.source
    run.step(IMAGES, np.zeros(8, bool))
    penalty = 2 * 2000 * 1e-4 * moved
    np.testing.assert_allclose(run.learner.optimizer.trace[...], 0.9 * first + penalty, rtol=1e-4, atol=1e-9)
    assert np.abs(penalty).max() > 1e-6


def test_sar_recovers_the_whole_source_state_when_its_entropy_collapses():
    run, history = Driver(toy_method("sar"), "plain").start(rate=0.5), []
    for _ in range(60):
        run.step(IMAGES)
        history.append(run.learner.theta)
        if np.array_equal(history[-1], TOY.source):
            break
    assert 1 < len(history) < 60
    assert not run.learner.optimizer.trace.any() and not run.runner.get(run.state.memory).started
    run.step(IMAGES)
    np.testing.assert_array_equal(run.learner.theta, history[0])


def test_dp_sar_never_recovers_and_predicts_from_the_unmoved_parameters():
    run = Driver(toy_method("sar", rho=0.5), "dp").start(rate=0.5)
    for _ in range(60):
        theta = run.learner.theta
        _, logits, _ = run.step(IMAGES)
        assert not np.array_equal(run.learner.theta, TOY.source)
    np.testing.assert_allclose(logits[0], toy_logits(theta, IMAGES[0]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "mode"), [("eata", "plain"), ("sar", "clip"), ("sar", "dp"), ("deyo", "dp")])
def test_a_reset_restores_everything(name, mode):
    run = Driver(toy_method(name), mode)
    before = [run.step(random_images(8, seed))[0] for seed in range(3)]
    run.reset()
    np.testing.assert_array_equal([run.step(random_images(8, seed))[0] for seed in range(3)], before)


@pytest.mark.parametrize("mode", ["clip", "dp"])
def test_the_result_does_not_depend_on_devices_or_microbatches(mode):
    updates = [
        Driver(toy_method("deyo"), mode, devices=devices, microbatch=microbatch).start(sigma=0.1).step(IMAGES)[0]
        for devices, microbatch in ((1, 8), (3, 2), (8, 1))
    ]
    np.testing.assert_allclose(updates[1:], [updates[0]] * 2, atol=1e-5)


def test_a_non_finite_image_is_dropped_outside_dp_too():
    images, run = np.float32(IMAGES), Driver(toy_method("tent"), "plain")
    expected = run.step(images, REAL)[0]
    images[7] = np.nan
    np.testing.assert_array_equal(run.start().step(images)[0], expected)


@pytest.mark.parametrize("microbatch", [1, 3])
def test_an_image_over_a_limit_counts_as_absent(microbatch):
    run = Driver(toy_method("deyo", plpd_threshold=-1), "plain", microbatch=microbatch)
    passed = run.step(IMAGES)[2]
    norms = [np.linalg.norm(run.start().step(IMAGES, np.arange(8) == slot)[0]) for slot in np.flatnonzero(passed)]
    delta, _, kept = run.start(max_gradient_norm=np.mean(norms)).step(IMAGES)
    assert 0 < kept.sum() < passed.sum()
    np.testing.assert_allclose(delta, run.start().step(IMAGES, kept)[0], atol=1e-6)

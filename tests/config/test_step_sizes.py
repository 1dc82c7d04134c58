import dataclasses
from unittest import mock

import jax
import numpy as np
import optax
import pytest

from dptta_jax import Adapter, UserError
from dptta_jax.adapt.modes import MODES
from dptta_jax.calibration.gradient_norms import GradientNorms, gradient_norms
from dptta_jax.calibration.public import in_batches
from dptta_jax.config.schema import Config
from dptta_jax.config.step_sizes import step_sizes
from dptta_jax.methods.entropies import entropy, margin
from dptta_jax.methods.records import Objective
from dptta_jax.methods.registry import METHODS
from dptta_jax.models.hub import PAPER_MODEL
from dptta_jax.running.plan import Planner
from tests.helpers import (
    TOY,
    TOY_CLASSIFIER,
    TOY_NAMES,
    TOY_PARAMS,
    random_images,
    resolved,
    toy_logits,
    toy_predict,
    write_timm_model,
)

NORMS, TENT = GradientNorms(50.0, 8.0, 38_400), Objective(entropy)


def recipe(measured=NORMS, **fields):
    with mock.patch("dptta_jax.config.resolve.gradient_norms", lambda *_: measured):
        return resolved({"model": "mine"} | fields, dataclasses.replace(TOY_CLASSIFIER))


def sizes(steps, objective=TENT, measured=NORMS, **fields):
    return step_sizes(Config().updated(fields), objective, measured, steps)


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "source"])
@pytest.mark.parametrize("name", [name for name in METHODS if name != "neo"])
def test_every_method_and_mode_gets_step_sizes_and_reasons(name, mode):
    found = recipe(**{"method.name": name}, mode=mode, public_data="photos")
    assert found.config.learning_rate > 0 and (found.config.clip_norm is None) == (mode == "plain")
    assert found.choice.origin.startswith("auto: limited by") and not found.choice.is_borrowed


@pytest.mark.parametrize("noise", ["independent", "correlated"])
@pytest.mark.parametrize(("steps", "batch", "clip"), [(100, 16, None), (1000, 64, 100.0)])
def test_the_noise_that_piles_up_moves_the_margin_by_the_same_amount(noise, steps, batch, clip):
    rate, used, reasons = sizes(steps, noise=noise, noise_multiplier=30, batch_size=batch, clip_norm=clip)
    found = recipe(learning_rate=rate, clip_norm=used, noise_multiplier=30, noise=noise, batch_size=batch)
    found = dataclasses.replace(found, span=found.span._replace(epoch=steps))
    assert used == (clip or 2.0) and "noise" in reasons
    assert found.piled_up_noise(steps) * 50 == pytest.approx(2.5, rel=0.05)


def test_it_is_capped_without_noise_and_on_a_calm_model_and_follows_the_optimizer():
    free = sizes(1000, mode="clip")
    assert sizes(1000, noise_multiplier=1e-3)[:2] == free[:2] and "drift" in free.reasons
    assert sizes(4000, mode="clip").learning_rate == pytest.approx(free.learning_rate / 2, rel=0.05)
    calm, calmer = (sizes(1000, measured=NORMS._replace(margin_scale=value), mode="clip") for value in (3, 0.01))
    assert calm.learning_rate == calmer.learning_rate > free.learning_rate
    slow = dataclasses.replace(TENT, optimizer=optax.sgd(0.1))
    assert sizes(1000, slow, mode="clip").learning_rate == pytest.approx(100 * free.learning_rate, rel=0.05)


def test_it_replaces_another_models_preset_and_no_other():
    assert recipe(model=PAPER_MODEL).choice.origin.startswith("from the paper's presets")
    for fields in ({"learning_rate": "auto"}, {"image_size": 112}):
        assert recipe(model=PAPER_MODEL, **fields).choice.origin.startswith("auto:")
    assert recipe(learning_rate=0.3).hyper[:2] == (0.3, 0.1)
    with pytest.raises(UserError, match="learning_rate must be auto, or a finite number"):
        recipe(learning_rate="automatic")


def test_calibration_gives_the_mean_length_of_the_gradients_on_the_public_images():
    images = random_images(3)

    def length(loss):
        gradient = jax.grad(lambda theta, image: loss(toy_logits(theta, image)))
        return np.linalg.norm(jax.jit(jax.vmap(gradient, (None, 0)))(TOY.source, images), axis=1).mean()

    found = gradient_norms(TOY, TENT, TOY_PARAMS, TOY_CLASSIFIER.image, in_batches(images, 2))
    assert found == pytest.approx((length(margin), length(entropy), 12), rel=1e-4)


def test_a_predict_of_your_own_needs_public_images_for_it():
    with pytest.raises(UserError, match="public_data"):
        Adapter(predict=toy_predict, params=TOY_PARAMS, adapts=TOY_NAMES, learning_rate="auto")


def test_it_reads_no_private_image_and_a_stored_run_keeps_its_step_sizes(tiny, tmp_path, monkeypatch):
    def measure(network, objective, params, image, public):
        assert public is None
        return NORMS

    monkeypatch.setattr("dptta_jax.config.resolve.gradient_norms", measure)
    config = Config().updated(tiny | {"model": write_timm_model(tmp_path), "learning_rate": None, "clip_norm": None})
    fresh = Planner().trial(config)
    monkeypatch.setattr("dptta_jax.config.resolve.step_sizes", lambda *_: pytest.fail("It was planned again."))
    stored = fresh.identity | {"learning_rate": 3 * fresh.config.learning_rate, "clip_norm": 0.1}
    resumed = Planner({"": stored}).trial(config)
    assert resumed.identity == stored != fresh.identity

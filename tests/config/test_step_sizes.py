import dataclasses

import jax
import numpy as np
import optax
import pytest

from dptta_jax import Adapter, UserError
from dptta_jax.adapt.modes import MODES
from dptta_jax.calibration.gradient_norms import GradientNorms, gradient_norms
from dptta_jax.calibration.public import in_batches
from dptta_jax.config.recipe import Survey, make_recipe
from dptta_jax.config.schema import Config
from dptta_jax.config.step_sizes import step_sizes
from dptta_jax.health import assessment as health
from dptta_jax.methods.entropies import entropy, margin
from dptta_jax.methods.records import Objective
from dptta_jax.methods.registry import METHODS
from dptta_jax.models.hub import PAPER_MODEL
from dptta_jax.running.plan import Planner
from tests.helpers import TOY, TOY_CLASSIFIER, TOY_NAMES, TOY_PARAMS, random_images, toy_logits, toy_predict

NORMS, TENT = GradientNorms(50.0, 8.0, 38_400), Objective(entropy)


def recipe(measured=NORMS, **fields):
    config = Config().updated({"model": "mine", "data.source": "folder"} | fields)
    return make_recipe(config, 1000, survey=Survey(lambda _: measured, True, True))


def sizes(steps, objective=TENT, measured=NORMS, **fields):
    return step_sizes(Config().updated(fields), objective, measured, steps)


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "source"])
@pytest.mark.parametrize("name", [name for name in METHODS if name != "neo"])
def test_every_method_and_mode_gets_step_sizes_and_reasons(name, mode):
    found = recipe(**{"method.name": name}, mode=mode, public_data="photos")
    assert found.config.learning_rate > 0 and (found.config.clip_norm is None) == (mode == "plain")
    assert found.origin.startswith("auto: limited by") and not found.is_borrowed


@pytest.mark.parametrize("noise", ["independent", "correlated"])
@pytest.mark.parametrize(("steps", "batch", "clip"), [(100, 16, None), (1000, 64, 100.0)])
def test_the_noise_that_piles_up_moves_the_margin_by_the_same_amount(noise, steps, batch, clip):
    rate, used, reasons = sizes(steps, noise=noise, noise_multiplier=30, batch_size=batch, clip_norm=clip)
    hyper = recipe(learning_rate=rate, clip_norm=used, noise_multiplier=30).hyper
    assert used == (clip or 2.0) and "noise" in reasons
    assert health.piled_up_noise(TENT, hyper, batch, noise, steps, steps) * 50 == pytest.approx(2.5, rel=0.05)


def test_it_is_capped_without_noise_and_on_a_calm_model_and_follows_the_optimizer():
    free = sizes(1000, mode="clip")
    assert sizes(1000, noise_multiplier=1e-3)[:2] == free[:2] and "drift" in free.reasons
    assert sizes(4000, mode="clip").learning_rate == pytest.approx(free.learning_rate / 2, rel=0.05)
    calm, calmer = (sizes(1000, measured=NORMS._replace(margin_scale=value), mode="clip") for value in (3, 0.01))
    assert calm.learning_rate == calmer.learning_rate > free.learning_rate
    slow = dataclasses.replace(TENT, optimizer=optax.sgd(0.1))
    assert sizes(1000, slow, mode="clip").learning_rate == pytest.approx(100 * free.learning_rate, rel=0.05)


def test_it_replaces_another_models_preset_and_no_other():
    assert recipe(model=PAPER_MODEL).origin == "from the paper's presets"
    assert recipe(model=PAPER_MODEL, learning_rate="auto").by_rule and recipe(model=PAPER_MODEL, image_size=112).by_rule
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


def test_it_reads_no_private_image_and_a_stored_run_keeps_its_step_sizes(tiny, monkeypatch):
    def measure(network, objective, params, image, public):
        assert public is None
        return NORMS

    monkeypatch.setattr("dptta_jax.build.gradient_norms", measure)
    config = Config().updated(tiny | {"learning_rate": None, "clip_norm": None})
    fresh = Planner().trial(config)
    rate, clip = fresh.recipe.hyper[:2]

    def resumed(rate, clip):
        return Planner([fresh.identity | {"learning_rate": rate, "clip_norm": clip}]).trial(config).recipe.hyper[:2]

    assert resumed(0.05, 0.1) == (0.05, 0.1) != (rate, clip)  # the paper's, which release 0.1.0 borrowed
    assert resumed(1.05 * rate, clip) == (1.05 * rate, clip)
    assert resumed(3 * rate, clip) == (rate, clip)  # another job, which the manifest then refuses

"""What a user's own method can do, and the mistakes in one that are refused before a run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from dptta_jax import Method, Objective, UserError
from dptta_jax.adapt.dynamics import Dynamics, dynamics_of
from dptta_jax.classifier import Classifier, chosen_tensors
from dptta_jax.methods.entropies import entropy
from dptta_jax.methods.registry import make_method
from dptta_jax.models.loading import load_model
from dptta_jax.privacy.strategies import FOR_MOMENTUM, FOR_PLAIN_SGD
from tests import helpers
from tests.helpers import ROOT, TOY, Driver, random_images, shared_driver, toy_logits

IMAGES = random_images(8)


def example(name, **settings):
    return make_method(f"{ROOT}/examples/{name}.py:{name}", 10, **settings)


def mean_gradient(loss, theta):
    return jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(theta, np.float32(IMAGES)).mean(0)


@pytest.mark.parametrize("mode", ["dp", "plain"])
def test_a_gradient_passes_through_a_second_view(mode):
    method = Method(Objective(example_loss=lambda example: entropy(example.model(255 - example.image).logits)))
    expected = mean_gradient(lambda theta, image: entropy(toy_logits(theta, 255 - image)), TOY.source)
    np.testing.assert_allclose(Driver(method, mode).start(clip=1e3).step(IMAGES)[0], expected, atol=1e-5)
    assert expected.any()


def test_the_teacher_is_a_moving_average_and_passes_no_gradient():
    run = Driver(example("mean_teacher", decay=0.75), "dp").start(rate=0.1, clip=1e3)
    run.step(IMAGES)
    theta, teacher = run.learner.theta, run.learner.teacher
    np.testing.assert_allclose(teacher, 0.75 * TOY.source + 0.25 * theta, atol=1e-6)

    def loss(theta, image):
        return optax.softmax_cross_entropy(
            toy_logits(theta, image), jax.nn.softmax(toy_logits(teacher, image[:, ::-1]))
        )

    np.testing.assert_allclose(run.step(IMAGES)[0], mean_gradient(loss, theta), atol=1e-5)


@pytest.mark.parametrize("optimizer", [optax.scale_by_adam(), optax.adam(1.0)], ids=["scale_by_adam", "adam"])
def test_an_optimizer_descends_whether_or_not_it_negates(optimizer):
    run = Driver(Method(Objective(entropy, optimizer=optimizer)), "plain").start(rate=0.01)
    delta = run.step(IMAGES)[0]
    np.testing.assert_allclose(run.learner.theta - TOY.source, -0.01 * np.sign(delta), atol=1e-5)


def test_the_optimizer_is_given_the_distance_from_the_source_and_the_pull_follows_it():
    run = Driver(Method(Objective(entropy, optimizer=optax.add_decayed_weights(2.0))), "plain", pull=0.25).start(
        rate=0.1
    )
    first = run.step(IMAGES)[0]
    np.testing.assert_allclose(run.learner.theta - TOY.source, -0.1 * first * 0.75, atol=1e-6)
    run.step(IMAGES, np.zeros(8, bool))
    np.testing.assert_allclose(run.learner.theta - TOY.source, -0.1 * first * 0.75 * 0.8 * 0.75, atol=1e-6)


def test_correlated_noise_is_chosen_for_the_optimizer():
    for optimizer, strategy in ((optax.identity(), FOR_PLAIN_SGD), (optax.adam(1e-3), FOR_MOMENTUM)):
        assert dynamics_of(Objective(entropy, optimizer=optimizer)).strategy("correlated", 100) == strategy
    assert dynamics_of(Objective(entropy)).strategy("correlated", None) == FOR_MOMENTUM


def test_a_pull_bounds_the_noise_for_ever_and_its_own_strategy_lowers_it():
    pulled = Dynamics(pull=0.01)
    for noise in ("independent", "correlated"):
        long, longer = (pulled.piled_up_noise(noise, steps, None) for steps in (20_000, 200_000))
        assert longer < 1.01 * long < Dynamics().piled_up_noise(noise, 200_000, None)
    unfitted = (
        FOR_MOMENTUM.column_norm(None) / FOR_MOMENTUM.column_norm(2000) * FOR_MOMENTUM.piled_up_noise(2000, 0.9, 0.01)
    )
    assert pulled.piled_up_noise("correlated", 2000, None) < 0.9 * unfitted / 0.1


def test_the_noise_that_piles_up_under_a_pull_is_as_computed():
    run = Driver(helpers.toy_method("tent"), "dp", noise="correlated", pull=0.1, adapts="stem", devices=1)
    run.start(rate=1.0, sigma=8.0)
    squares = []
    for _ in range(30):
        run.step(IMAGES, np.zeros(8, bool))
        squares.append(np.square(run.learner.theta - run.adaptation.network.source).mean())
    assert np.sqrt(np.mean(squares)) == pytest.approx(
        Dynamics(pull=0.1).piled_up_noise("correlated", 30, None), rel=0.03
    )


def test_roid_weighs_by_the_whole_batch_outside_dp():
    one, two = (Driver(helpers.toy_method("roid"), "plain", devices=devices) for devices in (1, 2))
    delta, logits, _ = two.step(IMAGES)
    np.testing.assert_allclose(one.step(IMAGES)[0], delta, rtol=1e-4, atol=1e-5)
    p = np.asarray(jax.nn.softmax(logits))
    diversity, certainty = (
        (x - x.min()) / np.ptp(x) for x in (1 - 1 / np.linalg.norm(p, axis=1), -np.asarray(entropy(logits)))
    )
    weights = np.exp(3 * diversity * certainty) * (diversity >= diversity.mean())
    alone = [shared_driver("roid", "dp").start(clip=1e6).step(IMAGES, np.arange(8) == slot)[0] for slot in range(8)]
    np.testing.assert_allclose(delta, weights @ alone, rtol=1e-3, atol=1e-4)


def checked(method):
    return helpers.resolved({"learning_rate": 0.1, "clip_norm": 1.0}, own=method)


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (Objective(lambda logits, seen: entropy(seen), probe=lambda predict, image, *_: predict(image[::-1])), "zero"),
        (Objective(lambda logits: 0 * logits.sum()), "zero"),
        (Objective(example_loss=lambda example: entropy(example.teacher(example.image).logits)), "zero"),
        (Objective(lambda logits: jnp.sqrt(-entropy(logits) - 1)), "not finite"),
        (Objective(example_loss=lambda example: example.output.features), "scalar"),
        (Objective(example_loss=lambda example: example.label), "no attribute 'label'"),
    ],
)
def test_a_method_that_cannot_learn_is_refused(objective, message):
    with pytest.raises(UserError, match=message):
        checked(Method(objective))


def test_a_method_that_learns_only_from_very_confident_images_or_after_a_step_is_accepted():
    def distance(example):
        return jnp.square(example.output.features - example.teacher(example.image).features).sum()

    for method in (example("fixmatch", threshold=0.999), Method(Objective(example_loss=distance))):
        assert checked(method).method.objective.example_loss is method.objective.example_loss


@pytest.mark.parametrize("name", ["fixmatch", "mean_teacher", "adam"])
def test_the_examples_run_from_the_command_line(tmp_path, tiny, name):
    fields = tiny | {"method.name": f"{ROOT}/examples/{name}.py:{name}", "noise_multiplier": 0}
    fields |= {"method.threshold": 0.3} if name == "fixmatch" else {}
    assert helpers.run(tmp_path, fields)["status"] == "finished"
    source = helpers.load_file(tiny["model"] / "model.safetensors")
    moved = {n for n, v in helpers.load_file(tmp_path / "model/model.safetensors").items() if (v != source[n]).any()}
    assert "blocks.0.norm1.weight" in moved and ("norm.bias" in moved) == (name != "adam")


def test_adapts_takes_groups_patterns_and_a_checkpoints_own_names(tmp_path):
    classifier = Classifier.of(load_model(str(helpers.write_transformers_model(tmp_path))))

    def chosen(text):
        return chosen_tensors(Objective(entropy, tensors=text), classifier.params, classifier.model)

    norms = [f"blocks.{block}.norm{number}" for block in (0, 1) for number in (1, 2)] + ["norm"]
    assert chosen("scales") == [f"{name}.weight" for name in norms]
    assert chosen("biases, head") == [*(f"{name}.bias" for name in norms), "head.bias", "head.weight"]
    assert chosen("blocks.1.mlp.*.bias") == ["blocks.1.mlp.fc1.bias", "blocks.1.mlp.fc2.bias"]
    assert chosen("classifier.bias,head.bias") == ["head.bias"]
    with pytest.raises(UserError, match="adapts=scale matches no tensor. Use norms"):
        chosen("head,scale")

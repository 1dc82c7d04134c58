import dataclasses

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from dptta_jax import Adapter, UserError
from dptta_jax.adapt import guard
from dptta_jax.adapt.adaptation import Current
from dptta_jax.classifier import Classifier
from dptta_jax.methods.auto.gradient import Calibration, Tiers, coarse_to_fine, shares, slope
from dptta_jax.methods.queries import verdicts
from dptta_jax.methods.records import Method
from dptta_jax.models.loading import load_model
from dptta_jax.verdict.text import health_figures
from tests import helpers
from tests.helpers import TOY, TOY_NAMES, TOY_PARAMS, Driver, random_images, toy_method, toy_predict

RNG = np.random.default_rng(0)
SCALES = {"a.weight": np.float32(RNG.uniform(0.1, 1, 5)), "b.weight": np.float32(RNG.uniform(1, 2, 3))}


def guarded_tent():
    return Method(dataclasses.replace(toy_method("tent").objective, guard=True))


@jax.jit
def stretch_matrix(travelled):
    def stretch(vector):
        tensors = {"a.weight": vector[:5], "b.weight": vector[5:8], "b.bias": vector[8:]}
        found = coarse_to_fine().objective.preconditioner.apply(
            tensors, Calibration(SCALES, Tiers(1.0, 1.0, 1.0)), travelled
        )
        return jax.numpy.concatenate([found[name] for name in tensors])

    return jax.vmap(stretch)(np.eye(11, dtype=np.float32))


def test_it_learns_one_factor_first_and_every_value_last():
    first, middle, last = (np.asarray(stretch_matrix(travelled)) for travelled in (0.0, 400.0, 1e12))
    scales = np.concatenate([*SCALES.values(), np.zeros(3)])
    np.testing.assert_allclose(first, np.outer(scales, scales) / np.linalg.norm(scales), atol=1e-6)
    np.testing.assert_allclose(middle, middle.T, atol=1e-6)
    np.testing.assert_allclose(last, np.eye(11), atol=1e-3)
    assert sum(shares(400.0)) == pytest.approx(1) and np.argmax(shares(400.0)) == 1
    assert sum(shares(50.0, True)) == pytest.approx(1) and shares(15.0, True).common > 0.9 < shares(80.0, True).values


def test_its_slope_ignores_the_logits_spread_and_leads_an_unsure_answer_away_from_the_blank():
    logits, blank = np.float32(RNG.standard_normal((2, 1000)))
    unsure, sure = logits / 4, logits + np.float32(np.arange(1000) == 7) * 15
    for one in (unsure, sure):
        found = np.asarray(slope(one, blank))
        assert abs(found.sum()) < 1e-3 and abs(found @ one) < 1e-3 * np.linalg.norm(one)
    assert slope(unsure, blank) @ blank / np.linalg.norm(blank) == pytest.approx(0.12, abs=0.005)
    assert np.linalg.norm(slope(unsure, None)) < 0.01
    np.testing.assert_allclose(slope(sure, blank), slope(sure, None), atol=1e-3)
    assert slope(sure, blank)[7] < -0.5


@pytest.mark.parametrize(("batch", "steps"), [(8, 16), (16, 8), (48, 3)])
def test_the_guards_images_take_turns_and_a_method_reads_their_mean_as_the_blank(batch, steps):
    run, theta = Driver(guarded_tent(), "dp", batch=batch, microbatch=batch, devices=1), TOY.source + 0.1
    run.start(rate=0.0)
    source = run.learner.watch.logits
    run.state = run.state._replace(learner=run.state.learner._replace(theta=run.runner.put(theta[None])))
    for _ in range(steps):
        before = run.learner.watch.logits
        run.step(random_images(batch))
    example = Current(run.adaptation, run.params, run.learner).example(theta, random_images(1)[0], None, None)
    np.testing.assert_array_equal(example.blank, run.learner.watch.logits.mean(0))
    assert (before == source).all(1).any() and not (run.learner.watch.logits == source).all(1).any()


def test_similarity_falls_for_a_collapse_and_for_noise_but_not_for_confidence():
    source, noise = RNG.standard_normal((2, 8, 100))
    assert guard.similarity(source, 5 * source + 3) == pytest.approx(1, rel=1e-4)
    assert guard.similarity(source, source + noise) > 2 * guard.LEAST_SIMILARITY
    for ruined in (source + 100 * np.eye(100)[3], noise, np.nan * source):
        assert not guard.similarity(source, ruined) >= guard.LEAST_SIMILARITY


@pytest.mark.parametrize("mode", ["dp", "clip"])
def test_rule_9_the_guard_rolls_back_on_theta_alone_whatever_the_stream_shows(mode):
    run = Driver(guarded_tent(), mode, batch=128, microbatch=128, devices=1)

    def checked(theta, images):
        run.start(rate=0.0)
        run.state = run.state._replace(learner=run.state.learner._replace(theta=run.runner.put(theta[None])))
        run.step(images)
        return run.learner

    sound, collapsed = TOY.source + 0.1, TOY.source + np.float32([0] * 6 + [50] * 6)
    for images in (random_images(128), random_images(1).repeat(128, 0)):  # the second looks like a collapse
        kept, back = checked(sound, images), checked(collapsed, images)
        assert (kept.theta == sound).all() and kept.watch[:2] == (1, 0)
        assert (back.theta == TOY.source).all() and back.watch[:2] == (0.5, 1) and back.steps == 1
        assert not back.optimizer.trace.any()


@pytest.mark.parametrize(
    ("classes", "patch", "fields", "expected"),
    [
        (1000, 8, {}, True),
        (4, 8, {}, False),  # photos say nothing of what a model of scans expects
        (4, 8, {"public_data": "scans"}, True),
        (4, 1, {"public_data": "scans"}, False),
        (1000, 8, {"equaliser": False}, False),
    ],
)
def test_it_has_the_equaliser_where_the_models_kind_of_image_is_known(tmp_path, classes, patch, fields, expected):
    model = load_model(str(helpers.write_timm_model(tmp_path, classes=classes, patch_size=patch)))
    recipe = helpers.resolved({"method.name": "auto", "adapts": None} | fields, Classifier.of(model))
    assert recipe.config.equaliser is expected and bool(recipe.method.objective.parts) is expected


def test_an_adapter_needs_only_epsilon_and_its_export_and_its_save_answer_as_it_does(tiny_model, tmp_path, monkeypatch):
    images = random_images(192)
    # A random model has nothing to gain.
    monkeypatch.setattr(verdicts, "decided", lambda state, *given: state._replace(verdict=0))
    adapter = Adapter(tiny_model, "auto", epsilon=30, public_data=random_images(8, 1))
    assert [adapter.config[name] for name in ("batch_size", "noise", "equaliser")] == [16, "correlated", True]
    adapter(images // 8)
    assert [phase["times_kept"] for phase in adapter.phases] == [1, 1]
    adapter.export(tmp_path / "model")
    adapter.save(tmp_path / "saved")
    stem = "patch_embed.proj.weight"
    before, now = (load_file(folder / "model.safetensors") for folder in (tiny_model, tmp_path / "model"))
    assert np.linalg.norm(now[stem]) > 1.2 * np.linalg.norm(before[stem])
    for other in (Adapter(tmp_path / "model", mode="source"), Adapter.restore(tmp_path / "saved")):
        np.testing.assert_allclose(other.predict(images[:2]), adapter.predict(images[:2]), atol=1e-5)


def test_a_run_with_far_too_large_a_step_is_rolled_back_and_says_so(tiny, tmp_path):
    fields = tiny | {"learning_rate": 1e9, "batch_size": 256, "data.corruptions": "fog", "noise_seed": 0}
    found = helpers.run(tmp_path, fields | {"method.name": "auto", "predictions": "online"})
    assert found["health"]["rollbacks"] == 1 and "made 1 rollback" in health_figures(found["health"] | {"status": "ok"})
    np.testing.assert_array_equal(helpers.weights(tmp_path), _weights_of(tiny["model"]))


def _weights_of(folder):
    return np.concatenate([tensor.ravel() for _, tensor in sorted(load_file(folder / "model.safetensors").items())])


def test_it_does_not_guess_the_range_of_floats():
    with pytest.raises(UserError, match="Give public_data"):
        Adapter(method="auto", predict=toy_predict, params=TOY_PARAMS, adapts=TOY_NAMES)(np.float32(random_images(1)))

"""Recipes of several phases from the command line."""

import json
import shutil

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dptta_jax import Phase, Recipe, UserError
from dptta_jax.data import loader
from dptta_jax.engine.schedule import schedule
from dptta_jax.models.loading import load_model
from tests import helpers
from tests.engine import recipes
from tests.running.interruptions import signalled_at

IMAGES = helpers.random_images(20)


@pytest.fixture
def fields(tiny, tmp_path):
    recipes.RELEASES.clear()
    return tiny | {"data.source": helpers.write_class_folders(tmp_path / "images", 20), "data.severity": 5}


def run(workdir, fields, recipe, **more):
    settings = {f"method.{name}": more.pop(name) for name in ("keep", "rounds", "images", "fault") if name in more}
    name = recipe if "." in recipe else f"tests.engine.recipes:{recipe}"
    return helpers.run(workdir, fields | {"method.name": name} | settings | more)


def chances(folder):
    model = load_model(str(folder))
    return np.asarray(jax.nn.softmax(jax.jit(model.predictor())(model.params, IMAGES).logits))


def confidences(workdir):
    return [float(row["confidence"]) for row in sorted(helpers.rows(workdir), key=lambda row: row["file"][-7:])]


phases = st.builds(
    Phase,
    st.just(recipes.COLOUR),
    st.integers(1, 9) | st.lists(st.floats(0.1, 10), min_size=1, max_size=5),
    st.floats(0.01, 5),
    st.none() | st.integers(1, 100),
)


@given(st.lists(phases, min_size=1, max_size=4), st.integers(1, 12))
def test_rule_12_the_rounds_that_read_an_image_cost_one_budget_together(phases, folder):
    recipe = Recipe(phases)
    for rounds, share in zip(schedule(recipe, 8, folder), recipe.shares, strict=True):
        costs = sum(np.bincount(one.batches, minlength=folder) / one.noise**2 for one in rounds)
        assert costs.max() == pytest.approx(share)


def test_rule_12_a_round_has_the_noise_that_it_reports_and_that_its_share_asks_for(tmp_path, fields):
    run(tmp_path / "run", fields, "colour", rounds=100, noise_multiplier=2.0, batch_size=32)
    means, noises, counts = zip(*recipes.RELEASES[-100:], strict=True)
    assert set(counts) == {20} and noises == pytest.approx([2 * 10 / 20] * 100, rel=1e-4)
    assert np.std(means, axis=0).mean() == pytest.approx(1, rel=0.15) and len(np.unique(means)) == 300


def test_rules_1_and_2_a_release_is_the_sum_of_clipped_terms_over_a_public_count(tmp_path, fields):
    (fields["data.source"] / "ant/000.png").write_bytes(b"no picture")
    run(tmp_path / "run", fields, "colour", noise_multiplier=0)
    colours = IMAGES[1:].mean((1, 2)) / 220
    clipped = colours / np.maximum(np.linalg.norm(colours, axis=1, keepdims=True), 1)
    assert 0 < (clipped != colours).any(1).mean() < 1
    np.testing.assert_allclose(recipes.RELEASES[-1].mean, clipped.sum(0) / 20, rtol=1e-5)


@pytest.mark.parametrize("recipe", ["colour", "tent"])
def test_rule_7_eight_copies_of_a_picture_move_the_model_as_one_does(tmp_path, fields, recipe):
    """In one batch the other files' slots are alike, so the copies' seven must add what unreadable files would."""
    source, found = fields["data.source"], []
    fields = fields | {"noise_multiplier": 0, "batch_size": 32}
    for name, content in (("copies", (source / "ant/000.png").read_bytes()), ("empty", b"")):
        for number in range(7):
            (source / f"bee/extra{number}.png").write_bytes(content)
        helpers.run(tmp_path / name, fields) if recipe == "tent" else run(tmp_path / name, fields, recipe)
        found.append(helpers.weights(tmp_path / name) if recipe == "tent" else recipes.RELEASES[-1].mean)
    np.testing.assert_allclose(*found, atol=1e-6)


def test_rule_7_repeats_in_the_stream_cost_as_if_they_met_in_one_sum(fields):
    named = {"method.name": "tests.engine.recipes:colour", "data.rounds": 4, "predictions": "final"}
    assert helpers.plan(fields | named).config.noise_multiplier == pytest.approx(4 * 1.082174, abs=1e-5)


def test_the_heads_rounds_cost_one_pass_and_the_finished_model_predicts(tmp_path, fields, monkeypatch, capsys):
    reads, read_image = [], loader.read_image
    monkeypatch.setattr(loader, "read_image", lambda *given: reads.append(1) or read_image(*given))
    results = run(tmp_path / "run", fields, "mix", noise_multiplier=0)
    assert len(reads) == 20 and results["predictions"] == results["config"]["predictions"] == "final"
    np.testing.assert_allclose(recipes.RELEASES[-2].mean, chances(fields["model"]).mean(0), atol=1e-6)
    np.testing.assert_allclose(confidences(tmp_path / "run"), chances(tmp_path / "run/model").max(1), atol=1e-5)
    assert np.abs(chances(tmp_path / "run/model") - chances(fields["model"])).max() > 0.01
    shown = [(phase["name"], phase["share"], phase["outcome"]) for phase in results["phases"]]
    assert shown == [("mix", 0.5, "kept"), ("check", 0.5, "kept")] and "It counted." in capsys.readouterr().out
    assert recipes.RELEASES[-1].mean != 0  # the check saw two models


def test_a_check_drops_all_that_was_proposed_since_the_last(tmp_path, fields):
    results = run(tmp_path / "run", fields, "everything", keep=False)
    assert [phase["outcome"] for phase in results["phases"]] == ["dropped", "dropped", "dropped", "kept"]
    before, now = (
        helpers.load_file(folder / "model.safetensors") for folder in (fields["model"], tmp_path / "run/model")
    )
    assert [name for name in now if (now[name] != before[name]).any()] == ["head.bias"]


@pytest.mark.parametrize("predictions", ["final", "online"])
def test_a_stop_in_the_middle_of_any_round_changes_nothing(tmp_path, tiny, predictions):
    fields = tiny | {"noise_seed": 0, "noise": "correlated", "predictions": predictions, "data.rounds": 2}
    fields |= {"setting": "episodic", "data.rounds": 1} if predictions == "final" else {}
    whole = run(tmp_path / "whole", fields, "everything")
    for batches in (1, 2, 2, 3, 4, 3) if predictions == "final" else (1, 2, 2, 2, 3):
        with signalled_at(batches):
            run(tmp_path / "broken", fields, "everything")
    assert run(tmp_path / "broken", fields, "everything")["phases"] == whole["phases"]
    helpers.assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_a_papers_method_ends_with_the_same_model_whichever_predicts(tmp_path, fields):
    online, final = helpers.run_sweep(
        tmp_path / "sweep", fields | {"noise_multiplier": 0, "export_model": True}, {"predictions": "online,final"}
    )
    np.testing.assert_allclose(helpers.weights(online), helpers.weights(final), atol=1e-6)
    np.testing.assert_allclose(confidences(final), chances(final / "model").max(1), atol=1e-5)
    assert confidences(final) != confidences(online) and helpers.results(online)["predictions"] == "online"


def test_a_query_reads_a_norms_input_and_replaces_its_statistics(tmp_path, fields):
    config = {"architecture": "resnet18", "num_classes": 4, "label_names": helpers.CLASSES}
    config["model_args"] = {"layers": [1] * 4, "channels": [8] * 4}
    config["pretrained_cfg"] = {"input_size": [3, 32, 32], "crop_pct": 1.0, "interpolation": "nearest"}
    config["pretrained_cfg"] |= {"mean": [0.5] * 3, "std": [0.5] * 3}
    folder = helpers.write_model(tmp_path / "resnet", {"config.json": config})
    run(tmp_path / "run", fields | {"model": folder}, "statistics", noise_multiplier=0)
    model = load_model(str(folder))
    layer = next(iter(model.batch_norms))
    inputs = jax.jit(lambda images: model.norm_inputs(model.params, images)[layer])(IMAGES.repeat(2, 1).repeat(2, 2))
    stored = helpers.load_file(tmp_path / "run/model/model.safetensors")[f"{layer}.running_mean"]
    np.testing.assert_allclose(stored, inputs.mean((0, 1, 2)), atol=1e-4)


def test_a_stopped_run_carries_on_under_the_version_that_it_began_with(tmp_path, fields, monkeypatch):
    with monkeypatch.context() as patch, signalled_at(1):
        patch.setattr(recipes.versioned, "version", 1)
        run(tmp_path / "old", fields, "versioned")
    old, new = (run(tmp_path / name, fields, "versioned") for name in ("old", "new"))
    assert [one["phases"][0]["rounds"] for one in (old, new)] == [1, 2] and "It has 20 images." in new["notes"]
    monkeypatch.setattr(recipes.versioned, "version", 1)
    with pytest.raises(UserError, match="later version"):
        run(tmp_path / "new", fields, "versioned")


def test_rule_5_nothing_of_an_image_but_the_sum_is_in_a_checkpoint(tmp_path, fields):
    with signalled_at(5):
        run(tmp_path / "run", fields, "mix")
    assert json.loads((tmp_path / "run/checkpoint/progress.json").read_text())["predicted"] == 0
    [state] = (tmp_path / "run").glob("checkpoint/state-*")
    with helpers.orbax() as checkpointer:
        leaves = checkpointer.restore(state)
    assert leaves["0:pending.sum"].shape == (1, 4)
    assert all(leaf.size <= 8 for name, leaf in leaves.items() if name != "0:phases.about")


@pytest.mark.parametrize(
    ("fault", "message"),
    [("measure", "no attribute 'label'"), ("update", "shapes of its init"), ("propose", r"head.bias of shape \(7,\)")],
)
def test_a_faulty_query_is_refused_before_anything_is_written(tmp_path, fields, fault, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path / "run", fields, "broken", fault=fault)
    assert not (tmp_path / "run").exists()


def test_the_example_query_mends_a_model_that_favours_one_class(tmp_path):
    shutil.copytree(helpers.ROOT / "dptta_jax/models/demo_vit", tmp_path / "model")
    tensors = helpers.load_file(tmp_path / "model/model.safetensors")
    helpers.save_file(
        tensors | {"head.bias": tensors["head.bias"] + 5 * np.eye(10, dtype=np.float32)[6]},
        tmp_path / "model/model.safetensors",
    )
    fields = {"model": tmp_path / "model", "data.corruptions": "fog", "data.limit": 400, "noise_seed": 0}
    source = helpers.run(tmp_path / "source", fields | {"mode": "source"})["mean_top1"]
    assert run(tmp_path / "run", fields, f"{helpers.ROOT}/examples/centring.py:centring")["mean_top1"] > source + 10

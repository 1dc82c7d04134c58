"""Recipes of several phases in an `Adapter`, where each round takes the next arrivals."""

import numpy as np
import pytest

from dptta_jax import Adapter, Phase, Query, Recipe, UserError
from tests import helpers
from tests.engine import recipes

IMAGES, STEPS = helpers.random_images(96), {"batch_size": 8, "learning_rate": 0.05, "clip_norm": 1.0}


def adapter(model, recipe="everything", **options):
    recipes.RELEASES.clear()
    return Adapter(model, f"tests.engine.recipes:{recipe}", **STEPS | options)


@pytest.mark.parametrize("mode", ["dp", "plain"])
def test_calls_of_any_size_answer_as_the_command_does(tiny_model, tmp_path, mode):
    exact = {"mode": mode} | ({"noise_multiplier": 0} if mode == "dp" else {})
    source = helpers.write_class_folders(tmp_path / "images", 96, classes=["ant"])
    fields = {"model": tiny_model, "data.source": source, "data.shuffle": False, "predictions": "online"}
    results = helpers.run(tmp_path / "run", STEPS | fields | exact | {"method.name": "tests.engine.recipes:everything"})
    one = adapter(tiny_model, **exact)
    logits = np.concatenate([one(part) for part in np.split(IMAGES, [1, 11, 12, 50])])
    confidences = np.exp(logits).max(1) / np.exp(logits).sum(1)
    np.testing.assert_allclose(
        confidences, [float(row["confidence"]) for row in helpers.rows(tmp_path / "run")], atol=1e-4
    )
    assert (
        [phase["times_kept"] for phase in one.phases] == [phase["times_kept"] for phase in results["phases"]] == [1] * 4
    )


def test_nothing_is_served_before_its_check_and_each_round_has_the_whole_budget(tiny_model):
    one = adapter(tiny_model, noise_multiplier=2.0)
    source = one.predict(IMAGES[:2])
    one(IMAGES[:55], ids=range(55))
    np.testing.assert_array_equal(one.predict(IMAGES[:2]), source)
    one(IMAGES[55:56], ids=[55])
    assert (one.predict(IMAGES[:2]) != source).all()
    assert [release.noise for release in recipes.RELEASES[-3:]] == pytest.approx([2 / 8] * 3, rel=1e-4)


def test_a_save_in_the_middle_of_a_round_loses_nothing(tiny_model, tmp_path):
    whole, broken = (adapter(tiny_model, noise_multiplier=0) for _ in range(2))
    whole(IMAGES)
    for stop in (4, 24, 52):  # in a query's round, between gradient steps, and in the check
        broken(IMAGES[:stop], ids=range(stop))
        broken.save(tmp_path)
        broken = Adapter.restore(tmp_path, method="tests.engine.recipes:everything")
    broken(IMAGES, ids=range(96))
    assert broken.counts == {"images": 96, "repeats": 80, "steps": 12}
    np.testing.assert_allclose(broken.predict(IMAGES[:2]), whole.predict(IMAGES[:2]), atol=1e-5)


def test_rule_5_a_saved_round_is_noised_and_its_release_says_by_how_much(tiny_model, tmp_path):
    one = adapter(tiny_model, "colour", noise_multiplier=100.0, images=16)
    one(IMAGES[:5], ids=range(5))
    one.save(tmp_path)
    stored = helpers.load_file(tmp_path / "adapter.safetensors")
    assert np.abs(stored["phases.sum"]).max() > 5 and not any(name.startswith(("noise", "pending")) for name in stored)
    one(IMAGES[5:16], ids=range(5, 16))
    assert recipes.RELEASES[-1][1:] == (pytest.approx(100 * 2**0.5 / 16, rel=1e-4), 16)


def test_a_recipe_with_nothing_to_do_answers_as_the_source(tiny_model):
    for phases in (
        [],
        [Phase(recipes.MIX, when=lambda context: False)],
        [Phase(Query(len, init=lambda context: 1, done=bool))],
    ):
        one = Adapter(tiny_model, Recipe(phases), batch_size=8)
        np.testing.assert_allclose(one(IMAGES[:20]), one.predict(IMAGES[:20], source=True), atol=1e-6)


def test_a_recipes_own_defaults_hold_under_any_name_and_other_phases_are_refused(tiny_model, tmp_path):
    assert Adapter(tiny_model, "tests.engine.recipes:versioned").config["batch_size"] == 4
    by_name, by_function = (Adapter(tiny_model, name, noise_seed=0) for name in ("auto", "dptta_jax.methods.auto:auto"))
    assert by_name.config == by_function.config
    Adapter(tiny_model, recipes.mix(4)).save(tmp_path)
    with pytest.raises(UserError, match="not those that were saved"):
        Adapter.restore(tmp_path, method=recipes.colour(4))

"""`--state`, as a nightly job uses it."""

import json
import os
import shutil
import stat

import numpy as np
import pytest
from PIL import Image

from dptta_jax import Adapter, Recipe, UserError, main, total_epsilon
from dptta_jax.nightly import night
from dptta_jax.serving.adapted_model import AdaptedModel
from dptta_jax.storage.workdir import Workdir
from tests import helpers
from tests.engine import recipes

IMAGES = helpers.random_images(64, seed=5)


def write(folder, numbers, names=None, suffix="png"):
    for number, name in zip(numbers, names or numbers, strict=True):
        (path := folder / f"{name}.{suffix}").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[number]).save(path)


def choosy(num_classes, facts):
    return recipes.mix(num_classes) if (facts.images or 0) > 20 else Recipe([])


@pytest.fixture
def tonight(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(night, "_IMAGES_A_SIGMA", 0)  # so a batch is enough
    usual = {"model": tiny_model, "data.source": "in", "batch_size": 8, "epsilon": 2000}
    usual["method.name"] = "tests.engine.recipes:mix"

    def run(fields=None, *more):
        main.main(["--config=tent", "--state=state", "--workdir=out", *helpers.flags(usual | (fields or {})), *more])
        return None if more else helpers.results(tmp_path / "out")

    return run


def told(results, *keys):
    return [results["night"][key] for key in keys]


def test_each_picture_is_learnt_from_once_whatever_happens_to_its_files(tmp_path, tonight, capsys, monkeypatch):
    inbox, state = tmp_path / "in", tmp_path / "state"
    write(inbox, range(10), suffix="jpg")
    (inbox / "empty.jpg").touch()
    first = tonight()
    assert [entry["file"] for entry in first["unreadable"]] == ["empty.jpg"] and told(first, "new") == [10]
    assert first["phases"][0]["outcome"] == "kept" and len(helpers.rows(tmp_path / "out")) == 11
    weights, learnt = helpers.weights(state), first["night"]["learnt"]

    # They are moved and copied, and five new pictures take old names and old dates. Five are too few.
    shutil.move(inbox, tmp_path / "archive"), inbox.mkdir(), shutil.move(tmp_path / "archive", inbox)
    shutil.copy(inbox / "archive/0.jpg", inbox / "copy.jpg")
    write(inbox, range(10, 15), range(5), "jpg")
    for name in range(5):
        os.utime(inbox / f"{name}.jpg", ns=(0, (inbox / f"archive/{name}.jpg").stat().st_mtime_ns))
    second = tonight()
    assert told(second, "new", "known", "waiting", "learnt") == [5, 11, 5, 0]
    assert np.array_equal(helpers.weights(state), weights) and "needs 8 pictures, and has 5" in capsys.readouterr().out
    [private] = state.glob("ids-*")
    assert stat.S_IMODE(private.stat().st_mode) == 0o600

    # The waiting pictures outlast their files. The job dies between its save and its export, and is run again.
    shutil.copytree(state, tmp_path / "backup"), shutil.rmtree(inbox), inbox.mkdir()
    tonight({}, "--config.seed=0")
    assert "Nothing to do tonight" in capsys.readouterr().out
    write(inbox, range(15, 20))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(AdaptedModel, "export", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        tonight()
    assert np.array_equal(helpers.weights(state), weights)
    write(tmp_path / "labelled", [10, 40, 41], ["ant/a", "ant/b", "bee/c"], "jpg")
    last = tonight({"check_data": "labelled"})
    assert told(last, "new", "waiting", "learnt_in_all") == [0, 0, learnt + 10] and last["comparison"]["images"] == 2
    assert not np.array_equal(helpers.weights(state), weights) and (tmp_path / "out/report.html").exists()
    statement = json.loads((state / "model/privacy.json").read_text())
    assert statement["privacy"] == first["privacy"] and 1999 < total_epsilon([statement]) <= 2000
    assert f"| {learnt + 10} |" in (state / "model/PRIVACY.md").read_text()
    restored = Adapter.restore(state, method="tests.engine.recipes:mix")
    rows = helpers.rows(tmp_path / "out")
    chances = np.exp(restored.predict([inbox / row["file"] for row in rows]))
    np.testing.assert_allclose(chances.max(1) / chances.sum(1), [float(row["confidence"]) for row in rows], atol=1e-4)

    refused = [({"epsilon": 3}, "epsilon was 2000.0, and is now 3"), ({"method.keep": False}, "method.keep")]
    refused += [({"model": state / "model"}, "weights have changed"), ({"setting": "episodic"}, "cannot be combined")]
    refused += [({"class_mix": "even"}, "shares of class_mix")]
    for fields, message in refused:
        with pytest.raises(UserError, match=message):
            tonight(fields)
    with Workdir("state/nights").locked(), pytest.raises(UserError, match="Another job"):
        tonight()
    restored(IMAGES[:1]), restored.save(state)
    with pytest.raises(UserError, match="saved by an Adapter"):
        tonight()
    shutil.copytree(tmp_path / "backup", state, ignore=shutil.ignore_patterns("model"), dirs_exist_ok=True)
    for _ in ("an older save", "no save"):
        with pytest.raises(UserError, match="spend ε twice"):
            tonight()
        (state / "adapter.safetensors").unlink(missing_ok=True)


def test_rule_7_an_id_has_one_limit_over_all_nights_and_gradient_steps_carry_on(tmp_path, tonight, tiny):
    fields = {"method.name": "tent", "learning_rate": 0.05, "clip_norm": 1, "data.ids": "folder", "max_appearances": 2}
    fields |= {"epsilon": 1e5}
    write(tmp_path / "in", range(9), [f"p{n // 2}/{n}" for n in range(9)])
    assert told(tonight(fields), "learnt") == [9]
    write(tmp_path / "in", range(9, 19), ["P0/a", "p4/b", "p4/c", *(f"q{n}/a" for n in range(7))])
    results = tonight(fields)
    assert told(results, "new", "past_limit", "learnt") == [8, 2, 8]
    assert results["privacy"]["unit"] == "record (data.ids=folder) of up to 2 images"
    assert helpers.load_file(tmp_path / "state/adapter.safetensors")["learner.steps"] == 3

    with pytest.raises(UserError, match="'P0' has 3 images"):
        helpers.plan(tiny | fields | {"data.source": "in", "data.severity": 5})
    ordinary = helpers.plan(tiny | fields | {"data.source": "in", "data.severity": 5, "max_appearances": 3}).provenance
    assert "data.ids=folder" in ordinary.privacy["unit"] and ordinary.history["stages"][0]["records"] == 12


def test_a_release_that_was_too_small_to_keep_makes_the_next_larger():
    kept, dropped = {"outcome": "kept"}, {"outcome": "dropped"}
    cases = [(200, None), (200, [kept]), (200, [kept, dropped]), (400, [dropped]), (900, [dropped])]
    assert [night.next_fewest(*case, sigma=3) for case in cases] == [200, 200, 400, 768, 900]


def test_a_night_replaces_no_runs_files_and_keeps_its_state_out_of_the_images(tmp_path, tonight, capsys):
    write(tmp_path / "in", range(1))
    with pytest.raises(UserError, match="The state in/state is inside"):
        tonight({}, "--state=in/state")
    tonight({}, "--dry_run")
    tonight({"method.name": "tests.nightly.test_nights:choosy"}, "--dry_run")
    assert "learns once 22 new" in capsys.readouterr().out and [path.name for path in tmp_path.iterdir()] == ["in"]
    (tmp_path / "out").mkdir(), (tmp_path / "out/predictions.csv").touch()
    with pytest.raises(UserError, match="predictions.csv, from elsewhere"):
        tonight()

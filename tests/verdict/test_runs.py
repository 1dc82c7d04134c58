"""The verdict of whole runs: the source model's pass, and `check_data`."""

import dataclasses
import os
import shutil
import signal

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from dptta_jax import UserError
from dptta_jax.engine.forward import Forward
from dptta_jax.health import sampling
from dptta_jax.models.loading import load_model
from dptta_jax.running import source_pass
from dptta_jax.running.checkup import health_of
from dptta_jax.running.predictions import Tally
from dptta_jax.running.stopping import Stopped
from dptta_jax.verdict.answers import Answers
from dptta_jax.verdict.check_data import groups_of
from tests import helpers
from tests.helpers import rows, run


@pytest.fixture(scope="module")
def fields(tiny, tmp_path_factory):
    """The tiny model gives every image one class, until its logits are centred."""
    model = load_model(str(folder := shutil.copytree(tiny["model"], tmp_path_factory.mktemp("centred") / "model")))
    tensors = helpers.load_file(folder / "model.safetensors")
    tensors["head.bias"] -= np.mean(jax.jit(model.predictor())(model.params, helpers.random_images(48)).logits, 0)
    save_file({name: np.array(tensor) for name, tensor in tensors.items()}, folder / "model.safetensors")
    return tiny | {"model": folder, "noise_seed": 0}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    return helpers.write_class_folders(tmp_path_factory.mktemp("check"), 12, seed=7)


@pytest.fixture
def passes(monkeypatch):
    """An entry for each batch that a model predicts outside a gradient step."""
    found, computed = [], Forward._computed
    monkeypatch.setattr(Forward, "_computed", lambda *given: found.append(1) or computed(*given))
    return found


def top1(table, column="prediction"):
    return pytest.approx(100 * np.mean([row[column] == row["label"] for row in table]))


def test_the_source_stands_beside_each_prediction_and_one_pass_serves_a_whole_sweep(tmp_path, fields, passes):
    trials = helpers.run_sweep(tmp_path, fields | {"trials_per_wave": 1}, {"mode": "dp,source", "seed": "0,1"})
    assert len(passes) == 6
    for adapted, source in zip(trials[:2], trials[2:], strict=True):
        table, found = rows(adapted), helpers.results(adapted)
        for row, alone in zip(table, rows(source), strict=True):
            assert (row["source_prediction"], row["source_prediction_name"]) == (
                alone["prediction"],
                alone["prediction_name"],
            )
            assert float(row["source_confidence"]) == pytest.approx(float(alone["confidence"]), abs=1e-5)
        assert any(row["prediction"] != row["source_prediction"] for row in table)
        assert found["comparison"] == found["stream_comparison"] and found["comparison"]["predictions"] == "online"
        assert found["comparison"]["source_top1"] == found["mean_source_top1"] == top1(rows(source))
        assert found["comparison"]["adapted_top1"] == top1(table) and found["domains"][0]["top5"] is None


def test_past_the_limit_the_source_predicts_a_sample_of_each_domain(tmp_path, fields, passes, monkeypatch, capsys):
    monkeypatch.setattr(sampling, "_OF_ONLINE", (4, 4))
    found, table = run(tmp_path, fields | {"source_limit": 16}), rows(tmp_path)
    sample = [*range(8, 16), *range(28, 36)]
    assert [number for number, row in enumerate(table) if row["source_prediction"]] == [*sample, *range(36, 40)]
    assert len(passes) == 3 and found["comparison"]["images"] == 16 and found["health"]["status"] == "unknown"
    assert found["comparison"]["adapted_top1"] == top1([table[number] for number in sample])
    assert "a sample of 16 images" in capsys.readouterr().out


def test_the_sources_pass_is_stopped_and_resumed(tmp_path, fields, passes, monkeypatch):
    run(tmp_path / "whole", fields)
    monkeypatch.setattr(source_pass, "STEPS_BETWEEN_FETCHES", 4)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        read = source_pass.read_batches
        patch.setattr(
            source_pass, "read_batches", lambda *a, **k: os.kill(os.getpid(), signal.SIGTERM) or read(*a, **k)
        )
        run(tmp_path / "run", fields)
    assert len(passes) == 10 and not (tmp_path / "run/model").exists()
    run(tmp_path / "run", fields)
    assert len(passes) == 12 and rows(tmp_path / "run") == rows(tmp_path / "whole")
    assert not (tmp_path / "run/checkpoint").exists()


def test_rules_9_and_11_check_data_scores_the_finished_model_and_changes_no_byte_of_it(tmp_path, fields, check, capsys):
    fields = fields | {"data.labels": "none"}
    assert run(tmp_path / "later", fields)["comparison"] is None
    assert "accuracy is unknown" in capsys.readouterr().out
    found = run(tmp_path / "run", fields | {"check_data": check})["comparison"]
    assert capsys.readouterr().out.split("\n\n")[-1].startswith(f"Verdict  {found['verdict']}")
    assert (found["scored_on"], found["predictions"], found["images"]) == ("check_data", "final", 12)
    for model, key in ((fields["model"], "source"), (tmp_path / "run/model", "adapted")):
        alone = run(tmp_path / key, {"model": model, "data.source": check, "mode": "source", "batch_size": 8})
        assert found["by_class"][key] == alone["comparison"]["by_class"]["source"]
    assert found["by_class"]["source"] != found["by_class"]["adapted"]

    assert run(tmp_path / "later", fields | {"check_data": check})["comparison"] == found
    assert "12 check images" in (tmp_path / "later/report.html").read_text()
    assert (tmp_path / "later/report.html").stat().st_mode & 0o077 == 0
    one, other = ({f.name: f.read_bytes() for f in (tmp_path / name / "model").iterdir()} for name in ("run", "later"))
    assert one == other


def test_check_images_that_cannot_serve_are_left_out_before_the_run(tmp_path, fields, check):
    copy = shutil.copytree(check, tmp_path / "check")
    shutil.copy(fields["data.source"] / "fog/2/ant/000.png", copy / "ant/renamed.png")
    (copy / "bee/empty.png").touch()
    trial = helpers.plan(fields | {"check_data": copy})
    assert trial.check.stream.images == 12
    assert [note.split("which ")[1] for note in trial.notes if "left out" in note] == [
        "are also adapted on (ant/renamed.png).",
        "cannot be read (bee/empty.png).",
    ]
    (tmp_path / "labels.csv").write_text("file,label\nant/000.png,dog\nbee/001.png,cat\n")
    labelled = helpers.plan(fields | {"check_data": copy, "check_labels": tmp_path / "labels.csv"}).check.stream
    assert labelled.images == 2 and labelled.labels[0, :2].tolist() == [3, 2]


def test_check_data_with_nothing_to_check_is_refused(tmp_path, fields, check):
    for given, message in [
        ({"check_data": fields["data.source"]}, "also adapted on .* Move them out"),
        ({"check_data": check / "ant"}, "has no labels. Put its images in folders"),
        ({"check_data": tmp_path / "absent"}, "In check_data: .* does not exist"),
        ({"check_data": check, "check_labels": tmp_path / "absent.csv"}, "In check_data: Cannot read"),
    ]:
        with pytest.raises(UserError, match=message):
            run(tmp_path / "run", fields | given)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("labels", "shares", "expected"),
    [
        ("none", None, None),
        ("none", (0.97, 0, 0, 0.03), 0.97),
        ("none", (0.5, 0.5, 0, 0), 0.5),
        ("auto", (1, 0, 0, 0), 0.25),
    ],
)
def test_health_expects_the_labels_mix_or_else_the_stated_one(fields, labels, shares, expected):
    trial = helpers.plan(fields | {"data.labels": labels})
    trial = dataclasses.replace(trial, recipe=dataclasses.replace(trial.recipe, class_shares=shares))
    every, ants = np.ones(48, bool), Answers.of(np.tile([3.0, 0, 0, 0], (48, 1)))
    found = health_of(trial, Tally(every, every, every, ants, ants), True, 0)
    assert found["expected_share"] == expected and bool(found["reasons"]) == (expected in (0.25, 0.5))


def test_the_images_of_one_id_are_one_observation(tmp_path, fields):
    for owner in "ab":
        helpers.write_class_folders(tmp_path / owner, 4, seed=ord(owner))
    given = fields | {"data.source": tmp_path, "data.shuffle": False}
    assert len(set(groups_of(helpers.plan(given).stream))) == 8
    by_owner = helpers.plan(given | {"data.ids": "folder", "max_appearances": 4})
    assert groups_of(by_owner.stream).tolist() == [0] * 4 + [1] * 4

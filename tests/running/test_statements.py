"""What a run says of itself: its history, its tuning, its health and its notes."""

import json

import pytest

from dptta_jax import Adapter, UserError, epsilon_for, noise_multiplier_for, total_epsilon
from dptta_jax.data.catalog import TUNING_CORRUPTIONS
from dptta_jax.privacy.statement import SHORT_TAILS, TUNED_ON_THE_STREAM, privacy_statement
from tests import helpers


def statement_in(folder):
    return json.loads((folder / "privacy.json").read_text())


def test_rule_10_each_stage_is_carried_on_and_the_totals_are_stated(tmp_path, tiny, capsys):
    helpers.run(tmp_path / "monday", tiny | {"epsilon": 3})
    adapter = Adapter(tmp_path / "monday/model", mode="source")
    adapter.export(tmp_path / "copy")
    results = helpers.run(tmp_path / "tuesday", tiny | {"model": tmp_path / "copy", "epsilon": 1})
    history = statement_in(tmp_path / "tuesday/model")["history"]
    assert history == results["history"] == results["privacy"]["history"]
    assert [round(stage["privacy"]["epsilon"], 3) for stage in history["stages"]] == [3, 1]
    both = epsilon_for(sum(noise_multiplier_for(epsilon) ** -2 for epsilon in (3, 1)) ** -0.5)
    assert (history["epsilon_in_one_stage"], history["epsilon_in_all_stages"]) == pytest.approx((3, both), rel=1e-4)
    assert f"{both:.4g} for one that was in all" in capsys.readouterr().out


def test_rule_10_a_stage_with_no_guarantee_is_never_hidden(tmp_path, tiny, caplog):
    helpers.run(tmp_path, tiny | {"mode": "plain"})
    adapter = Adapter(tmp_path / "model", epsilon=1, learning_rate=0.1, clip_norm=1)
    adapter.save(tmp_path / "saved")
    Adapter.restore(tmp_path / "saved").export(tmp_path / "again")
    for history in (adapter.privacy["history"], statement_in(tmp_path / "again")["history"]):
        assert [stage["mode"] for stage in history["stages"]] == ["plain", "dp"]
        assert history["epsilon_in_one_stage"] is history["epsilon_in_all_stages"] is None
    assert "stage 1 had no guarantee" in caplog.text
    (tmp_path / "model/privacy.json").write_text('{"privacy": {"epsilon": 1}}')
    with pytest.raises(UserError, match="how the model was adapted before"):
        helpers.plan(tiny | {"model": tmp_path / "model"})


def test_runs_compose():
    statements = [
        privacy_statement(noise_multiplier_for(epsilon), 1e-6, "independent") for epsilon in (1, 5, 10, 15, 20)
    ]
    assert total_epsilon(statements) == pytest.approx(32.2, abs=0.05)
    assert total_epsilon([*statements, None]) == float("inf") and total_epsilon([]) == 0
    with pytest.raises(ValueError, match="statements"):
        total_epsilon([1.0, 2.0])


@pytest.fixture
def search(tmp_path, tiny):
    for name in (*TUNING_CORRUPTIONS, "fog"):
        helpers.write_class_folders(tmp_path / "tree" / name / "2", 8)
    return tiny | {
        "data.source": tmp_path / "tree",
        "learning_rate": None,
        "tuning_rates": "0.01,0.1",
        "export_model": True,
    }


def test_tuning_on_the_streams_own_photos_is_said_and_recorded(tmp_path, search, capsys):
    [trial] = helpers.run_sweep(tmp_path / "sweep", search, {})
    assert statement_in(trial / "model")["privacy"]["caveats"] == [TUNED_ON_THE_STREAM]
    assert TUNED_ON_THE_STREAM in capsys.readouterr().out
    later = search | {"tuning_rates": None, "presets": tmp_path / "sweep/tuning/presets.csv"}
    assert helpers.plan(later).recipe.privacy["caveats"] == [TUNED_ON_THE_STREAM]


def test_generated_corruptions_of_the_private_files_are_no_public_tuning_data(tmp_path, search, capsys):
    photos = helpers.write_class_folders(tmp_path / "photos", 4)
    helpers.run_sweep(tmp_path / "no", search | {"data.source": photos, "data.generate": True}, {}, "--dry_run")
    assert TUNED_ON_THE_STREAM in capsys.readouterr().out


def test_any_labelled_public_folder_serves_for_tuning(tmp_path, search):
    public = helpers.write_class_folders(tmp_path / "public", 12, seed=9)
    [trial] = helpers.run_sweep(tmp_path / "sweep", search | {"tuning_data": public}, {})
    tried = [helpers.results(one) for one in tmp_path.glob("sweep/tuning/trials/*")]
    assert [(run["config"]["data"]["source"], run["domains"][0]["images"]) for run in tried] == [(str(public), 12)] * 2
    assert not {TUNED_ON_THE_STREAM, SHORT_TAILS} & set(helpers.results(trial)["privacy"]["caveats"])


def test_a_ruined_run_warns_and_a_sound_one_does_not(tmp_path, capsys):
    fields = {"data.limit": 1024, "data.corruptions": "fog", "clip_norm": 1, "noise_seed": 0, "epsilon": 1}
    sound, ruined = (helpers.results(one) for one in helpers.run_sweep(tmp_path, fields, {"learning_rate": "0.003,3"}))
    assert (
        sound["mean_top1"] > 60 and sound["health"]["status"] == "ok" and sound["health"]["agreement_with_source"] > 0.7
    )
    assert ruined["mean_top1"] < 40 and ruined["health"]["status"] == "warning" and ruined["health"]["reasons"]
    assert ruined["health"]["piled_up_noise"] == pytest.approx(1000 * sound["health"]["piled_up_noise"], rel=0.02)
    assert capsys.readouterr().out.count("health warning") == 1


def test_results_have_the_checkpoints_tag_and_every_note_that_the_screen_had(tmp_path, tiny, capsys):
    model = helpers.write_timm_model(tmp_path / "source")
    config = json.loads((model / "config.json").read_text())
    config["pretrained_cfg"]["tag"] = "augreg_in21k"
    (model / "config.json").write_text(json.dumps(config))
    results = helpers.run(tmp_path / "run", tiny | {"model": model, "mode": "source"})
    on_screen = [
        line.removeprefix("Note     ") for line in capsys.readouterr().out.splitlines() if line.startswith("Note")
    ]
    assert results["notes"] == on_screen and any("only 2 of the benchmark's 15" in note for note in on_screen)
    assert results["weights_tag"] == "augreg_in21k"


@pytest.mark.parametrize(
    ("name", "value"),
    [("data.concentration", 1), ("data.severity", 3), ("data.tfds_dir", "x"), ("public_data", "demo"), ("epsilon", 3)],
)
def test_a_field_that_does_nothing_gets_a_note(tiny, tree, name, value):
    fields = tiny | {"data.source": tree / "fog/1", "data.severity": 5, "mode": "clip"}
    assert not any("does nothing" in note for note in helpers.plan(fields).notes)
    assert any(note.startswith(f"{name} does nothing") for note in helpers.plan(fields | {name: value}).notes)

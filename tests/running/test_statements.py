"""What a run says of itself: its history, its tuning, its health and its notes."""

import hashlib
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from dptta_jax import Adapter, UserError, epsilon_for, main, noise_multiplier_for, total_epsilon
from dptta_jax.config.schema import Config
from dptta_jax.data.catalog import TUNING_CORRUPTIONS
from dptta_jax.privacy import keys
from dptta_jax.privacy.history import describe_history
from dptta_jax.privacy.statement import SHORT_TAILS, TUNED_ON_THE_STREAM, privacy_statement, rounded_up, with_count
from dptta_jax.running.stream_checks import with_fitting_delta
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
    assert f"{rounded_up(both)} for one that was in all" in capsys.readouterr().out
    assert (results["privacy"]["epsilon"], total_epsilon([results["privacy"]])) == pytest.approx((both, both), rel=1e-4)
    two_branches = epsilon_for(sum(noise_multiplier_for(epsilon) ** -2 for epsilon in (3, 1, 1)) ** -0.5)
    assert total_epsilon([results["privacy"]] * 2) == pytest.approx(two_branches, rel=1e-4)


def test_rule_10_a_stage_with_no_guarantee_is_never_hidden(tmp_path, tiny, caplog, capsys):
    helpers.run(tmp_path, tiny | {"mode": "plain"})
    adapter = Adapter(tmp_path / "model", epsilon=1, learning_rate=0.1, clip_norm=1)
    adapter.save(tmp_path / "saved")
    Adapter.restore(tmp_path / "saved").export(tmp_path / "again")
    for history in (adapter.history, statement_in(tmp_path / "again")["history"]):
        assert [stage["mode"] for stage in history["stages"]] == ["plain", "dp"]
        assert history["epsilon_in_one_stage"] is history["epsilon_in_all_stages"] is None
    assert "stage 1 had no guarantee" in caplog.text
    assert adapter.privacy is statement_in(tmp_path / "again")["privacy"] is None
    results = helpers.run(tmp_path / "later", tiny | {"model": tmp_path / "model", "epsilon": 1})
    assert results["privacy"] is None and "covers the pixels" not in capsys.readouterr().out
    (tmp_path / "model/privacy.json").write_text('{"privacy": {"epsilon": 1}}')
    with pytest.raises(UserError, match="how the model was adapted before"):
        helpers.plan(tiny | {"model": tmp_path / "model"})


def test_a_statement_about_other_weights_gives_no_guarantee(tmp_path, tiny):
    helpers.run(tmp_path, tiny)
    again = tiny | {"model": tmp_path / "model"}
    assert helpers.plan(again).provenance.privacy
    shutil.copy(tiny["model"] / "model.safetensors", tmp_path / "model")
    provenance = helpers.plan(again).provenance
    assert provenance.privacy is None and "not those that its privacy.json" in describe_history(provenance.history)


@pytest.mark.parametrize("replacement", ["a copy", "unreadable", "a tuning image"])
def test_rule_11_neighbours_export_the_same_bytes_but_for_the_weights(tmp_path, tiny, monkeypatch, replacement):
    monkeypatch.setattr(keys, "secret_key", lambda: np.arange(8, dtype=np.uint32))  # `noise_seed` has no statement
    images, public = (helpers.write_class_folders(tmp_path / name, 8, seed) for seed, name in enumerate("ab"))
    fields, exports = tiny | {"data.source": images, "data.severity": 5, "export_model": True}, []
    if replacement == "a tuning image":
        fields |= {"learning_rate": None, "tuning_rates": "0.05", "tuning_data": public}
    for name in ("before", "after"):
        [trial] = helpers.run_sweep(tmp_path / name, fields, {"seed": 0})
        files = {path.name: path.read_bytes() for path in (trial / "model").iterdir()}
        digest = hashlib.sha256(weights := files.pop("model.safetensors")).hexdigest().encode()
        assert digest in files["privacy.json"] and statement_in(trial / "model")["privacy"]
        header = weights[: 8 + int.from_bytes(weights[:8], "little")]
        exports.append((header, {name: content.replace(digest, b"") for name, content in files.items()}))
        other = (images if replacement == "a copy" else public) / "bee/001.png"
        (images / "ant/000.png").write_bytes(b"?" if replacement == "unreadable" else other.read_bytes())
    assert exports[0] == exports[1]
    assert (TUNED_ON_THE_STREAM in helpers.results(trial)["notes"]) == (replacement == "a tuning image")


def test_a_second_run_with_no_workdir_gives_the_total_also_from_inside_the_data(tmp_path, tiny, monkeypatch, capsys):
    monkeypatch.chdir(helpers.write_class_folders(tmp_path, 8))
    for _ in range(2):
        assert "Total" not in capsys.readouterr().out
        main.main(["--config=tent", *helpers.flags(tiny | {"data.source": ".", "epsilon": 1})])
    total = epsilon_for(noise_multiplier_for(1) / 2**0.5)
    assert f"compose to ε = {rounded_up(total)}" in capsys.readouterr().out
    assert len({helpers.results(run)["data_sha256"] for run in tmp_path.glob(".runs/*")}) == 1


def test_delta_must_be_below_one_over_the_count_of_images(tiny):
    with pytest.raises(UserError, match="below 1/40"):
        helpers.plan(tiny | {"delta": 0.025})
    stream = helpers.plan(tiny | {"delta": 0.024}).stream
    loose = Config().updated({"delta": 0.1})
    assert with_fitting_delta(loose, stream, [loose.flat()]) == loose  # a job that began so carries on
    with pytest.raises(UserError, match="one batch"):
        Adapter(tiny["model"], delta=0.1)


def test_the_default_delta_suits_any_count_of_images(monkeypatch):
    monkeypatch.setattr("dptta_jax.data.identity.counts", lambda stream: (stream.images, None))
    deltas = [with_fitting_delta(Config(), SimpleNamespace(images=n)).delta for n in (750_000, 1_000_000)]
    assert deltas == [1e-6, 1e-7]
    statement = privacy_statement(2.0, 1e-6, "independent")
    assert with_count(statement, 999_999) == statement
    assert f"ε = {rounded_up(epsilon_for(2.0, 1e-8))}" in with_count(statement, 20_000_000)["caveats"][0]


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

"""A single run from the command line: what it writes, prints and refuses."""

import json
import re
import subprocess

import jax
import numpy as np
import pytest

from dptta_jax import UserError, main
from dptta_jax.config.schema import Config
from dptta_jax.models.loading import load_model
from dptta_jax.running import job
from dptta_jax.running.waves import Compiler
from tests import helpers
from tests.helpers import rows, run, weights


def test_writes_its_files_and_compiles_the_step_once(tmp_path, tiny, capsys, caplog, monkeypatch):
    monkeypatch.setattr(job, "Compiler", Compiler)
    with jax.log_compiles():
        results = run(tmp_path, tiny | {"setting": "episodic"})
    assert sum(record.getMessage().startswith("Compiling jit(step_trials)") for record in caplog.records) == 1
    table, printed = rows(tmp_path), capsys.readouterr().out
    assert [row["domain"] for row in table] == ["gaussian_noise"] * 20 + ["fog"] * 20
    for domain, part in zip(results["domains"], (table[:20], table[20:]), strict=True):
        assert domain["top1"] == pytest.approx(100 * np.mean([row["prediction"] == row["label"] for row in part]))
        assert all(row["file"].startswith(helpers.CLASSES[int(row["label"])]) for row in part)
    assert results["privacy"].keys() >= {
        "epsilon",
        "delta",
        "noise_multiplier",
        "unit",
        "adjacency",
        "covers",
        "not_covered",
    }
    assert json.loads((tmp_path / "model/privacy.json").read_text())["privacy"] == results["privacy"]
    assert "σ = 1.082174" in printed and "only model/ may be released" in printed and "gaussian_noise" in printed
    assert {path.name for path in tmp_path.iterdir()} - {".lock"} == {
        "model",
        "predictions.csv",
        "report.html",
        "results.json",
        "run.json",
    }


def test_top_5_counts_the_five_likeliest_classes(tmp_path):
    classes = [f"class{number}" for number in range(12)]
    model, images = helpers.write_timm_model(tmp_path / "model", classes=classes), helpers.random_images(48)
    source = helpers.write_class_folders(tmp_path / "images", 48, classes=classes)
    [domain] = run(tmp_path / "run", {"model": model, "data.source": source, "mode": "source"})["domains"]
    loaded = load_model(str(model))
    logits = np.asarray(jax.jit(loaded.predictor())(loaded.params, images).logits)
    ranks = (logits > logits[np.arange(48), np.arange(48) % 12, None]).sum(1)
    assert (ranks == 4).any() and (ranks == 5).any()
    assert (domain["top1"], domain["top5"]) == pytest.approx((100 * np.mean(ranks < 1), 100 * np.mean(ranks < 5)))


def test_secret_noise_differs_between_runs_and_seeded_noise_claims_nothing(tmp_path, tiny):
    for name in "ab":
        run(tmp_path / name, tiny)
        assert run(tmp_path / f"seeded-{name}", tiny | {"noise_seed": 0})["privacy"] is None
    assert not np.array_equal(weights(tmp_path / "a"), weights(tmp_path / "b"))
    helpers.assert_same_run(tmp_path / "seeded-a", tmp_path / "seeded-b")


def test_episodic_starts_each_domain_from_the_source_model(tmp_path, tiny):
    fields = tiny | {"noise_multiplier": 0}
    results = run(tmp_path / "episodic", fields | {"setting": "episodic"})
    run(tmp_path / "continual", fields)
    run(tmp_path / "alone", fields | {"data.corruptions": "fog"})
    assert rows(tmp_path / "episodic")[20:] == rows(tmp_path / "alone") != rows(tmp_path / "continual")[20:]
    assert results["privacy"] is None


def test_a_given_noise_multiplier_wins(tiny):
    recipe = helpers.plan(tiny | {"noise_multiplier": 8.449358, "epsilon": 20}).recipe
    assert recipe.privacy["epsilon"] == recipe.config.epsilon == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("name", ["eata", "deyo", "deyo_come"])
def test_the_other_configs_have_a_preset_that_fits_the_demo(name, capsys):
    main.main([f"--config=configs/{name}.py", "--config.data.limit=64", "--dry_run"])
    assert re.search(rf"Method +{name}\b.*\n.*\(from the demo's presets\)", capsys.readouterr().out)


@pytest.mark.parametrize("name", ["tent", "sar"])
def test_a_config_beats_the_source_model_on_the_demo_with_a_preset_that_fits(tmp_path, name):
    results = run(tmp_path, {"data.limit": 1024, "data.corruptions": "fog", "noise_seed": 0}, f"configs/{name}.py")
    assert results["hyperparameters"] == "from the demo's presets" and results["config"]["method"]["name"] == name
    assert results["mean_source_top1"] == pytest.approx(69.2, abs=0.2) and results["comparison"]["gain"] > 0
    assert "ImageNet" not in results["data"]["description"]


def test_a_users_own_method_runs_from_a_file(tmp_path, tiny):
    (tmp_path / "mine.py").write_text(
        "from dptta_jax import Method, Objective\n"
        "def mine(num_classes, power=2):\n    return Method(Objective(lambda logits: -logits.max() ** power))\n"
    )
    results = run(tmp_path / "run", tiny | {"method.name": f"{tmp_path}/mine.py:mine", "method.power": 1})
    assert results["config"]["method"]["power"] == 1 and results["privacy"]


def test_help_explains_every_field(capsys):
    with pytest.raises(SystemExit):
        main.main(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert all(f"{name}:" in text and field.description[:20] in text for name, field in Config.options().items())


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        *[(f"--config.epsilon={value}", "epsilon must be") for value in ("0", "-1", "nan", "inf", "ten", "1,5")],
        ("--config.delta=1", "delta must be"),
        ("--config.epsilom=1", "Did you mean epsilon"),
        ("--config.source=x", "Did you mean data.source"),
        ("--config.method=sar", "Did you mean method.name"),
        ("--epsilon=1", "Did you mean --config.epsilon"),
        ("--config.mode=DP", "Did you mean dp"),
        ("--config.batch_size=0.5", "whole number"),
        ("--config.batch_size=1000000", "16384"),
        ("--config.data.shuffle=maybe", "True or False"),
        ("--config.data.source=/no/such", "does not exist"),
        ("--config.data.corruptions=fog,snow", "no snow in"),
        ("--config.data.severity=5", "no folder .*gaussian_noise/5"),
        ("--config.data.corruptions=clean", "data.clean"),
        ("--config.data.generate", "clean images"),
        ("--config.data.labels=/no/such.csv", "Cannot read"),
        ("--config.method.name=tnet", "Did you mean tent"),
        ("--config.method.name=nowhere.py:f", "Cannot load"),
        ("--config.method.rho=1", "tent has no setting method.rho"),
        ("--config.model=nobody/nothing", "Cannot get the model"),
        ("--config=configs/sra.py", "Did you mean sar"),
        ("--config=sweeps/epsilon", "is a sweep"),
        ("--process_id=1", "--coordinator"),
    ],
)
def test_a_mistake_is_refused_briefly_before_anything_is_written(tmp_path, tiny, flag, message):
    with pytest.raises(UserError, match=message) as refusal:
        main.main(["--config=tent", f"--workdir={tmp_path / 'run'}", *helpers.flags(tiny), flag])
    assert str(refusal.value).count("\n") < 2 and not (tmp_path / "run").exists()


def test_the_command_prints_a_mistake_without_a_traceback(tmp_path):
    done = subprocess.run(helpers.command("main", tmp_path, {"epsilon": -1}), capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.startswith("Error: epsilon must be") and done.stderr.count("\n") == 1

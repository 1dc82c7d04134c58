"""What release 0.1.0 stored in another shape than today's. That release wrote the archive, with these settings."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from dptta_jax import Adapter, UserError
from dptta_jax.privacy.history import history_of
from dptta_jax.privacy.statement import SHORT_TAILS, privacy_statement
from dptta_jax.storage import manifest
from dptta_jax.storage.results import read_results, write_results
from dptta_jax.storage.workdir import Workdir
from tests import helpers
from tests.stored.samples import STEPS

SOURCES = {"model": "./source", "data.source": "./images"}


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "0.1.0-eata.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


def test_the_numbered_leaves_of_two_cohorts_are_found_by_their_trials():
    fields = STEPS | SOURCES | {"method.fisher_data": "./public", "method.fisher_alpha": 10, "noise_multiplier": 0}
    grid = {"mode": "dp,plain", "method.name": "eata", "learning_rate": "0.02,0.05"}
    trials = helpers.run_sweep(Path("stopped"), fields | {"export_model": True, "learning_rate": None}, grid)
    assert len(trials) == 4
    for trial in trials:
        helpers.assert_same_run(trial, Path("finished/trials") / trial.name, 1e-4)


def test_a_private_run_under_a_borrowed_preset_resumes_and_says_whose_noise_it_had(capsys):
    before = json.loads(Path("borrowed/run.json").read_text())["trials"][""]
    results = helpers.run(Path("borrowed"), SOURCES | {"batch_size": 4})
    assert "Resuming at step 2" in capsys.readouterr().out and results["privacy"]["caveats"] == [SHORT_TAILS]
    assert results["config"]["learning_rate"] == before["learning_rate"]


def test_a_saved_eata_on_a_users_own_model_keeps_its_fisher_its_memory_and_its_tensors():
    def predict(params, x):
        return x.reshape(len(x), -1)[:, ::100] / 32 * params["w"] + params["b"]

    adapter = Adapter.restore(
        "own", predict=predict, params={"w": np.ones(8, np.float32), "b": np.zeros(8, np.float32)}
    )
    adapter(helpers.random_images(16)[8:])
    np.testing.assert_allclose(adapter.params["w"], np.load("own.npy"), atol=1e-5)
    assert not adapter.params["b"].any() and adapter.params["w"].std() > 1e-3


def test_results_that_stated_the_last_stage_first_are_read_with_their_whole_history():
    own = privacy_statement(8.0, 1e-6, "independent")
    for first, mu in ((None, None), (own, pytest.approx(2**0.5 * own["mu"]))):
        stored = {"privacy": own | {"history": history_of([{"privacy": first}, {"privacy": own}])}}
        write_results(Workdir("."), "", stored | {"config": {"method": {}}})
        assert (read_results(Workdir("."), "")["privacy"] or {}).get("mu") == mu


def test_a_run_that_had_all_the_classes_does_not_resume_under_a_data_sets_own():
    stored = json.loads(Path("borrowed/run.json").read_text())
    stored["trials"][""]["data.source"] = "/data/imagenet-a"
    Path("borrowed/run.json").write_text(json.dumps(stored))
    [identity] = manifest.read_manifest(workdir := Workdir("borrowed")).values()
    manifest.claim(workdir, {"": identity | {"data.classes": "all"}})
    with pytest.raises(UserError, match="data.classes was all, and is now the data set's"):
        manifest.claim(workdir, {"": identity | {"data.classes": manifest.THE_DATA_SETS}})

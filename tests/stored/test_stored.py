"""What each release stored still opens, whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from dptta_jax import Adapter, report
from tests import helpers
from tests.stored.samples import RUN, SEEDED


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob("*.zip")), ids=lambda path: path.stem)
def samples(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)


def test_a_stopped_run_resumes_in_a_new_noise_epoch(capsys):
    helpers.run(Path("stopped"), SEEDED)
    assert "Resuming at step 2 of 4" in capsys.readouterr().out
    assert helpers.results(Path("stopped"))["status"] == "finished"


def test_a_finished_run_is_not_run_again(capsys):
    helpers.run(Path("finished"), SEEDED)
    assert "already finished" in capsys.readouterr().out


def test_results_are_reported():
    report.main(["finished", "sweep", "--out=report"])
    table = Path("report/accuracy.md").read_text()
    for workdir in (Path("finished"), *Path("sweep/trials").iterdir()):
        assert f"{helpers.results(workdir)['mean_top1']:.1f}" in table


def test_presets_are_read():
    trial = helpers.plan(RUN | {"learning_rate": None, "presets": "sweep/presets.csv"})
    assert f",{trial.config.learning_rate}," in Path("sweep/presets.csv").read_text()


def test_a_saved_adapter_and_its_exported_model_predict_as_they_did():
    for adapter in (Adapter.restore("adapter", model="./source"), Adapter(model="./exported", mode="source")):
        np.testing.assert_allclose(adapter.predict(helpers.random_images(2)), np.load("logits.npy"), atol=1e-4)

"""What each release stored still opens, whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from dptta_jax import Adapter, report
from dptta_jax.privacy.statement import SHORT_TAILS
from tests import helpers
from tests.stored.samples import RUN, SEEDED


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob("*[0-9].zip")), ids=lambda path: path.stem)
def samples(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)
    return request.param.stem


def test_a_stopped_run_carries_on_from_its_state(samples, capsys):
    results = helpers.run(Path("stopped"), SEEDED)
    assert "Resuming at step 2 of 4" in capsys.readouterr().out and results["status"] == "finished"
    # The third batch is answered from the saved state. After it, 0.1.0's run goes on in a new noise epoch.
    same = 12 if samples == "0.1.0" else 14
    for one, other in zip(*(helpers.rows(Path(name))[:same] for name in ("stopped", "finished")), strict=True):
        assert (one["file"], float(one["entropy"])) == (other["file"], pytest.approx(float(other["entropy"]), abs=1e-4))


def test_the_guarantee_of_a_saved_adapter_and_of_an_export_is_carried_on(samples):
    [stage] = helpers.plan(RUN | {"model": "./exported"}).earlier
    for statement in (stage["privacy"], Adapter.restore("adapter", model="./source").privacy):
        assert statement["epsilon"] == pytest.approx(10) and statement["caveats"] == [SHORT_TAILS] * (
            samples == "0.1.0"
        )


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


def test_a_saved_adapter_knows_the_ids_that_it_had(samples):
    adapter = Adapter.restore("adapter", model="./source")
    adapter(helpers.random_images(2), ids=[7, 8])
    assert adapter.pending == (2 if samples == "0.1.0" else 1)  # 0.1.0 took no ids
    adapter.save("adapter"), adapter.export("exported")  # each may replace what it came from
    assert Adapter("./exported", mode="source").history["epsilon_in_all_stages"] == pytest.approx(10)

"""What release 0.3.0 stored of a recipe of several phases: a stopped run, a saved `Adapter` and a nightly state."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from dptta_jax import Adapter
from tests import helpers
from tests.stored.samples import ARRIVALS, AUTO_RUN, SAVED_AT, run_a_night


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "0.3.0-auto.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


def test_a_run_that_stopped_in_a_round_ends_as_the_unbroken_one_did(capsys):
    results = helpers.run(Path("stopped"), AUTO_RUN, "auto")
    assert "Resuming at step 17" in capsys.readouterr().out
    outcomes = [[phase["outcome"] for phase in one["phases"]] for one in (results, helpers.results(Path("finished")))]
    assert outcomes[0] == outcomes[1] and "kept" in outcomes[0]
    helpers.assert_same_run(Path("stopped"), Path("finished"), 1e-4)


def test_an_adapter_that_was_saved_in_a_round_carries_on_as_it_did():
    adapter = Adapter.restore("adapter", model="./source")
    adapter(ARRIVALS[SAVED_AT:])
    np.testing.assert_allclose(adapter.predict(ARRIVALS[:2]), np.load("logits.npy"), atol=1e-4)
    assert adapter.counts["images"] == len(ARRIVALS)


def test_a_nightly_state_keeps_its_model_the_pictures_that_it_knows_and_those_that_wait():
    before = helpers.weights(Path("state"))
    night = run_a_night(90)["night"]
    assert [night[key] for key in ("new", "known", "waiting", "learnt_in_all")] == [6, 84, 26, 64]
    np.testing.assert_array_equal(helpers.weights(Path("state")), before)

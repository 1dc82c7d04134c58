"""What release 0.2.0 stored of `auto`, with the equaliser on. That release wrote the archive, with these settings."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from dptta_jax import Adapter
from tests import helpers

FIELDS = {"model": "./source", "data.source": "./images", "batch_size": 4, "noise_seed": 0, "equaliser": True}
IMAGES = helpers.random_images(20)


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "0.2.0-auto.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


def test_a_stopped_run_ends_as_the_unbroken_one_did(capsys):
    results = helpers.run(Path("stopped"), FIELDS, "auto")
    assert "Resuming at step 3 of 6" in capsys.readouterr().out and results["config"]["equaliser"]
    helpers.assert_same_run(Path("stopped"), Path("finished"), 1e-4)
    helpers.run(Path("finished"), FIELDS, "auto")
    assert "already finished" in capsys.readouterr().out


def test_a_saved_adapter_predicts_and_carries_on_as_it_did():
    adapter, logits = Adapter.restore("adapter", model="./source"), np.load("logits.npz")
    for one in (adapter, Adapter("./exported", mode="source")):
        np.testing.assert_allclose(one.predict(IMAGES[:2]), logits["saved"], atol=1e-4)
    adapter(IMAGES[11:], ids=range(11, 20))
    assert adapter.counts == {"images": 20, "repeats": 1, "steps": 5}
    np.testing.assert_allclose(adapter.predict(IMAGES[:2]), logits["carried_on"], atol=1e-4)
    assert np.abs(logits["carried_on"] - logits["saved"]).max() > 1e-3


def test_a_saved_adapter_with_a_secret_key_keeps_its_guarantee():
    adapter = Adapter.restore("private", model="./source")
    np.testing.assert_allclose(adapter.predict(IMAGES[:2]), np.load("private.npy"), atol=1e-4)
    assert adapter.privacy["epsilon"] == pytest.approx(10)

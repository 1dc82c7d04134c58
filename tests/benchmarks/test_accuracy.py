import importlib

import numpy as np
import pytest

from tests import helpers


@pytest.fixture
def accuracy(monkeypatch):
    monkeypatch.syspath_prepend(helpers.ROOT / "benchmarks")
    return importlib.import_module("accuracy")


def test_each_hostile_stream_is_what_its_row_says(accuracy):
    pool = accuracy.Images(np.full((10_000, 1, 1, 1), 99, np.uint8), np.arange(10_000) % 10, np.arange(10))
    _, most, one, rare, few, black = (accuracy.skewed(pool, kind, 2) for kind in accuracy.HOSTILE)
    assert [(stream.labels == 2).sum() for stream in (most, one, rare)] == [700, 1000, 970]
    assert (rare.labels == 5).sum() == len(few.labels) == 30
    assert black.images[black.labels < 0].max() < 5 and (black.labels < 0).sum() == 600 and pool.images.min() == 99


def test_a_part_is_scored_once_and_then_read_from_the_cache(accuracy, tiny_model, tmp_path, monkeypatch, capsys):
    np.savez(tmp_path / "few.npz", images=helpers.random_images(8), labels=np.arange(8) % 4)
    case = accuracy.Case("Tiny", "few", {"model": tiny_model, "data.source": tmp_path / "few.npz", "batch_size": 8})
    monkeypatch.setitem(accuracy.PARTS, "demo", lambda *given: [case])
    for _ in range(2):
        accuracy.main(["demo", f"--cache={tmp_path}", "--epsilons=1"])
        assert capsys.readouterr().out.splitlines()[-1].split()[-3:] == ["+0.0", "+0.0", "0"]
    assert len((tmp_path / "runs.jsonl").read_text().splitlines()) == 2

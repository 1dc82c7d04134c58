import gzip
import re
import runpy
import secrets

import numpy as np

from dptta_jax.privacy import keys
from tests.helpers import ROOT


def test_the_training_example_learns(tmp_path, capsys, monkeypatch):
    """On files in Fashion-MNIST's format, whose two classes are dark and bright."""
    labels = np.arange(32, dtype=np.uint8) % 2
    for split, count in (("train", 32), ("t10k", 4)):
        pixels = np.repeat(255 * labels[:count], 28 * 28).tobytes()
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels))
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels[:count].tobytes()))
    main = runpy.run_path(str(ROOT / "examples/private_training.py"))["main"]
    monkeypatch.setitem(main.__globals__, "BATCH_SIZE", 16)  # so that every batch has one shape
    monkeypatch.setattr(secrets, "randbits", lambda _: 0)
    monkeypatch.setattr(keys, "secret_key", lambda: np.zeros(8, np.uint32))
    monkeypatch.setattr("dptta_jax.noise_multiplier_for", lambda *_, **__: 1.5)  # slow, and tested apart
    main([str(tmp_path), "--epochs=3", "--epsilon=3"])
    printed = capsys.readouterr().out
    assert re.findall(r"Epoch (\d)", printed) == ["1", "2", "3"] and "Epoch 3: 100.0 %" in printed

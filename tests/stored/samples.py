"""Writes a sample of everything that this version stores: python -m tests.stored.samples NAME.zip

Add an archive when a format changes. Never write an old one again: it stands for the files that users have.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import dptta_jax
from tests import helpers
from tests.running.interruptions import signalled_at

STEPS = {"batch_size": 4, "learning_rate": 0.05, "clip_norm": 1.0}
RUN = STEPS | {"model": "./source", "data.source": "./images", "method.name": "sar", "noise": "correlated"}
SEEDED = RUN | {"noise_seed": 0}


def write_samples():
    helpers.write_timm_model(Path("source"))
    helpers.write_class_folders(Path("images"), 14)
    helpers.run(Path("finished"), SEEDED)
    with signalled_at(2):
        helpers.run(Path("stopped"), SEEDED)
    helpers.run_sweep(Path("sweep"), RUN | {"learning_rate": None}, {"learning_rate": "0.01,0.1"})
    adapter = dptta_jax.Adapter(model="./source", method="sar", epsilon=10, **STEPS)
    adapter(helpers.random_images(8), ids=range(8))
    adapter.save("adapter")
    adapter.export("exported")
    np.save("logits.npy", adapter.predict(helpers.random_images(2)))


if __name__ == "__main__":
    archive = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_samples()
        shutil.make_archive(str(archive.with_suffix("")), "zip")

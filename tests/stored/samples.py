"""Writes samples of all that this version stores: python -m tests.stored.samples

Add the archives of each release. Never write an old one again: it stands for the files that users have.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

import numpy as np

import dptta_jax
from dptta_jax import main
from tests import helpers
from tests.running.interruptions import signalled_at

STEPS = {"batch_size": 4, "learning_rate": 0.05, "clip_norm": 1.0}
RUN = STEPS | {"model": "./source", "data.source": "./images", "method.name": "sar", "noise": "correlated"}
SEEDED = RUN | {"noise_seed": 0}
AUTO = {"batch_size": 16, "epsilon": 300, "class_mix": "ant=70,bee=10,cat=10,dog=10", "noise_seed": 0}
AUTO_RUN = AUTO | {"model": "./source", "data.source": "./images"}
ARRIVALS, SAVED_AT = helpers.random_images(320, seed=1), 220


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


def run_a_night(count):
    """Once so many pictures have come."""
    shutil.rmtree("inbox", ignore_errors=True)
    fields = AUTO_RUN | {"data.source": helpers.write_class_folders(Path("inbox"), count, seed=2)}
    main.main(["--config=auto", "--state=state", "--workdir=night", *helpers.flags(fields)])
    return helpers.results(Path("night"))


def write_samples_of_phases():
    """Each is stored in the middle of a query's round, or with pictures that wait."""
    helpers.write_timm_model(Path("source"))
    helpers.write_class_folders(Path("images"), 80)
    helpers.run(Path("finished"), AUTO_RUN, "auto")
    with signalled_at(17):
        helpers.run(Path("stopped"), AUTO_RUN, "auto")
    adapter = dptta_jax.Adapter("./source", "auto", **AUTO)
    adapter(ARRIVALS[:SAVED_AT])
    adapter.save("adapter")
    adapter = dptta_jax.Adapter.restore("adapter")
    adapter(ARRIVALS[SAVED_AT:])
    np.save("logits.npy", adapter.predict(ARRIVALS[:2]))
    run_a_night(64), run_a_night(84)
    shutil.rmtree("inbox")


if __name__ == "__main__":
    for ending, write in (("", write_samples), ("-auto", write_samples_of_phases)):
        archive = Path(__file__).absolute().with_name(dptta_jax.__version__ + ending)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            write()
            shutil.make_archive(str(archive), "zip")

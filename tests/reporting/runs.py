"""Results as JSON, made from one that release 0.1.0 wrote, so that no test of the report has to adapt a model."""

import copy
import json
import zipfile
from pathlib import Path

import numpy as np

with zipfile.ZipFile(Path(__file__).parents[1] / "stored/0.1.0.zip") as archive:
    _RELEASED = json.loads(archive.read("sweep/trials/000-learning_rate=0.01/results.json"))
SIGMAS = {1: 8.449358, 10: 1.082174}
DIAGNOSTICS = {
    "percent_kept": 90.0,
    "percent_clipped": 40.0,
    "rank_correlation": 0.5,
    "sample": {"loss": [0.1, 0.5, 2], "gradient_norm": [0.2, 3, 1]},
}


def result(top1=50.0, mode="dp", epsilon=10, domains=("fog", "snow"), **fields):
    """A run as 0.1.0 recorded it. `fields` are of its config, with `data__order` for `data.order`."""
    run, is_private = copy.deepcopy(_RELEASED), mode == "dp"
    run["config"] |= {"mode": mode, "epsilon": epsilon if is_private else None, "learning_rate": 0.05}
    if mode == "source":
        run["config"] |= {"learning_rate": None, "clip_norm": None}
    for name, value in fields.items():
        group, _, own = name.rpartition("__")
        (run["config"][group] if group else run["config"])[own] = value
    run["privacy"] = run["privacy"] | {"mu": 2 / SIGMAS[epsilon]} if is_private else None
    run["domains"] = [run["domains"][0] | {"name": name, "images": 400, "top1": top1} for name in domains]
    ends = (200 * np.arange(1, 2 * len(domains) + 1)).tolist()
    return run | {"mean_top1": top1, "curve": {"images": ends, "top1": [top1] * len(ends)}}


def health(*reasons, **figures):
    names = ("largest_class_share", "effective_classes", "agreement_with_source", "piled_up_noise")
    return {
        "health": {"status": "warning" if reasons else "ok", "reasons": list(reasons)} | dict.fromkeys(names) | figures
    }


def epsilon_sweep():
    """Seed 1 has the easier images, by far more than any arm gains."""
    arms = [{"mode": "source"}, {"epsilon": 1}, {"epsilon": 10}]
    scores = [(40.0, 60.0), (39.0, 59.0), (42.0, 63.0)]
    return [result(top1[seed], seed=seed, **arm) for arm, top1 in zip(arms, scores, strict=True) for seed in (0, 1)]


def write_workdir(folder, runs, unfinished=0):
    names = [f"trials/{number}" for number in range(len(runs) + unfinished)]
    for name, run in zip(names, runs, strict=False):
        (folder / name).mkdir(parents=True)
        (folder / name / "results.json").write_text(json.dumps(run))
    (folder / "run.json").write_text(json.dumps({"format_version": 1, "trials": {name: {} for name in names}}))
    return str(folder)

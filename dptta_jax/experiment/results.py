"""A finished trial's files. `results.json` is written last, and marks the trial as finished."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from dptta_jax.experiment import environment
from dptta_jax.experiment.checkpoint import Progress
from dptta_jax.experiment.config import nested
from dptta_jax.experiment.diagnostics import write_diagnostics
from dptta_jax.experiment.plan import Trial
from dptta_jax.experiment.predictions import scores, write_predictions
from dptta_jax.experiment.workdir import Workdir
from dptta_jax.models.export import export_model

FORMAT_VERSION = 1
Results = dict[str, Any]


def is_finished(workdir: Workdir, trial_name: str) -> bool:
    return workdir.exists(f"{trial_name}/results.json")


def read_results(workdir: Workdir, trial_name: str) -> Results:
    return workdir.read_json(f"{trial_name}/results.json", FORMAT_VERSION)


def write_results(
    workdir: Workdir,
    trial: Trial,
    progress: Progress,
    chunks: Callable[[], Iterable[np.ndarray]],
    adapted: dict[str, np.ndarray],
) -> None:
    with workdir.writing(f"{trial.name}/predictions.csv") as path:
        tally = write_predictions(trial, chunks(), path)
    diagnostics = None
    if trial.settings["diagnostics"]:
        with workdir.writing(f"{trial.name}/diagnostics.csv") as path:
            diagnostics = write_diagnostics(trial, chunks(), path)
    sound = all(np.isfinite(tensor).all() for tensor in adapted.values())
    wanted, model = trial.settings["export_model"], trial.task.model
    if sound and (not trial.name if wanted is None else wanted):
        with workdir.writing(f"{trial.name}/model") as path:
            export_model(model, adapted, trial.recipe.privacy, path)
    catalog, images = trial.catalog, trial.stream.images
    results = {
        "format_version": FORMAT_VERSION,
        "status": "finished" if sound and tally.finite[tally.read].all() else "diverged",
        **scores(trial, tally),
        "privacy": trial.recipe.privacy,
        "diagnostics": diagnostics,
        "config": nested(trial.settings),
        "hyperparameters": trial.recipe.origin,
        "data": {"kind": catalog.kind, "description": catalog.description, "generated": catalog.generated},
        "data_sha256": trial.data_hash,
        "num_classes": trial.task.num_classes,
        "unreadable": tally.unreadable,
        "weights_sha256": model.sha256,
        "model_config_sha256": model.config_sha256,
        "versions": environment.versions(),
        "devices": environment.devices(),
        "timing": {
            "seconds": round(progress.seconds, 3),
            "trials_in_wave": len(progress.trials),
            "ms_per_image": round(1000 * progress.seconds / images / len(progress.trials), 4),
            "ms_per_step": progress.ms_per_step,
            "peak_memory_mb": environment.peak_memory_mb(),
        },
    }
    workdir.write_json(f"{trial.name}/results.json", results)

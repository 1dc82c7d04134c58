"""Writes a finished trial's files."""

from collections.abc import Callable, Iterable

import numpy as np

from dptta_jax.privacy.statement import SHORT_TAILS
from dptta_jax.running import environment
from dptta_jax.running.checkup import Checkup
from dptta_jax.running.diagnostics import write_diagnostics
from dptta_jax.running.predictions import scores, write_predictions
from dptta_jax.running.trial import Adapted, Trial
from dptta_jax.storage.checkpoint import Progress
from dptta_jax.storage.exports import publish_model
from dptta_jax.storage.results import write_results
from dptta_jax.storage.workdir import Workdir


def publish(
    workdir: Workdir,
    trial: Trial,
    progress: Progress,
    chunks: Callable[[], Iterable[np.ndarray]],
    adapted: Adapted,
    checkup: Checkup,
) -> None:
    trial = trial.with_caveat(SHORT_TAILS) if progress.short_tails else trial
    config, model, catalog, provenance = trial.config, trial.model, trial.catalog, trial.provenance
    with workdir.writing(f"{trial.name}/predictions.csv") as path:
        tally = write_predictions(trial, chunks(), path)
    diagnostics = None
    if config.diagnostics:
        with workdir.writing(f"{trial.name}/diagnostics.csv") as path:
            diagnostics = write_diagnostics(trial, chunks(), path)
    sound = all(np.isfinite(tensor).all() for tensor in adapted.tensors.values())
    if sound and (not trial.name if config.export_model is None else config.export_model):
        publish_model(workdir, f"{trial.name}/model", model, adapted.tensors, provenance)
    finite = sound and bool(tally.finite[tally.read].all())
    results = {
        "status": "finished" if finite else "diverged",
        **scores(trial, tally),
        "predictions": config.predictions,
        "phases": adapted.phases,
        "health": checkup.health(trial, tally.predicted, finite, adapted.rollbacks),
        "privacy": provenance.privacy,
        "history": provenance.history,
        "notes": trial.notes,
        "diagnostics": diagnostics,
        "config": config.model_dump(),
        "hyperparameters": trial.recipe.choice.origin,
        "data": {name: getattr(catalog, name) for name in ("kind", "description", "generated", "has_severities")},
        "labels": trial.stream.labelling.how,
        "data_sha256": trial.data_hash,
        "num_classes": trial.classifier.num_classes,
        "unreadable": tally.unreadable,
        "weights_tag": model.tag,
        "weights_sha256": model.sha256,
        "model_config_sha256": model.config_sha256,
        "versions": environment.versions(),
        "devices": environment.devices(),
        "timing": {
            "seconds": round(progress.seconds, 3),
            "trials_in_wave": len(progress.trials),
            "ms_per_image": round(1000 * progress.seconds / trial.stream.images / len(progress.trials), 4),
            "ms_per_step": progress.ms_per_step,
            "peak_memory_mb": environment.peak_memory_mb(),
        },
    }
    write_results(workdir, trial.name, results)

"""Writes a finished trial's files."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from dptta_jax.classifier import with_class_names
from dptta_jax.privacy.statement import SHORT_TAILS
from dptta_jax.running import environment
from dptta_jax.running.checkup import against_the_source, health_of
from dptta_jax.running.diagnostics import write_diagnostics
from dptta_jax.running.predictions import scores, tally_of, write_predictions
from dptta_jax.running.trial import Adapted, Trial
from dptta_jax.storage.checkpoint import Progress
from dptta_jax.storage.exports import publish_model
from dptta_jax.storage.results import Results, write_results
from dptta_jax.storage.workdir import Workdir
from dptta_jax.verdict.answers import NO_ANSWER
from dptta_jax.verdict.page import REPORT, report_page


def publish(
    workdir: Workdir,
    trial: Trial,
    progress: Progress,
    chunks: Callable[[], Iterable[np.ndarray]],
    adapted: Adapted,
    source: np.ndarray | None,
    check: dict[str, Any] | None,
) -> None:
    """`source` has the source model's rows, and `check` the comparison on `check_data`. `model/` reads neither."""
    trial = trial.with_caveat(SHORT_TAILS) if progress.short_tails else trial
    config, model, catalog, provenance = trial.config, trial.model, trial.catalog, trial.provenance
    tally = tally_of(trial, chunks(), source)
    with workdir.writing(f"{trial.name}/predictions.csv") as path:
        unreadable = write_predictions(trial, tally, path)
    diagnostics = None
    if config.diagnostics:
        with workdir.writing(f"{trial.name}/diagnostics.csv") as path:
            diagnostics = write_diagnostics(trial, chunks(), path)
    sound = all(np.isfinite(tensor).all() for tensor in adapted.tensors.values())
    if sound and (not trial.name if config.export_model is None else config.export_model):
        named = with_class_names(model, trial.stream.labelling.classes)
        publish_model(workdir, f"{trial.name}/model", named, adapted.tensors, provenance)
    finite = sound and NO_ANSWER not in tally.adapted.predicted[tally.read]
    results = {
        "status": "finished" if finite else "diverged",
        **scores(trial, tally),
        "predictions": config.predictions,
        **against_the_source(trial, tally, check),
        "phases": adapted.phases,
        "health": health_of(trial, tally, finite, adapted.rollbacks),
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
        "unreadable": unreadable,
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
    _write(workdir, trial, results)


def publish_check(workdir: Workdir, trial: Trial, results: Results, check: dict[str, Any] | None) -> None:
    """Gives a finished trial the verdict of other `check_data`."""
    config = results["config"] | trial.config.model_dump(include={"check_data", "check_labels"})
    notes = [note for note in results.get("notes", ()) if not note.startswith("check_data: ")]
    notes += trial.check.notes if trial.check else ()
    _write(workdir, trial, results | {"comparison": check, "config": config, "notes": notes})


def _write(workdir: Workdir, trial: Trial, results: Results) -> None:
    with workdir.writing(f"{trial.name}/{REPORT}") as path:
        path.write_text(report_page(results), encoding="utf-8")
    write_results(workdir, trial.name, results)

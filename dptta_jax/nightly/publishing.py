"""A night's files: the exported model, and a run's predictions, results and report under that model."""

import dataclasses
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dptta_jax.engine.state import Overlay
from dptta_jax.errors import UserError, listed
from dptta_jax.nightly.settings import MODEL
from dptta_jax.running.job import run_job
from dptta_jax.running.trial import Trial
from dptta_jax.serving.adapted_model import AdaptedModel
from dptta_jax.storage.export_folder import files_to_replace
from dptta_jax.storage.manifest import MANIFEST
from dptta_jax.storage.results import Results, write_results
from dptta_jax.storage.workdir import Workdir
from dptta_jax.verdict.page import REPORT, report_page

_MARK, _PREDICTIONS = ".night", "predictions.csv"


def check_replaceable(workdir: Workdir) -> None:
    """A night replaces the files of an earlier night, and no others."""
    names = (MANIFEST, "results.json", _PREDICTIONS, REPORT)
    if not workdir.exists(_MARK) and (foreign := list(filter(workdir.exists, names))):
        raise UserError(f"{workdir.location} already holds {listed(foreign)}, from elsewhere. Use a new workdir.")
    files_to_replace(workdir, MODEL)


def publish(
    workdir: Workdir, trial: Trial, model: AdaptedModel, night: dict[str, Any], say: Callable[[str], None]
) -> Results:
    """It only reads the model, so it costs no privacy, and can be done again after any failure."""
    config, provenance = trial.config.updated({"predictions": "final"}), model.provenance
    recipe = dataclasses.replace(provenance.recipe, phases=[], notes=night["notes"])
    recipe = dataclasses.replace(recipe, config=config.updated({"export_model": False}))
    with tempfile.TemporaryDirectory() as scratch:
        trial = dataclasses.replace(trial, recipe=recipe, start=Overlay(model.tensors))
        [results] = run_job([trial], Workdir(scratch), say)
        results |= {"privacy": provenance.privacy, "history": provenance.history, "config": config.model_dump()}
        results |= {"phases": night["phases"], "night": {k: v for k, v in night.items() if k not in results}}
        with workdir.writing(_MARK) as path:
            path.touch()
        with workdir.writing(_PREDICTIONS) as path:
            shutil.copyfile(Path(scratch, _PREDICTIONS), path)
    with workdir.writing(REPORT) as path:
        path.write_text(report_page(results), encoding="utf-8")
    write_results(workdir, "", results)
    return results

"""Judges a finished trial against its source model: its health, and with labels a verdict."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dptta_jax.config.budget import episodes
from dptta_jax.data.labels.classes import NO_LABEL
from dptta_jax.engine.forward import Forward
from dptta_jax.engine.state import differing
from dptta_jax.health.assessment import assess
from dptta_jax.health.sampling import Sample
from dptta_jax.methods.inputs import Tensors
from dptta_jax.models.loading import load_model
from dptta_jax.running import hosts
from dptta_jax.running.predictions import Tally
from dptta_jax.running.source_pass import compared_slots, health_slots
from dptta_jax.running.trial import Trial
from dptta_jax.storage.workdir import Workdir
from dptta_jax.trees import named_leaves
from dptta_jax.verdict.answers import predicted_mix
from dptta_jax.verdict.check_data import groups_of, labels_in_play
from dptta_jax.verdict.comparison import compare


def health_of(trial: Trial, tally: Tally, finite: bool, rollbacks: int) -> dict[str, Any] | None:
    """Of an episodic run's domains, the last that warns stands for all."""
    if trial.config.mode == "source":
        return None
    found, stream = [], trial.stream
    labels, samples = labels_in_play(stream, trial.classifier.classes), health_slots(trial)
    for slots, episode in zip(samples, episodes(stream, trial.config.setting), strict=True):
        where = f"At the end of {stream.visits[stream.visit.flat[slots[-1]]].name}: " * (len(stream.visits) > 1)
        slots = slots[tally.paired[slots]]
        source, known = tally.source.at(slots), labels[slots][labels[slots] != NO_LABEL]
        sample = Sample(tally.adapted.predicted[slots].clip(0), source.predicted.clip(0), source.confidence)
        # A few labels may have been picked by class, so they tell the mix only where most images have one.
        mix = trial.recipe.class_shares
        if 2 * len(known) > len(slots):
            mix = tuple(np.bincount(known, minlength=len(trial.names)) / len(known))
        one = assess(sample, trial.recipe.piled_up_noise(len(episode)), finite, rollbacks, mix, trial.names)
        found.append(one | {"reasons": [where + reason for reason in one["reasons"]]})
    shown = ([one for one in found if one["reasons"]] or found)[-1]
    return shown | {"reasons": [reason for one in found for reason in one["reasons"]]}


def against_the_source(trial: Trial, tally: Tally, check: dict[str, Any] | None) -> dict[str, Any]:
    """Fields of `results.json`. `check` is the comparison on `check_data`."""
    slots = np.flatnonzero(compared_slots(trial) & tally.paired)
    source, adapted = tally.source.at(slots), tally.adapted.at(slots)
    labels, found = labels_in_play(trial.stream, trial.classifier.classes)[slots], None
    if (labels != NO_LABEL).any():
        found = compare(labels, source, adapted, trial.names, groups_of(trial.stream)[slots])
        found |= {"scored_on": "stream", "predictions": trial.config.predictions}
    mix = predicted_mix(source.predicted, adapted.predicted, trial.names) if len(slots) else None
    return {"comparison": check or found, "stream_comparison": found, "predicted_mix": mix}


def on_check_data(trial: Trial, tensors: Tensors, forward: Callable[[Trial], Forward]) -> dict[str, Any] | None:
    """All hosts call it together."""
    if trial.check is None:
        return None
    predict = forward(trial).predict
    return trial.check.compare(
        lambda images: predict(images, {}).logits, lambda images: predict(images, tensors).logits
    )


def exported_tensors(workdir: Workdir, trial: Trial) -> Tensors | None:
    """Those in which a finished trial's `model/` differs from the source; None if it has none."""

    def read() -> Tensors | None:
        if not workdir.exists(f"{trial.name}/model"):
            return None
        with workdir.reading(f"{trial.name}/model") as folder:
            model = load_model(str(folder), trial.config.dtype)
            return {name: np.array(one) for name, one in differing(named_leaves(model.params), source).items()}

    source = trial.classifier.anatomy.tensors
    return hosts.from_leader(read)

"""The health of a wave's trials, from their last predictions before each reset and the source model's."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from dptta_jax.classifier import Classifier
from dptta_jax.config.budget import episodes
from dptta_jax.data.loader import load_batches
from dptta_jax.data.order import PADDING
from dptta_jax.devices.mesh import REPLICATED, mesh_for, place
from dptta_jax.devices.microbatch import default_microbatch
from dptta_jax.engine.forward import Forward
from dptta_jax.health import assessment as health
from dptta_jax.running.trial import Trial


class Checkup:
    """Asks the source model about each sample once, for all trials. It uses this host's devices alone."""

    def __init__(self) -> None:
        self._forward = functools.lru_cache(maxsize=1)(_on_this_host)
        self._samples: dict[tuple[Any, ...], tuple[np.ndarray, np.ndarray]] = {}

    def health(self, trial: Trial, predicted: np.ndarray, finite: bool, rollbacks: int) -> dict[str, Any] | None:
        """`predicted` has a class for each slot. Of an episodic run's domains, the last that warns stands for all."""
        if trial.config.mode == "source":
            return None
        found = []
        for epoch in episodes(trial.stream, trial.config.setting):
            slots, logits = self._sample(trial, epoch)
            noise = trial.recipe.piled_up_noise(len(epoch))
            one = health.assess(health.sample_of(predicted[slots], logits), noise, finite, rollbacks)
            domain = trial.stream.visits[trial.stream.visit[epoch.stop - 1, 0]].name
            found.append(one | {"reasons": [f"At the end of {domain}: {reason}" for reason in one["reasons"]]})
        shown = ([one for one in found if one["reasons"]] or found)[-1]
        return shown | {"reasons": [reason for one in found for reason in one["reasons"]]}

    def _sample(self, trial: Trial, epoch: range) -> tuple[np.ndarray, np.ndarray]:
        """The last slots that could be read, in the flattened stream, and the source's logits for them."""
        key, stream = (trial.classifier, trial.stream, epoch), trial.stream
        if key not in self._samples:
            slots = epoch.start * stream.visit.shape[1] + np.flatnonzero(stream.visit[epoch] != PADDING)
            slots = slots[-int(np.clip(len(slots) // health.ONE_IN, health.FEWEST, health.MOST)) :]
            sample = dataclasses.replace(
                stream, visit=stream.visit.ravel()[None, slots], item=stream.item.ravel()[None, slots]
            )
            [(images, read)] = load_batches(sample, trial.model.layout.inputs, trial.config.data.preprocess)
            logits = self._forward(trial.classifier, trial.config.microbatch).predict(images, {}).logits
            self._samples[key] = slots[read], logits[read]
        return self._samples[key]


def _on_this_host(classifier: Classifier, microbatch: int | None) -> Forward:
    mesh = mesh_for([1], health.FEWEST, jax.local_devices()[: health.FEWEST])
    microbatch = microbatch or default_microbatch(classifier.image.shape, jax.default_backend())
    size = mesh.size * min(microbatch, math.ceil(health.FEWEST / mesh.size))
    return Forward(classifier, mesh, place(classifier.params, mesh, REPLICATED), microbatch, size)

"""The health of a wave's trials, from their last predictions before each reset and the source model's."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.special

from dptta_jax.classifier import Classifier
from dptta_jax.config.method import method_for
from dptta_jax.config.recipe import horizon, noise_epochs
from dptta_jax.data.loader import load_batches
from dptta_jax.data.order import PADDING
from dptta_jax.devices.mesh import REPLICATED, mesh_for, place
from dptta_jax.devices.microbatch import default_microbatch
from dptta_jax.devices.programs import compile_predict, put_batch
from dptta_jax.health import assessment as health
from dptta_jax.running.trial import Trial
from dptta_jax.trees import PyTree


class _BySource(NamedTuple):
    slots: np.ndarray  # in the flattened stream
    predicted: np.ndarray
    confidence: np.ndarray


class Checkup:
    """Asks the source model about each sample once, for all trials. It uses this host's devices alone."""

    def __init__(self) -> None:
        self._predictor = functools.lru_cache(maxsize=1)(_source_predictor)
        self._samples: dict[tuple[Any, ...], _BySource] = {}

    def health(self, trial: Trial, predicted: np.ndarray, finite: bool, rollbacks: int) -> dict[str, Any] | None:
        """`predicted` has a class for each slot. Of an episodic run's domains, the last that warns stands for all."""
        if trial.config.mode == "source":
            return None
        found = []
        for epoch in noise_epochs(trial.stream, trial.config.setting):
            slots, *by_source = self._sample(trial, epoch)
            noise = _piled_up_noise(trial, epoch.stop - epoch.start)
            one = health.assess(health.Sample(predicted[slots], *by_source), noise, finite, rollbacks)
            domain = trial.stream.visits[trial.stream.visit[epoch.stop - 1, 0]].name
            found.append(one | {"reasons": [f"At the end of {domain}: {reason}" for reason in one["reasons"]]})
        shown = ([one for one in found if one["reasons"]] or found)[-1]
        return shown | {"reasons": [reason for one in found for reason in one["reasons"]]}

    def _sample(self, trial: Trial, epoch: slice) -> _BySource:
        key, stream = (trial.classifier, trial.stream, epoch.start, epoch.stop), trial.stream
        if key not in self._samples:
            slots = epoch.start * stream.visit.shape[1] + np.flatnonzero(stream.visit[epoch] != PADDING)
            slots = slots[-int(np.clip(len(slots) // health.ONE_IN, health.FEWEST, health.MOST)) :]
            predict, size = self._predictor(trial.classifier, trial.config.microbatch)
            visit, item = (np.full(math.ceil(len(slots) / size) * size, fill, np.int32) for fill in (PADDING, 0))
            visit[: len(slots)], item[: len(slots)] = stream.visit.ravel()[slots], stream.item.ravel()[slots]
            sample = dataclasses.replace(
                stream, visit=visit.reshape(-1, size), item=item.reshape(-1, size), starts=(0,)
            )
            batches = load_batches(sample, trial.model.layout.inputs, trial.config.data.preprocess)
            logits, read = map(np.concatenate, zip(*((predict(*batch), batch[1]) for batch in batches), strict=True))
            chances = scipy.special.softmax(logits[read], axis=1)
            self._samples[key] = _BySource(slots[read[: len(slots)]], chances.argmax(1), chances.max(1))
        return self._samples[key]


def _source_predictor(classifier: Classifier, microbatch: int | None) -> tuple[Callable[..., np.ndarray], int]:
    """`predict(images, real)`, and how many it takes."""
    mesh = mesh_for([1], health.FEWEST, jax.local_devices()[: health.FEWEST])
    microbatch = microbatch or default_microbatch(classifier.image.shape, jax.default_backend())

    def logits_of(params: PyTree, image: jax.Array) -> jax.Array:
        answer: Any = classifier.predict(params, image[None])
        return answer.logits[0]

    compiled, params = compile_predict(logits_of, microbatch, mesh), place(classifier.params, mesh, REPLICATED)
    size = mesh.size * min(microbatch, math.ceil(health.FEWEST / mesh.size))
    return lambda images, real: np.asarray(compiled(params, put_batch(images, real, mesh).images)), size


def _piled_up_noise(trial: Trial, steps: int) -> float | None:
    config = trial.config
    objective = method_for(config, trial.classifier.num_classes).objective
    return health.piled_up_noise(
        objective, trial.recipe.hyper, config.batch_size, config.noise, steps, horizon(config, trial.stream)
    )

"""Groups trials. A wave shares one pass over the images; a cohort within it shares one compiled step."""

import dataclasses
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from dptta_jax.adapt.adaptation import Adaptation
from dptta_jax.adapt.runner import Runner
from dptta_jax.build import Built, batches_of, build, step_config
from dptta_jax.classifier import Classifier
from dptta_jax.config.method import method_for
from dptta_jax.config.recipe import horizon
from dptta_jax.config.schema import Config
from dptta_jax.data.order import Stream
from dptta_jax.devices.mesh import DATA_AXIS, REPLICATED, mesh_for, place
from dptta_jax.running import hosts
from dptta_jax.running.outputs import summarise, summarise_with_diagnostics
from dptta_jax.running.trial import Trial
from dptta_jax.trees import PyTree

_STATE_COPIES = 32  # of θ: momentum, Δ, noise buffers and a step's temporaries, on the device and in a checkpoint
_OUTPUT_BYTES = 32  # for one image


@dataclasses.dataclass(frozen=True)
class Cohort:
    trials: list[Trial]
    adaptation: Adaptation
    runner: Runner


class StepKey(NamedTuple):
    """Equal for trials that can share a compiled step."""

    classifier: Classifier
    config: Config
    public: Stream | None
    preprocess: str
    horizon: int | None


def step_key(trial: Trial) -> StepKey:
    config = trial.config
    return StepKey(
        trial.classifier, step_config(config), trial.public, config.data.preprocess, horizon(config, trial.stream)
    )


def split_into_waves(trials: Sequence[Trial]) -> list[list[Trial]]:
    waves = []
    for same_stream in _grouped(trials, lambda trial: (trial.classifier, trial.stream)):
        ordered = [trial for cohort in _grouped(same_stream, step_key) for trial in cohort]
        size = ordered[0].config.trials_per_wave or hosts.from_leader(lambda: _fitting(ordered))  # noqa: B023
        waves += [ordered[start : start + size] for start in range(0, len(ordered), size)]
    return waves


class Compiler:
    """Keeps one copy of the frozen weights on the devices, and each compiled step, from wave to wave."""

    def __init__(self) -> None:
        self._placed: tuple[Hashable, PyTree] = (None, None)
        self._built: dict[StepKey, Built] = {}
        self._runners: dict[tuple[StepKey, int, Mesh], Runner] = {}

    def prepare(self, wave: Sequence[Trial]) -> tuple[Mesh, PyTree, list[Cohort]]:
        """The cohorts keep the wave's order, which is that of its checkpoint."""
        groups, model = [list(group) for _, group in itertools.groupby(wave, step_key)], wave[0].model
        mesh = mesh_for([len(group) for group in groups], wave[0].config.batch_size)
        if self._placed[0] != (model, mesh):
            self._placed = (None, None)  # frees the last copy before the next is made
            self._placed = ((model, mesh), place(model.params, mesh, REPLICATED))
        return mesh, self._placed[1], [self._cohort(group, mesh) for group in groups]

    def _cohort(self, group: list[Trial], mesh: Mesh) -> Cohort:
        trial, key = group[0], step_key(group[0])
        if key not in self._built:
            public = batches_of(trial.public, trial.model, trial.config.data) if trial.public else None
            self._built[key] = build(
                key.classifier, key.config, mesh, self._placed[1], public=public, steps=key.horizon
            )
        step, adaptation, batching = self._built[key]
        if (key, len(group), mesh) not in self._runners:
            # Where one trial's images do not fill a microbatch, as a small model's on an accelerator, several do.
            together = max(1, batching.microbatch // math.ceil(batching.batch_size / mesh.shape[DATA_AXIS]))
            report = summarise_with_diagnostics if key.config.diagnostics else summarise
            self._runners[key, len(group), mesh] = Runner(step, mesh, len(group), report, together)
        return Cohort(group, adaptation, self._runners[key, len(group), mesh])


def _grouped(trials: Sequence[Trial], key: Callable[[Trial], Hashable]) -> list[list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[key(trial)].append(trial)
    return list(groups.values())


def _fitting(trials: Sequence[Trial]) -> int:
    """How many trials fit in a quarter of a device's memory. They take turns, so activations do not add up."""
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    memory = memory or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // jax.local_device_count()
    classifier, configs = trials[0].classifier, {step_config(trial.config) for trial in trials}
    adapted = max(classifier.network(method_for(c, classifier.num_classes).objective).source.nbytes for c in configs)
    return max(1, memory // 4 // (_STATE_COPIES * adapted + _OUTPUT_BYTES * 64 * trials[0].config.batch_size))

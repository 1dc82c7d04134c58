"""Groups trials. A wave shares one pass over the images; a cohort within it shares one compiled step."""

import dataclasses
import functools
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from dptta_jax import build
from dptta_jax.adapt.adaptation import Adaptation
from dptta_jax.adapt.modes import Built
from dptta_jax.adapt.runner import Runner
from dptta_jax.classifier import Classifier
from dptta_jax.config.schema import Config
from dptta_jax.data.order import Stream
from dptta_jax.devices.mesh import DATA_AXIS, REPLICATED, mesh_for, place
from dptta_jax.engine.engine import Engine
from dptta_jax.engine.forward import Forward
from dptta_jax.engine.gradient import GradientPrograms
from dptta_jax.engine.queries import Queries
from dptta_jax.methods.records import Method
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
    method: Method | None
    config: Config
    public: Stream | None
    preprocess: str
    horizon: int | None


def step_key(trial: Trial) -> StepKey:
    recipe, config = trial.recipe, Config(**trial.config.model_dump(include={*build.STEP_FIELDS, "diagnostics"}))
    return StepKey(trial.classifier, recipe.method, config, trial.public, trial.config.data.preprocess, recipe.horizon)


def split_into_waves(trials: Sequence[Trial]) -> list[list[Trial]]:
    """A trial of several phases decides its own course through the stream, so it is a wave by itself."""
    waves = []
    for same_stream in _grouped(trials, lambda trial: (trial.classifier, trial.stream)):
        together = [trial for trial in same_stream if trial.recipe.is_one_pass]
        if ordered := [trial for cohort in _grouped(together, step_key) for trial in cohort]:
            size = ordered[0].config.trials_per_wave or hosts.from_leader(lambda: _fitting(ordered))
            waves += [ordered[start : start + size] for start in range(0, len(ordered), size)]
        waves += [[trial] for trial in same_stream if not trial.recipe.is_one_pass]
    return waves


class Compiler:
    """Keeps one copy of the frozen weights on the devices, and each compiled program, from wave to wave."""

    mesh: Mesh  # of the latest wave
    params: PyTree

    def __init__(self) -> None:
        self._placed: Hashable = None
        self._built: dict[StepKey, Built] = {}
        self._runners: dict[tuple[StepKey, int, Mesh], Runner] = {}
        self._queries: dict[Hashable, Queries] = {}
        self._gradient = functools.cache(lambda key, mesh: GradientPrograms(self._built[key], mesh))

    def cohorts(self, wave: Sequence[Trial]) -> list[Cohort]:
        """They keep the wave's order, which is that of its checkpoint."""
        groups = [list(group) for _, group in itertools.groupby(wave, step_key)]
        self._place(wave[0], [len(group) for group in groups])
        return [self._cohort(group) for group in groups]

    def engines(self, trial: Trial) -> Callable[[int | None], Engine]:
        """By the count of batches in the folder, or None for an online stream."""
        queries = self._queries_for(trial)
        gradient = self._gradient(self._step(trial), self.mesh) if trial.recipe.method else None
        return functools.partial(build.build_engine, trial.recipe, queries, gradient, trial.public_batches)

    def forward(self, trial: Trial) -> Forward:
        """The one that the trial's engine has, with what that has cached."""
        return self._queries_for(trial).forward

    def _queries_for(self, trial: Trial) -> Queries:
        self._place(trial, [1])
        if (key := (trial.classifier, trial.config.batch_size, trial.config.microbatch)) not in self._queries:
            self._queries[key] = build.build_queries(trial.classifier, trial.config, self.mesh, self.params)
        return self._queries[key]

    def _place(self, trial: Trial, cohort_sizes: Sequence[int]) -> None:
        self.mesh = mesh_for(cohort_sizes, trial.config.batch_size)
        if self._placed != (trial.model, self.mesh):
            self._placed, self.params, self._queries = None, None, {}  # frees the last copy before the next is made
            self.params, self._placed = place(trial.model.params, self.mesh, REPLICATED), (trial.model, self.mesh)

    def _step(self, trial: Trial) -> StepKey:
        if (key := step_key(trial)) not in self._built:
            assert key.method is not None
            given = (key.classifier, key.config, key.method, self.mesh, self.params)
            self._built[key] = build.build_step(*given, public=trial.public_batches, steps=key.horizon)
        return key

    def _cohort(self, group: list[Trial]) -> Cohort:
        key, mesh = self._step(group[0]), self.mesh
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
    objectives = {trial.recipe.method.objective for trial in trials if trial.recipe.method}
    adapted = max(trials[0].classifier.network(objective).source.nbytes for objective in objectives)
    return max(1, memory // 4 // (_STATE_COPIES * adapted + _OUTPUT_BYTES * 64 * trials[0].config.batch_size))

"""Drives the paper's loop, in which each batch is predicted and then learnt from, for a whole wave at once."""

import contextlib
import operator
from collections.abc import Generator, Sequence

import jax
import numpy as np

from dptta_jax.adapt.guard import rollbacks_of
from dptta_jax.engine.storing import filled
from dptta_jax.running.batches import read_batches
from dptta_jax.running.outputs import Outputs
from dptta_jax.running.resuming import stored_leaves
from dptta_jax.running.trial import Adapted, Trial
from dptta_jax.running.waves import Compiler
from dptta_jax.storage.checkpoint import Leaves
from dptta_jax.trees import PyTree, named_leaves


class OnePassDriver:
    def __init__(self, wave: Sequence[Trial], compiler: Compiler, predicted: int) -> None:
        self._wave, self._cohorts = wave, compiler.cohorts(wave)
        self._mesh, self._params, self._states = compiler.mesh, compiler.params, list[PyTree]()
        self.outputs = Outputs([len(cohort.trials) for cohort in self._cohorts], wave[0].config.batch_size, predicted)

    def start(self, keys: Sequence[np.ndarray]) -> None:
        remaining = iter(keys)
        self._states = [
            cohort.runner.init(np.array([next(remaining) for _ in cohort.trials])) for cohort in self._cohorts
        ]

    def resume(self, stored: Sequence[Leaves]) -> None:
        remaining = iter(stored)

        def resumed(fresh: PyTree) -> PyTree:
            noise = {name: leaf for name, leaf in named_leaves(fresh).items() if name.startswith("noise.")}
            return filled(fresh, noise | next(remaining))

        for number, cohort in enumerate(self._cohorts):
            fresh = cohort.runner.get(self._states[number])
            rows = [resumed(_row(fresh, row)) for row in range(len(cohort.trials))]
            self._states[number] = cohort.runner.put(jax.tree.map(lambda *leaves: np.stack(leaves), *rows))

    def steps(self) -> Generator[tuple[str, int], None, None]:
        stream, cohorts, states = self._wave[0].stream, self._cohorts, self._states
        hypers = [cohort.runner.put_hypers([trial.recipe.hyper for trial in cohort.trials]) for cohort in cohorts]
        episodic = [np.array([trial.config.setting == "episodic" for trial in cohort.trials]) for cohort in cohorts]
        is_private = any(trial.config.mode == "dp" for trial in self._wave)
        batches = read_batches(self._wave[0], range(self.outputs.steps, stream.steps), self._mesh, is_private)
        with contextlib.closing(batches):
            for slots, load, step, _ in batches:
                batch = load()
                for number, cohort in enumerate(cohorts):
                    if step and step in stream.starts and episodic[number].any():
                        states[number] = cohort.runner.reset(states[number], cohort.runner.put(episodic[number]))
                    states[number], summary = cohort.runner.step(states[number], self._params, hypers[number], batch)
                    self.outputs.add(number, summary)
                yield "", slots

    def leaves(self) -> list[Leaves]:
        pairs = zip(self._cohorts, self._states, strict=True)
        return [stored_leaves(named_leaves(cohort.runner.get(state))) for cohort, state in pairs]

    def adapted(self) -> list[Adapted]:
        found = []
        for cohort, state in zip(self._cohorts, self._states, strict=True):
            learners = cohort.runner.get(state.learner)
            for row, trial in enumerate(cohort.trials):
                learner = _row(learners, row)
                tensors = cohort.adaptation.tensors(trial.model.params, learner.theta, learner.released)
                found.append(Adapted(jax.device_get(tensors), rollbacks_of(learner.watch)))
        return found


def _row(tree: PyTree, row: int) -> PyTree:
    return jax.tree.map(operator.itemgetter(row), tree)

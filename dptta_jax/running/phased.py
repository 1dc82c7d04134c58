"""Drives one trial's engine. For final predictions each round reads the folder again, and a last pass predicts."""

import contextlib
import functools
from collections.abc import Generator, Sequence
from typing import Any

import jax
import numpy as np

from dptta_jax.adapt.guard import rollbacks_of
from dptta_jax.adapt.state import Info
from dptta_jax.config.budget import episodes
from dptta_jax.engine import storing
from dptta_jax.engine.engine import Engine
from dptta_jax.engine.state import Arrivals
from dptta_jax.running.batches import read_batches
from dptta_jax.running.outputs import Outputs, compile_summary
from dptta_jax.running.resuming import stored_leaves
from dptta_jax.running.trial import Adapted, Trial
from dptta_jax.running.waves import Compiler
from dptta_jax.storage.checkpoint import Leaves


class PhasedDriver:
    def __init__(self, wave: Sequence[Trial], compiler: Compiler, predicted: int) -> None:
        [trial] = wave
        self._trial, self._is_online = trial, trial.config.predictions == "online"
        self._engines = functools.cache(compiler.engines(trial))
        self._mesh, self._summary = compiler.mesh, compile_summary(compiler.mesh, trial.config.diagnostics)
        every = episodes(trial.stream, trial.config.setting)
        self._episodes = [episode for episode in every if episode.stop > predicted] or every[-1:]
        self.outputs = Outputs([1], trial.config.batch_size, predicted)

    @property
    def _engine(self) -> Engine:
        return self._engines(None if self._is_online else len(self._episodes[0]))

    def start(self, keys: Sequence[np.ndarray]) -> None:
        self._state = self._engine.start(keys[0], self._trial.start)

    def resume(self, stored: Sequence[Leaves]) -> None:
        self._state = storing.restored(self._engine, self._state, stored[0])

    def steps(self) -> Generator[tuple[str, int], None, None]:
        while self.outputs.steps < self._trial.stream.steps:
            engine, episode = self._engine, self._episodes[0]
            engine.forward.cache_for((self._trial.stream, self._trial.config.data.preprocess, episode))
            while not self._is_online and (now := engine.round_of(self._state)):
                at, recipe = self._state.at, engine.recipe
                doing = f"{recipe.names[at.phase]}, round {at.round + 1} of {len(recipe.phases[at.phase].weights)}"
                with self._read([episode[batch] for batch in now.batches[at.batch :]]) as batches:
                    for arrivals in batches:
                        self._learn(arrivals)
                        yield doing, arrivals.slots
            with self._read(range(self.outputs.steps, episode.stop)) as batches:
                for arrivals in batches:
                    self._predict(arrivals)
                    if self.outputs.steps == episode.stop and len(self._episodes) > 1:
                        del self._episodes[0]
                        self._state = self._engine.reset(self._state)
                    yield "" if self._is_online else "predicting", arrivals.slots

    def leaves(self) -> list[Leaves]:
        arrays = storing.released_arrays(self._state) | storing.secret_arrays(self._state)
        return [stored_leaves({name: array[None] for name, array in arrays.items()})]

    def adapted(self) -> list[Adapted]:
        state = self._state
        rollbacks = rollbacks_of(state.gradient.learner.watch) if state.gradient else 0
        return [Adapted(jax.device_get(dict(self._engine.kept(state).tensors)), rollbacks, state.reports)]

    def _read(self, steps: Sequence[int]) -> contextlib.closing[Generator[Arrivals, None, None]]:
        return contextlib.closing(read_batches(self._trial, steps, self._mesh, weigh_copies=True))

    def _learn(self, arrivals: Arrivals) -> Any:
        state, info = self._engine.gather(self._state, arrivals, answer=self._is_online)
        self._state = self._engine.close_batch(state)
        jax.block_until_ready(self._state.gradient)  # or batches would pile up on the devices
        return info

    def _predict(self, arrivals: Arrivals) -> None:
        if self._is_online:  # no batch comes twice, so none is cached
            info, weight = self._learn(arrivals._replace(place=None)), arrivals.load().weight
        else:
            output, _, weight = self._engine.forward.seen(self._state.kept, arrivals)
            info = Info.without_gradients(output.logits)
        self.outputs.add(0, self._summary(info, weight))

"""The one run loop: a wave of trials over one stream. A single run is a wave of one."""

import collections
import contextlib
import dataclasses
import operator
import sys
import time
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from tqdm import tqdm

from dptta_jax.adapt.guard import rollbacks_of
from dptta_jax.data.loader import load_batches
from dptta_jax.data.order import PADDING
from dptta_jax.devices.mesh import DATA_AXIS, local_slots, round_up
from dptta_jax.devices.programs import put_batch
from dptta_jax.errors import SourceLost
from dptta_jax.running import hosts
from dptta_jax.running.environment import platform_of
from dptta_jax.running.resuming import starting_states, stored_leaves
from dptta_jax.running.stopping import Stopped, StopRequest
from dptta_jax.running.trial import Adapted, Trial
from dptta_jax.running.waves import Cohort, Compiler
from dptta_jax.storage import checkpoint
from dptta_jax.storage.checkpoint import Progress
from dptta_jax.storage.workdir import Workdir
from dptta_jax.trees import PyTree

_STEPS_BETWEEN_FETCHES = 16  # hosts wait for the devices, and for each other, only this often
_MOST_UNSAVED_ROWS = 2_000_000
_STEPS_TIMED = 4096


def run_wave(
    wave: Sequence[Trial], compiler: Compiler, workdir: Workdir, saved: Progress | None, stop: StopRequest
) -> tuple[Progress, list[Adapted]]:
    """Runs to the stream's end, which it checkpoints. Returns that progress and what each trial ends with."""
    stream, config = wave[0].stream, wave[0].config
    mesh, params, cohorts = compiler.prepare(wave)
    progress = saved or Progress([trial.name for trial in wave], "")
    states = starting_states(cohorts, workdir, progress, platform := platform_of(mesh, config.microbatch))
    progress = dataclasses.replace(progress, platform=platform)
    hypers = [cohort.runner.put_hypers([trial.recipe.hyper for trial in cohort.trials]) for cohort in cohorts]
    episodic = [np.array([trial.config.setting == "episodic" for trial in cohort.trials]) for cohort in cohorts]
    needed = local_slots(mesh, round_up(config.batch_size, mesh, DATA_AXIS))
    inputs = wave[0].model.layout.inputs
    batches = load_batches(stream, inputs, config.data.preprocess, start=progress.step, needed=needed)
    outputs, since, done = _Outputs(cohorts, config.batch_size), time.monotonic(), progress.step
    ticks: collections.deque[float] = collections.deque(maxlen=_STEPS_TIMED)
    counts = (stream.visit != PADDING).sum(1)
    bar = tqdm(total=stream.images, initial=int(counts[: progress.step].sum()), unit="image", **_bar_options())

    def checkpointed() -> Progress:
        rows = outputs.take()
        leaves = [stored_leaves(cohort.runner.get(state)) for cohort, state in zip(cohorts, states, strict=True)]
        seconds, chunks = progress.seconds + time.monotonic() - since, (*progress.chunks, progress.step)
        pace = _median_ms(ticks) or progress.ms_per_step
        later = dataclasses.replace(progress, step=done, chunks=chunks, seconds=seconds, ms_per_step=pace)
        hosts.from_leader(lambda: checkpoint.save(workdir, later, leaves, rows))
        return later

    with contextlib.closing(batches), bar:
        try:
            for step, (images, real) in enumerate(batches, progress.step):
                batch = put_batch(images, real, mesh)
                for number, cohort in enumerate(cohorts):
                    if step and step in stream.starts and episodic[number].any():
                        states[number] = cohort.runner.reset(states[number], cohort.runner.put(episodic[number]))
                    states[number], summary = cohort.runner.step(states[number], params, hypers[number], batch)
                    outputs.add(number, summary)
                bar.update(int(counts[step]))
                ticks.append(time.perf_counter())

                done, on_schedule = step + 1, (step + 1) % _STEPS_BETWEEN_FETCHES == 0
                if on_schedule:
                    outputs.fetch()
                stopping, due = 0, done == stream.steps
                if not due and (on_schedule or jax.process_count() == 1):
                    overdue = time.monotonic() - since >= config.checkpoint_seconds
                    overfull = (done - progress.step) * config.batch_size * len(wave) >= _MOST_UNSAVED_ROWS
                    stopping, asked = hosts.largest(stop.signal_number, overdue or overfull)
                    due = bool(stopping or asked)
                if due:
                    progress, since = checkpointed(), time.monotonic()
                if stopping:
                    raise Stopped(stopping)
        except SourceLost:
            # Other hosts are a step further on, and cannot join in: there the last checkpoint stands.
            if done > progress.step and jax.process_count() == 1:
                checkpointed()
            raise

    return progress, [one for pair in zip(cohorts, states, strict=True) for one in _adapted(*pair)]


def _adapted(cohort: Cohort, state: PyTree) -> Iterator[Adapted]:
    learners = cohort.runner.get(state.learner)
    for row, trial in enumerate(cohort.trials):
        learner = jax.tree.map(operator.itemgetter(row), learners)
        tensors = cohort.adaptation.tensors(trial.model.params, learner.theta, learner.released)
        yield Adapted(jax.device_get(tensors), rollbacks_of(learner.watch))


class _Outputs:
    """The predictions since the last checkpoint. They stay on the devices until they are fetched."""

    def __init__(self, cohorts: Sequence[Cohort], batch_size: int) -> None:
        self._cohorts, self._batch_size = cohorts, batch_size
        self._on_device: list[list[jax.Array]] = [[] for _ in cohorts]
        self._on_host: list[list[np.ndarray]] = [[] for _ in cohorts]
        self._in_flight: jax.Array | None = None

    def add(self, cohort: int, summary: jax.Array) -> None:
        """Waits for the step before this one, of whichever cohort, so that the devices have just one more to work on.

        With more, batches pile up in memory, and at 32 XLA's CPU runtime can deadlock in a sum across devices.
        """
        self._on_device[cohort].append(summary)
        jax.block_until_ready(self._in_flight)
        self._in_flight = summary

    def fetch(self, keep: int = 1) -> None:
        """Moves all but the newest `keep` steps to the host."""
        for cohort, queue, fetched in zip(self._cohorts, self._on_device, self._on_host, strict=True):
            count = max(0, len(queue) - keep)
            fetched += [summary[:, : self._batch_size] for summary in cohort.runner.get(queue[:count])]
            del queue[:count]

    def take(self) -> list[np.ndarray]:
        """An array [steps, batch, ...] for each trial."""
        self.fetch(keep=0)
        rows = [row for fetched in self._on_host for row in np.stack(fetched, axis=1)]
        self._on_host = [[] for _ in self._cohorts]
        return rows


def _median_ms(ticks: Sequence[float]) -> float | None:
    """The first steps compile and fill the devices' queue, so they are left out."""
    return round(1000 * float(np.median(np.diff(ticks)[2:])), 4) if len(ticks) > 3 else None


def _bar_options() -> dict[str, object]:
    return {"disable": not hosts.is_leader(), "mininterval": 0.2 if sys.stderr.isatty() else 30, "dynamic_ncols": True}

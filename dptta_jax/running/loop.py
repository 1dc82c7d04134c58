"""The one run loop: it drives a wave of trials over one stream, checkpoints it, and stops it when asked."""

import collections
import contextlib
import dataclasses
import sys
import time
from collections.abc import Generator, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from tqdm import tqdm

from dptta_jax.data.order import PADDING
from dptta_jax.errors import SourceLost
from dptta_jax.running import hosts
from dptta_jax.running.environment import platform_of
from dptta_jax.running.one_pass import OnePassDriver
from dptta_jax.running.outputs import Outputs
from dptta_jax.running.phased import PhasedDriver
from dptta_jax.running.resuming import usable_leaves
from dptta_jax.running.stopping import Stopped, StopRequest
from dptta_jax.running.trial import Adapted, Trial
from dptta_jax.running.waves import Compiler
from dptta_jax.storage import checkpoint
from dptta_jax.storage.checkpoint import Leaves, Progress
from dptta_jax.storage.workdir import Workdir

STEPS_BETWEEN_FETCHES = 16  # hosts wait for the devices, and for each other, only this often
_MOST_UNSAVED_ROWS = 2_000_000
_STEPS_TIMED = 4096


class Driver(Protocol):
    outputs: Outputs

    def start(self, keys: Sequence[np.ndarray]) -> None:
        """Sets each trial's first state."""

    def resume(self, stored: Sequence[Leaves]) -> None:
        """Lays each trial's stored state over it."""

    def steps(self) -> Generator[tuple[str, int], None, None]:
        """Works on one batch after another, and yields what it is doing and the count of images."""

    def leaves(self) -> list[Leaves]:
        """The state, in groups that have a row for each of their trials."""

    def adapted(self) -> list[Adapted]: ...


def run_wave(
    wave: Sequence[Trial], compiler: Compiler, workdir: Workdir, saved: Progress | None, stop: StopRequest
) -> tuple[Progress, list[Adapted]]:
    """Runs to the stream's end, which it checkpoints. Returns that progress and what each trial ends with."""
    stream, config, is_one_pass = wave[0].stream, wave[0].config, wave[0].recipe.is_one_pass
    progress = saved or Progress([trial.name for trial in wave], "")
    driver: Driver = (OnePassDriver if is_one_pass else PhasedDriver)(wave, compiler, progress.predicted)
    platform = platform_of(compiler.mesh, config.microbatch)
    # One host draws the keys, so that all add the same noise.
    driver.start(hosts.from_leader(lambda: [trial.recipe.noise_key(progress.step) for trial in wave]))
    if progress.step:
        driver.resume(usable_leaves(wave, workdir, progress, platform, driver.leaves()))
    progress, outputs = dataclasses.replace(progress, platform=platform), driver.outputs
    since, done, ticks = time.monotonic(), progress.step, collections.deque[float](maxlen=_STEPS_TIMED)
    seen = int((stream.visit[: progress.predicted] != PADDING).sum())
    bar = progress_bar(stream.images if config.predictions == "online" else None, initial=seen, unit="image")

    def checkpointed() -> Progress:
        rows, leaves = outputs.take(), driver.leaves()
        seconds, chunks = progress.seconds + time.monotonic() - since, (*progress.chunks, progress.step)
        place: dict[str, Any] = {"step": done, "predicted": outputs.steps, "chunks": chunks}
        later = dataclasses.replace(
            progress, seconds=seconds, ms_per_step=_median_ms(ticks) or progress.ms_per_step, **place
        )
        hosts.from_leader(lambda: checkpoint.save(workdir, later, leaves, rows))
        return later

    with contextlib.closing(driver.steps()) as steps, bar:
        try:
            for doing, images in steps:
                bar.set_description_str(doing, refresh=False)
                bar.update(images)
                ticks.append(time.perf_counter())
                done += 1
                if on_schedule := done % STEPS_BETWEEN_FETCHES == 0:
                    outputs.fetch()
                stopping, due = 0, outputs.steps == stream.steps
                if not due and (on_schedule or jax.process_count() == 1):
                    overdue = time.monotonic() - since >= config.checkpoint_seconds
                    overfull = (outputs.steps - progress.predicted) * config.batch_size * len(
                        wave
                    ) >= _MOST_UNSAVED_ROWS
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
    return progress, driver.adapted()


def _median_ms(ticks: Sequence[float]) -> float | None:
    """The first steps compile and fill the devices' queue, so they are left out."""
    return round(1000 * float(np.median(np.diff(ticks)[2:])), 4) if len(ticks) > 3 else None


def progress_bar(total: int | None, **options: Any) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(total=total, disable=not hosts.is_leader(), mininterval=interval, dynamic_ncols=True, **options)

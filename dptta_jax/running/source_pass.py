"""The source model's predictions for a wave's images. Each image is predicted once, for all of a job's trials.

It follows the wave's last checkpoint and all hosts take part. Nothing in it changes a model.
"""

import contextlib
import time
from collections.abc import Hashable, Sequence

import numpy as np

from dptta_jax.adapt.state import Info
from dptta_jax.config.budget import episodes
from dptta_jax.data.order import PADDING
from dptta_jax.devices.mesh import fetch
from dptta_jax.engine.state import SOURCE
from dptta_jax.health.sampling import latest
from dptta_jax.running import hosts, outputs
from dptta_jax.running.batches import read_batches
from dptta_jax.running.loop import STEPS_BETWEEN_FETCHES, progress_bar
from dptta_jax.running.stopping import Stopped, StopRequest
from dptta_jax.running.trial import Trial
from dptta_jax.running.waves import Compiler
from dptta_jax.storage import checkpoint
from dptta_jax.storage.workdir import Workdir


def compared_slots(trial: Trial) -> np.ndarray:
    """A flag for each slot: all of them, or past `source_limit` those of evenly spaced batches."""
    stream, limit = trial.stream, trial.config.source_limit
    count = stream.steps if stream.images <= limit or trial.config.mode == "source" else limit // stream.visit.shape[1]
    chosen = np.isin(np.arange(stream.steps), (np.arange(count) + 0.5) * stream.steps // max(count, 1))
    return (chosen[:, None] & (stream.visit != PADDING)).ravel()


def health_slots(trial: Trial) -> list[np.ndarray]:
    """The last before each reset."""
    visit, is_final = trial.stream.visit, trial.config.predictions == "final"
    return [
        latest(episode.start * visit.shape[1] + np.flatnonzero(visit[episode] != PADDING), is_final)
        for episode in episodes(trial.stream, trial.config.setting)
    ]


class SourcePass:
    def __init__(self, compiler: Compiler, workdir: Workdir, stop: StopRequest) -> None:
        self._compiler, self._workdir, self._stop = compiler, workdir, stop
        self._tables: dict[Hashable, np.ndarray] = {}

    def rows(self, trial: Trial) -> np.ndarray:
        """`outputs.BRIEF` for each slot, once the trial's wave has been `run`. Those not asked for count as unread."""
        table, places = self._table(trial)
        return np.where(_wanted(trial)[:, None], table[places], 0)

    def run(self, wave: Sequence[Trial]) -> None:
        if not (adapting := [trial for trial in wave if trial.config.mode != "source"]):
            return
        trial, workdir = adapting[0], self._workdir
        (table, places), size = self._table(trial), trial.config.batch_size
        if (saved := hosts.from_leader(lambda: checkpoint.read_source_rows(workdir))) is not None:
            np.copyto(table, saved, where=np.isnan(table))
        slots = np.flatnonzero(np.any(list(map(_wanted, adapting)), axis=0) & np.isnan(table[places, outputs.READ]))
        if not (steps := np.unique(slots[np.unique(places[slots], return_index=True)[1]] // size).tolist()):
            return
        forward, since = self._compiler.forward(trial), time.monotonic()
        summary, last = outputs.compile_summary(forward.mesh, False), episodes(trial.stream, trial.config.setting)[-1]
        cached = last if trial.config.predictions == "final" else range(0)
        forward.cache_for((trial.stream, trial.config.data.preprocess, last))  # as the engine left it
        batches = read_batches(trial, steps, forward.mesh, weigh_copies=False)
        with contextlib.closing(batches), progress_bar(len(steps), desc="the source model", unit="batch") as bar:
            for done, (step, arrivals) in enumerate(zip(steps, batches, strict=True), 1):
                output, _, weight = forward.seen(SOURCE, arrivals if step in cached else arrivals._replace(place=None))
                rows = fetch(summary(Info.without_gradients(output.logits), weight))[0, :size, outputs.BRIEF]
                own = places[step * size : (step + 1) * size]
                table[own[own >= 0]] = rows[own >= 0]
                bar.update()
                if done % STEPS_BETWEEN_FETCHES == 0:
                    overdue = time.monotonic() - since >= trial.config.checkpoint_seconds
                    stopping, due = hosts.largest(self._stop.signal_number, overdue)
                    if stopping or due:
                        hosts.from_leader(lambda: checkpoint.save_source_rows(workdir, table))
                        since = time.monotonic()
                    if stopping:
                        raise Stopped(stopping)

    def _table(self, trial: Trial) -> tuple[np.ndarray, np.ndarray]:
        """A row for each image, NaN until it is known, and each slot's row. It serves any order, seed or batch size."""
        domains = tuple(dict.fromkeys(visit.domain for visit in trial.stream.visits))
        ends = dict(zip(domains, np.cumsum([len(domain.files) for domain in domains]), strict=True))
        if (key := (trial.classifier, domains)) not in self._tables:
            self._tables[key] = np.full((ends[domains[-1]], outputs.BRIEF.stop), np.nan, np.float32)
        rows = [np.arange(ends[domain] - len(domain.files), ends[domain]) for _, domain in trial.stream.visits]
        return self._tables[key], trial.stream.per_slot(rows).ravel()


def _wanted(trial: Trial) -> np.ndarray:
    wanted = compared_slots(trial)
    wanted[np.concatenate(health_slots(trial))] = True
    return wanted

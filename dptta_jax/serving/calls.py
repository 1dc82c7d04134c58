"""Takes an `Adapter`'s calls. Those that wait together share a pass, and each happens whole or not at all.

A signal's exception can come between any two lines. So all that a call changes is made beside the old values, and
takes their place in one assignment.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dptta_jax.health.sampling import NO_SAMPLE, Sample, sampled
from dptta_jax.serving.feeder import Feeder, Position, Slots
from dptta_jax.serving.ledger import Ledger


@dataclasses.dataclass(eq=False)
class Call:
    images: np.ndarray
    hashes: Sequence[tuple[int | None, int | None]]  # of each image's id, and of its pixels if it is known by them
    logits: np.ndarray | None = None


class AdapterState(NamedTuple):
    """All that a call changes."""

    at: Position
    images: int = 0  # that took a slot
    repeats: int = 0  # that were only answered
    sample: Sample = NO_SAMPLE
    # What the last pass still owes. Handing it over twice does no harm.
    answers: tuple[tuple[Call, np.ndarray], ...] = ()
    counts: tuple[tuple[int, int], ...] = ()
    latest: tuple[tuple[int | None, ...], ...] = ()  # the last `at.pending` of these are the pending images' hashes


class CallQueue:
    def __init__(
        self, feeder: Feeder, now: AdapterState, ledger: Ledger, limit: int, rekeyed: Callable[[Position], Position]
    ) -> None:
        """`limit` is how often a record may be learnt from. `rekeyed` gives a position a fresh noise key."""
        self._feeder, self._ledger, self._current, self._limit, self._rekeyed = feeder, ledger, now, limit, rekeyed
        self._lock, self._was_cut_short = threading.RLock(), False
        self._queue: list[Call] = []

    def current(self) -> AdapterState:
        """It never waits for a call."""
        return self._current

    def current_and_ledger(
        self, first: Callable[[AdapterState], AdapterState]
    ) -> tuple[AdapterState, dict[str, np.ndarray]]:
        """Of the moment after the change `first`, and without the pending images."""
        with self._lock:
            self.change(first)
            now = self.without_pending(self._current)
            return now, self._ledger.arrays(dict(now.counts))

    def without_pending(self, now: AdapterState) -> AdapterState:
        """Nothing has been learnt from an image that is dropped before its step, so it no longer counts."""
        pending = collections.Counter(itertools.chain(*now.latest[len(now.latest) - now.at.pending :]))
        counts = [(hashed, self._ledger.count(hashed) - n) for hashed, n in pending.items() if hashed is not None]
        return now._replace(images=now.images - now.at.pending, counts=tuple(counts), latest=())

    def answer(self, call: Call) -> np.ndarray:
        try:
            self._queue.append(call)
            with self._lock:
                self._settle()
                if call.logits is None:
                    self.change(lambda now: self._served(now, [c for c in self._queue[:] if c.logits is None]))
        finally:
            with contextlib.suppress(ValueError):
                self._queue.remove(call)
        assert call.logits is not None
        return call.logits

    def change(self, function: Callable[[AdapterState], AdapterState]) -> None:
        with self._lock:
            self._settle()
            # Nobody saw the steps of a call that was cut short. Even so, their noise is not used again.
            now = self._current._replace(at=self._rekeyed(self._current.at)) if self._was_cut_short else self._current
            self._was_cut_short = True
            self._current = function(now)
            self._was_cut_short = False
            self._settle()

    def _settle(self) -> None:
        self._ledger.set_counts(dict(self._current.counts))
        for call, logits in self._current.answers:
            call.logits = logits
        self._current = self._current._replace(answers=(), counts=())

    def _served(self, now: AdapterState, calls: Sequence[Call]) -> AdapterState:
        images, counts = np.concatenate([call.images for call in calls]), dict[int, int]()

        def count(hashed: int | None, limit: float = math.inf) -> int:
            """Gives how often it has taken a slot before."""
            if hashed is None:
                return 0
            seen = counts.get(hashed) or self._ledger.count(hashed)
            counts[hashed] = seen + (seen < limit)
            return seen

        hashes = [pair for call in calls for pair in call.hashes]
        new = np.array([count(named, self._limit) < self._limit for named, _ in hashes])
        at, answers = now.at, []
        if not new.all():
            answers.append(self._feeder.predict(at, images[~new]))
        if new.any():
            # A copy of a picture keeps its slot, or the count of steps would tell that it was one.
            flags = [(picture is not None, count(picture) > 0) for _, picture in itertools.compress(hashes, new)]
            at, logits = self._feeder.submit(at, Slots(images[new], *np.transpose(flags)))
            answers.append(logits)
            by_source = functools.partial(self._feeder.predict, at, source=True)
            now = now._replace(sample=sampled(now.sample, now.images, logits, lambda few: by_source(images[new][few])))
        in_order = np.concatenate(answers)[np.argsort(np.argsort(new, kind="stable"))]
        parts = np.split(in_order, np.cumsum([len(call.images) for call in calls])[:-1])
        totals = now.images + int(new.sum()), now.repeats + int((~new).sum())
        latest = (*now.latest, *itertools.compress(hashes, new))
        owed = tuple(zip(calls, parts, strict=True)), tuple(counts.items())
        return AdapterState(at, *totals, now.sample, *owed, latest[len(latest) - at.pending :])

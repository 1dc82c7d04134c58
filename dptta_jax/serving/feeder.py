"""Feeds an engine from calls of any size. Each call gives a new `Position`, and leaves the old one whole."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dptta_jax.devices.programs import put_batch
from dptta_jax.engine.engine import Engine
from dptta_jax.engine.state import SOURCE, Arrivals, State

_MOST_TAKEN_SINGLY = 4  # on a device


class Position(NamedTuple):
    """Where an `Adapter` is in its stream."""

    state: State
    waiting: tuple[np.ndarray, ...] = ()  # for a gradient step with no privacy. In `dp` no image is kept

    @property
    def pending(self) -> int:
        return self.state.pending + len(self.waiting)

    def __repr__(self) -> str:
        return "Position(<secret>)"


class Slots(NamedTuple):
    """Images on their way into the stream."""

    images: np.ndarray
    by_content: np.ndarray  # whether each is known by its pixels, for want of an id
    is_copy: np.ndarray  # whether it then has come before. That is secret, so it may decide nothing but its weight

    @classmethod
    def of(cls, images: np.ndarray) -> "Slots":
        return cls(images, *np.zeros((2, len(images)), bool))

    def split(self, count: int) -> tuple["Slots", "Slots"]:
        return Slots(*(part[:count] for part in self)), Slots(*(part[count:] for part in self))


class Feeder:
    """Each program is compiled for three shapes at most: an image a device, a microbatch a device, and a batch."""

    def __init__(self, engine: Engine) -> None:
        self.engine, forward = engine, engine.forward
        self._mesh, self._batch_size = forward.mesh, forward.batch_size
        self._chunk = self._mesh.size * min(forward.microbatch, math.ceil(self._batch_size / self._mesh.size))

    def submit(self, at: Position, slots: Slots) -> tuple[Position, np.ndarray]:
        answers = []
        while len(slots.images):
            some, slots = slots.split(self._batch_size - at.state.at.filled - len(at.waiting))
            gradient = self.engine.gradient if self.engine.is_in_gradient_phase(at.state) else None
            at, logits = (self._queued if gradient and not gradient.is_private else self._gathered)(at, some)
            answers.append(logits)
        return at, np.concatenate(answers)

    def flush(self, at: Position) -> Position:
        return self._stepped(at)[0] if at.waiting else Position(self.engine.flush(at.state))

    def predict(self, at: Position, images: np.ndarray, source: bool = False) -> np.ndarray:
        model = SOURCE if source else self.engine.kept(at.state)
        chunks = [(self.engine.forward.seen(model, some), some.slots) for some in self._chunks(Slots.of(images))]
        return np.concatenate([np.asarray(seen.output.logits)[:count] for seen, count in chunks])

    def _gathered(self, at: Position, slots: Slots) -> tuple[Position, np.ndarray]:
        """Each image is learnt from in the pass that answers it."""
        state, answers = at.state, []
        for arrivals in self._chunks(slots):
            state, info = self.engine.gather(state, arrivals)
            answers.append(np.asarray(info.logits)[: arrivals.slots])
        is_full = state.at.filled == self._batch_size
        return Position(self.engine.close_batch(state) if is_full else state), np.concatenate(answers)

    def _queued(self, at: Position, slots: Slots) -> tuple[Position, np.ndarray]:
        """Filters and batch means need the whole batch at once."""
        more = at._replace(waiting=(*at.waiting, *slots.images.copy()))  # a view would keep the whole call alive
        if len(more.waiting) < self._batch_size:
            return more, self.predict(at, slots.images)
        stepped, logits = self._stepped(more)
        return stepped, logits[len(at.waiting) : self._batch_size]

    def _stepped(self, at: Position) -> tuple[Position, np.ndarray]:
        state, info = self.engine.gather(at.state, self._padded(Slots.of(np.stack(at.waiting)), self._batch_size))
        return Position(self.engine.close_batch(state)), np.asarray(info.logits)

    def _chunks(self, slots: Slots) -> Iterator[Arrivals]:
        """A few go singly, which is cheaper than padding. A batch goes whole, so its memory is asked for once."""
        while count := len(slots.images):
            is_few = count <= min(self._chunk / 2, _MOST_TAKEN_SINGLY * self._mesh.size)
            size = self._batch_size if count >= self._batch_size else self._mesh.size if is_few else self._chunk
            some, slots = slots.split(size)
            yield self._padded(some, size)

    def _padded(self, slots: Slots, size: int) -> Arrivals:
        count, image = len(slots.images), slots.images[0]
        images, weight = np.zeros((size, *image.shape), image.dtype), np.zeros(size, bool)
        images[:count], weight[:count] = slots.images, ~slots.is_copy
        batch = put_batch(images, weight, self._mesh)
        return Arrivals(count, lambda: batch, by_content=bool(slots.by_content.any()))

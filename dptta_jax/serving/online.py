"""Feeds a step from calls of any size. It is pure: each call gives a new `Position`, and leaves the old one whole."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from dptta_jax.adapt.state import Hyper, Learner
from dptta_jax.build import Built
from dptta_jax.devices.mesh import BY_IMAGE, REPLICATED, place
from dptta_jax.devices.programs import Batch, compile_predict, compile_sharded, put_batch
from dptta_jax.trees import PyTree, named_leaves

_MOST_TAKEN_SINGLY = 4  # on a device


class Position(NamedTuple):
    """Where an `Adapter` is in its stream."""

    state: PyTree
    filled: int = 0  # slots of the next batch
    waiting: Any = ()  # in `dp` their clipped sum, so that no image is kept; in the other modes, the images
    steps: int = 0  # resets included

    def __repr__(self) -> str:
        return "Position(<secret>)"


class Online:
    """Each program is compiled for two shapes at most: an image a device, and a microbatch a device."""

    def __init__(self, built: Built, mesh: Mesh, params: PyTree, hyper: Hyper) -> None:
        step, self.adaptation, batching = built
        self._mesh, self._params, self._batch_size, self._split = mesh, params, batching.batch_size, step.split
        self._chunk = mesh.size * min(batching.microbatch, math.ceil(batching.batch_size / mesh.size))
        self._hyper = self.put(hyper.as_arrays())

        def logits_of(given: tuple[PyTree, dict[str, jax.Array]], image: jax.Array) -> jax.Array:
            return self.adaptation.network.output(*given, image).logits

        def whole_step(state: PyTree, params: PyTree, hyper: Hyper, batch: Batch) -> tuple[PyTree, jax.Array]:
            state, info = step.step(state, params, hyper, batch)
            return state, info.logits

        def gather(given: tuple[Learner, PyTree, Hyper, jax.Array, jax.Array], batch: Batch) -> tuple[jax.Array, ...]:
            assert step.split is not None
            learner, params, hyper, first_slot, before = given
            total, info = step.split.gather(learner, params, hyper, batch, first_slot)
            return before + total, info.logits

        replicated = functools.partial(compile_sharded, mesh=mesh, inputs=REPLICATED, outputs=REPLICATED)
        self._init, self._reset, self._tensors = map(replicated, (step.init, step.reset, self.adaptation.tensors))
        self._release = replicated(step.split.release) if step.split else None
        self._predict = compile_predict(logits_of, batching.microbatch, mesh)
        self._step = compile_sharded(whole_step, mesh, (*[REPLICATED] * 3, BY_IMAGE), (REPLICATED, BY_IMAGE))
        self._gather = compile_sharded(gather, mesh, (REPLICATED, BY_IMAGE), (REPLICATED, BY_IMAGE))
        self._nothing = self.put(np.zeros(step.split.size, np.float32)) if step.split else ()

    def put(self, tree: PyTree) -> PyTree:
        return place(tree, self._mesh, REPLICATED)

    def start(self, key: np.ndarray) -> Position:
        return Position(self._init(self.put(key)), 0, self._nothing)

    def reset(self, at: Position) -> Position:
        return Position(self._reset(at.state), 0, self._nothing, at.steps)

    def submit(self, at: Position, images: np.ndarray) -> tuple[Position, np.ndarray]:
        answers = []
        while len(images):
            some, images = np.split(images, [self._batch_size - at.filled])
            at, logits = (self._gathered if self._split else self._queued)(at, some)
            answers.append(logits)
        return at, np.concatenate(answers)

    def flush(self, at: Position) -> Position:
        if not at.filled:
            return at
        return self._stepped(at)[0] if self._release is None else self._released(at)

    def tensors(self, at: Position) -> dict[str, jax.Array]:
        """All that differ from the source model's."""
        return self._tensors(self._params, at.state.learner.theta, at.state.learner.released)

    def predict(self, at: Position, images: np.ndarray, source: bool = False) -> np.ndarray:
        changed = self.tensors(at)
        if source:  # through the same program
            leaves = named_leaves(self._params)
            changed = {name: jnp.asarray(leaves[name], tensor.dtype) for name, tensor in changed.items()}
        chunks = [
            (self._predict((self._params, changed), batch.images), count) for batch, count in self._chunks(images)
        ]
        return np.concatenate([np.asarray(logits)[:count] for logits, count in chunks])

    def _gathered(self, at: Position, images: np.ndarray) -> tuple[Position, np.ndarray]:
        """Each image's gradient comes from the pass that answers it."""
        answers = []
        for batch, count in self._chunks(images):
            given = (at.state.learner, self._params, self._hyper, np.int32(at.filled), at.waiting)
            total, logits = self._gather(given, batch)
            at = at._replace(filled=at.filled + count, waiting=total)
            answers.append(np.asarray(logits)[:count])
        return self._released(at) if at.filled == self._batch_size else at, np.concatenate(answers)

    def _released(self, at: Position) -> Position:
        assert self._release is not None
        return Position(self._release(at.state, self._params, self._hyper, at.waiting), 0, self._nothing, at.steps + 1)

    def _queued(self, at: Position, images: np.ndarray) -> tuple[Position, np.ndarray]:
        """Filters and batch means need the whole batch at once."""
        # A copy, since a view would keep the whole call's images alive.
        more = at._replace(filled=at.filled + len(images), waiting=(*at.waiting, *images.copy()))
        if more.filled < self._batch_size:
            return more, self.predict(at, images)
        stepped, logits = self._stepped(more)
        return stepped, logits[at.filled : self._batch_size]

    def _stepped(self, at: Position) -> tuple[Position, np.ndarray]:
        batch = self._padded(np.stack(at.waiting), self._batch_size)
        state, logits = self._step(at.state, self._params, self._hyper, batch)
        return Position(state, steps=at.steps + 1), np.asarray(logits)

    def _chunks(self, images: np.ndarray) -> Iterator[tuple[Batch, int]]:
        """Padded batches, and how many images each has. A few go singly, which is cheaper than a padded microbatch."""
        while len(images):
            is_few = len(images) <= min(self._chunk / 2, _MOST_TAKEN_SINGLY * self._mesh.size)
            size = self._mesh.size if is_few else self._chunk
            some, images = np.split(images, [size])
            yield self._padded(some, size), len(some)

    def _padded(self, images: np.ndarray, size: int) -> Batch:
        padding = [(0, size - len(images))] + [(0, 0)] * (images.ndim - 1)
        return put_batch(np.pad(images, padding), np.arange(size) < len(images), self._mesh)

"""Where a recipe stands. The engine never changes a state: each call gives a new one."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dptta_jax.adapt.state import Learner
from dptta_jax.devices.programs import Batch
from dptta_jax.methods.inputs import Tensors
from dptta_jax.trees import PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Overlay:
    """A model, as the tensors in which it differs from the source."""

    tensors: Tensors = dataclasses.field(default_factory=dict, repr=False)
    learner: Learner | None = None  # the gradient phase's when it left these tensors, to carry on from


SOURCE = Overlay()


class Cursor(NamedTuple):
    phase: int = 0  # past the last once there is nothing more to learn
    round: int = 0
    batch: int = 0  # of the round
    filled: int = 0  # slots of the batch
    steps: int = 0  # all the batches that were ever closed


class Tally(NamedTuple):
    """A query's round so far, in units of its clip norm. Part of it may have been released early, by a flush."""

    noised: Any = 0.0
    variance: float = 0.0  # of the noise in each value of `noised`
    slots: int = 0  # that `noised` spans


class State(NamedTuple):
    """`key`, `total` and the gradient's noise state are as sensitive as the images. The rest follows from releases."""

    key: Any  # of the queries' noise
    gradient: PyTree  # the gradient step's own state, or None
    at: Cursor = Cursor()
    kept: Overlay = SOURCE
    candidate: Overlay = SOURCE
    query: PyTree = ()  # the state of the query that is running
    tally: Tally = Tally()
    total: Any = None  # the sum that has no noise yet
    pending: int = 0  # the slots that it spans
    reports: tuple[dict[str, Any], ...] = ()  # one for each phase
    by_content: bool = False  # whether any arrivals in `total` were

    def __repr__(self) -> str:
        return "State(<secret>)"


class Arrivals(NamedTuple):
    """Some or all of one batch. It is loaded only if what is cached of it does not do."""

    slots: int  # that are not padding. This is public, unlike which images could be read
    load: Callable[[], Batch]
    place: int | None = None  # its number in a folder that is read again
    by_content: bool = False  # whether any would add nothing if its picture had come before. This is public too


def differing(tensors: Tensors, others: Tensors) -> dict[str, np.ndarray]:
    return {name: value for name, value in tensors.items() if not np.array_equal(value, others[name])}

"""What goes into a step, and what comes out of it."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.devices.mesh import DATA_AXIS
from dptta_jax.devices.programs import Batch
from dptta_jax.trees import PyTree


class Hyper(NamedTuple):
    """A trial's numbers. They are traced, so trials that differ only in these share a compiled step."""

    learning_rate: PyTree
    clip_norm: PyTree
    noise_multiplier: PyTree
    seed: PyTree  # for augmentations; the noise never depends on it
    max_gradient_norm: PyTree = math.inf  # these two are filters, which the private step never reads
    max_loss: PyTree = math.inf

    def as_arrays(self) -> "Hyper":
        numbers = self._asdict().items()
        return Hyper(*(np.asarray(value, np.uint32 if name == "seed" else np.float32) for name, value in numbers))


class Learner(NamedTuple):
    """The state that every mode has. In `dp` all of it is a function of noised values, and so may be released."""

    theta: jax.Array
    optimizer: PyTree
    last_update: jax.Array  # Δ, without the penalty
    steps: jax.Array
    released: tuple[PyTree, ...]  # the state of each statistic
    teacher: jax.Array | None  # the moving average of θ, if the objective has one
    travelled: jax.Array | None = None  # the sum of the steps' η, if the objective is preconditioned
    watch: PyTree = None  # the guard's state, if it has one


class Info(NamedTuple):
    """What a step reports of each image. Never private."""

    logits: jax.Array
    kept: jax.Array
    clipped: jax.Array  # in `batch_clip`, whether its batch was
    loss: jax.Array  # NaN for an image with no gradient
    gradient_norm: jax.Array  # likewise

    @classmethod
    def without_gradients(cls, logits: jax.Array) -> "Info":
        none, unknown = np.zeros(len(logits), bool), np.full(len(logits), np.nan, np.float32)
        return cls(logits, none, none, unknown, unknown)  # type: ignore[arg-type]


class SplitStep(NamedTuple):
    """A step in two parts, for images that arrive a few at a time. The sum between them is as sensitive as they are.

    `gather(learner, params, hyper, batch, first_slot) -> (sum, info)`; `release(state, params, hyper, sum)`
    gives the next state.
    """

    gather: Callable[[Learner, PyTree, Hyper, Batch, PyTree], tuple[jax.Array, Info]]
    release: Callable[[PyTree, PyTree, Hyper, jax.Array], PyTree]
    size: int  # of the sum
    terms_cancel: bool  # whether steps have independent noise, and an image's term is the same in any slot of one


class Step(NamedTuple):
    """A pure pair. `step` runs on one device's share of a batch, under `DATA_AXIS`.

    `init(key) -> state`; `step(state, params, hyper, batch) -> (state, info)`; `reset(state) -> state` goes back to
    the source model without replaying noise. Every state has a `learner`.
    """

    init: Callable[[jax.Array], PyTree]
    step: Callable[[PyTree, PyTree, Hyper, Batch], tuple[PyTree, Info]]
    reset: Callable[[PyTree], PyTree]
    split: SplitStep | None = None


@dataclasses.dataclass(frozen=True)
class Batching:
    batch_size: int  # B, over all devices
    microbatch: int  # how many images a device works on at once


def slot_keys(seed: PyTree, step: PyTree, first_slot: PyTree, count: int, numbers: PyTree = None) -> jax.Array:
    """A key for each of this device's images, which depends on its place in the batch and not on the devices."""
    slots = first_slot + count * jax.lax.axis_index(DATA_AXIS) + jnp.arange(count) if numbers is None else numbers
    return jax.vmap(jax.random.fold_in, in_axes=(None, 0))(jax.random.fold_in(jax.random.key(seed), step), slots)

"""What goes into a step and comes out of it, and the SGD update that all modes share."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from dptta_jax.adapt.network import Network
from dptta_jax.methods.records import Objective
from dptta_jax.trees import PyTree

MOMENTUM = 0.9
DATA_AXIS = "data"

_momentum = optax.trace(MOMENTUM)


class Hyper(NamedTuple):
    """A trial's numbers. They are traced, so trials that differ only in these share a compiled step."""

    learning_rate: PyTree
    clip_norm: PyTree
    noise_multiplier: PyTree
    seed: PyTree  # for augmentations; the noise never depends on it
    max_gradient_norm: PyTree = math.inf  # these two are filters, which the private step never reads
    max_loss: PyTree = math.inf


class Batch(NamedTuple):
    images: PyTree
    real: PyTree  # False for padding and unreadable images


class Learner(NamedTuple):
    """The state that every mode has. In `dp` all of it is a function of noised values, and so may be released."""

    theta: jax.Array
    momentum: optax.TraceState
    last_update: jax.Array  # Δ, without the penalty
    steps: jax.Array


class Info(NamedTuple):
    """What a step reports of each image. Never private."""

    logits: jax.Array
    kept: jax.Array
    clipped: jax.Array  # in `batch_clip`, whether its batch was
    loss: jax.Array  # NaN for an image with no gradient
    gradient_norm: jax.Array  # likewise


class Step(NamedTuple):
    """A pure pair. `step` runs on one device's share of a batch, under `DATA_AXIS`.

    `init(key) -> state`; `step(state, params, hyper, batch) -> (state, info)`; `reset(state) -> state` goes back to
    the source model without replaying noise. Every state has a `learner`.
    """

    init: Callable[[jax.Array], PyTree]
    step: Callable[[PyTree, PyTree, Hyper, Batch], tuple[PyTree, Info]]
    reset: Callable[[PyTree], PyTree]


@dataclasses.dataclass(frozen=True)
class Batching:
    batch_size: int  # B, over all devices
    microbatch: int  # how many images a device works on at once


def source_learner(network: Network) -> Learner:
    theta = jnp.asarray(network.source)
    return Learner(theta, _momentum.init(theta), jnp.zeros_like(theta), jnp.int32(0))


def descend(network: Network, objective: Objective, learner: Learner, delta: jax.Array, rate: jax.Array) -> Learner:
    total = delta
    if (penalty := objective.penalty) is not None:
        total += jax.grad(lambda theta: penalty(network.tensors(theta)))(learner.theta)
    direction, momentum = _momentum.update(total, learner.momentum)
    return Learner(learner.theta - rate * direction, momentum, delta, learner.steps + 1)


def moved_uphill(theta: jax.Array, direction: jax.Array, rho: float) -> jax.Array:
    return theta + rho * direction / (jnp.linalg.norm(direction) + 1e-12)


def image_keys(hyper: Hyper, learner: Learner, batch: Batch) -> jax.Array:
    """A key for each of this device's images, which depends on its place in the batch and not on the devices."""
    slots = len(batch.real) * jax.lax.axis_index(DATA_AXIS) + jnp.arange(len(batch.real))
    key = jax.random.fold_in(jax.random.key(hyper.seed), learner.steps)
    return jax.vmap(jax.random.fold_in, in_axes=(None, 0))(key, slots)

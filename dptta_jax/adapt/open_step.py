"""The steps that claim no privacy: `plain`, `batch_clip` and `clip`, with the methods' filters, and `source`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from dptta_jax.adapt.gradients import Gradient, filtered_gradient, lazy_filtered_gradient, within_limits
from dptta_jax.adapt.microbatch import map_in_slices
from dptta_jax.adapt.network import Network
from dptta_jax.adapt.state import (
    DATA_AXIS,
    Batch,
    Batching,
    Hyper,
    Info,
    Learner,
    Step,
    descend,
    image_keys,
    moved_uphill,
    source_learner,
)
from dptta_jax.methods.records import KEEP_ALL, Method
from dptta_jax.privacy.clipping import ClippedSum, clip, clipped_sum
from dptta_jax.privacy.devices import psum_once
from dptta_jax.privacy.transforms import clip_per_example
from dptta_jax.trees import PyTree


class OpenState(NamedTuple):
    learner: Learner
    memory: PyTree


def source_step(network: Network, batching: Batching) -> Step:
    def step(state: OpenState, params: PyTree, hyper: Hyper, batch: Batch) -> tuple[OpenState, Info]:
        forward = functools.partial(network.logits, params, state.learner.theta)
        none, unknown = jnp.zeros_like(batch.real), jnp.full(len(batch.real), jnp.nan, jnp.float32)
        return state, Info(map_in_slices(forward, (batch.images,), batching.microbatch), none, none, unknown, unknown)

    return Step(lambda key: OpenState(source_learner(network), ()), step, lambda state: state)


def open_step(network: Network, method: Method, batching: Batching, mode: str) -> Step:
    objective, selection = method.objective, method.selection
    skips_rejected = batching.microbatch == 1 and selection is not KEEP_ALL
    gradient = lazy_filtered_gradient if skips_rejected else filtered_gradient

    def fresh(_: PyTree = None) -> OpenState:
        return OpenState(source_learner(network), selection.init())

    def step(state: OpenState, params: PyTree, hyper: Hyper, batch: Batch) -> tuple[OpenState, Info]:
        learner, memory = state
        keys = image_keys(hyper, learner, batch)

        def gradients(theta: jax.Array, eligible: jax.Array) -> Gradient:
            forward = functools.partial(network.logits, params)
            one = functools.partial(gradient, forward, objective, selection, memory, theta)
            found = map_in_slices(one, (batch.images, keys, eligible), batching.microbatch)
            return within_limits(found, hyper.max_gradient_norm, hyper.max_loss)

        first = grads = gradients(learner.theta, batch.real)
        if objective.rho:
            uphill, _ = _kept_mean(first.value, first.kept)
            grads = gradients(moved_uphill(learner.theta, uphill, objective.rho), first.kept)

        observed = jax.vmap(selection.observe)(grads.logits)
        if mode == "clip":
            observed, kept = _kept_mean(observed, grads.kept)
            scale = batching.batch_size / jnp.maximum(kept, 1)
            delta = _clipped_mean(grads.value * scale, hyper, batching)
            clipped = grads.norm * scale > hyper.clip_norm
        else:
            (delta, observed), kept = _kept_mean((grads.value, observed), grads.kept)
            clipped = (mode == "batch_clip") & (jnp.linalg.norm(delta) > hyper.clip_norm)
            delta = clip(delta, hyper.clip_norm) if mode == "batch_clip" else delta

        learner = descend(network, objective, learner, delta, hyper.learning_rate)
        memory = optax.tree.where(kept > 0, selection.update(memory, observed), memory)
        state = optax.tree.where(selection.collapsed(memory), fresh(), OpenState(learner, memory))
        return state, Info(first.logits, grads.kept, grads.kept & clipped, grads.loss, grads.norm)

    return Step(fresh, step, fresh)


def _kept_mean(values: PyTree, kept: jax.Array) -> tuple[PyTree, jax.Array]:
    """The mean over the kept images of all devices (zero if there are none), and their count."""
    sums = jax.tree.map(lambda x: jax.vmap(jnp.where, (0, 0, None))(kept, x, 0).sum(0, dtype=jnp.float32), values)
    sums, count = psum_once((sums, kept.sum(dtype=jnp.float32)), DATA_AXIS)
    return jax.tree.map(lambda total: total / jnp.maximum(count, 1), sums), count


def _clipped_mean(grads: jax.Array, hyper: Hyper, batching: Batching) -> jax.Array:
    total = jax.lax.psum(clipped_sum(grads, hyper.clip_norm).total, DATA_AXIS)
    summed = ClippedSum(total, jnp.float32(batching.batch_size), hyper.clip_norm)
    return clip_per_example(hyper.clip_norm).update(summed, optax.EmptyState())[0]

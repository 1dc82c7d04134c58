"""The steps that claim no privacy: `plain`, `batch_clip` and `clip`, with the methods' filters, and `source`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from dptta_jax.adapt.adaptation import Adaptation, Current, moved_uphill
from dptta_jax.adapt.gradients import Gradient, filtered_gradient, lazy_filtered_gradient, within_limits
from dptta_jax.adapt.state import Batching, Hyper, Info, Learner, Step, slot_keys
from dptta_jax.devices.mesh import DATA_AXIS
from dptta_jax.devices.microbatch import map_in_slices
from dptta_jax.devices.programs import Batch
from dptta_jax.methods.records import KEEP_ALL, Selection
from dptta_jax.privacy.clipping import ClippedSum, clip, clipped_sum
from dptta_jax.privacy.devices import psum_once
from dptta_jax.privacy.transforms import clip_per_example
from dptta_jax.trees import PyTree


class NonPrivateState(NamedTuple):
    learner: Learner
    memory: PyTree


def source_step(adaptation: Adaptation, batching: Batching) -> Step:
    def step(state: NonPrivateState, params: PyTree, hyper: Hyper, batch: Batch) -> tuple[NonPrivateState, Info]:
        forward = functools.partial(adaptation.network.output, params, {})
        logits = map_in_slices(forward, (batch.images,), batching.microbatch).logits
        return state, jax.tree.map(jnp.asarray, Info.without_gradients(logits))

    return Step(lambda key: NonPrivateState(adaptation.start(), ()), step, lambda state: state)


def non_private_step(adaptation: Adaptation, selection: Selection, batching: Batching, mode: str) -> Step:
    objective = adaptation.objective
    skips_rejected = batching.microbatch == 1 and selection is not KEEP_ALL and objective.loss is not None
    gradient = lazy_filtered_gradient if skips_rejected else filtered_gradient

    def fresh(_: PyTree = None) -> NonPrivateState:
        return NonPrivateState(adaptation.start(), selection.init())

    def step(state: NonPrivateState, params: PyTree, hyper: Hyper, batch: Batch) -> tuple[NonPrivateState, Info]:
        learner, memory = state
        current, keys = Current(adaptation, params, learner), slot_keys(hyper.seed, learner.steps, 0, len(batch.real))

        def gradients(theta: jax.Array, eligible: jax.Array) -> Gradient:
            one = functools.partial(gradient, current, selection, memory, theta)
            found = map_in_slices(one, (batch.images, keys, eligible), batching.microbatch)
            return _weighed(within_limits(found, hyper.max_gradient_norm, hyper.max_loss), selection, memory)

        first = grads = gradients(learner.theta, batch.real)
        if objective.rho:
            uphill, _ = _kept_mean(first.value, first.kept)
            grads = gradients(moved_uphill(learner.theta, uphill, objective.rho), first.kept)

        observed = jax.vmap(selection.observe)(grads.output.logits)
        if mode == "clip":
            observed, kept = _kept_mean(observed, grads.kept)
            scale = batching.batch_size / jnp.maximum(kept, 1)
            delta = _clipped_mean(grads.value * scale, hyper, batching)
            clipped = grads.norm * scale > hyper.clip_norm
        else:
            (delta, observed), kept = _kept_mean((grads.value, observed), grads.kept)
            clipped = (mode == "batch_clip") & (jnp.linalg.norm(delta) > hyper.clip_norm)
            delta = clip(delta, hyper.clip_norm) if mode == "batch_clip" else delta

        means = _statistics(current, batch, keys, first, batching) if objective.statistics else []
        learner = adaptation.advance(learner, hyper, delta, means, [jnp.float32(0)] * len(means))
        learner = adaptation.guarded(learner, params, batching.batch_size)
        memory = optax.tree.where(kept > 0, selection.update(memory, observed), memory)
        state = optax.tree.where(selection.collapsed(memory), fresh(), NonPrivateState(learner, memory))
        return state, Info(first.output.logits, grads.kept, grads.kept & clipped, grads.loss, grads.norm)

    return Step(fresh, step, fresh)


def _weighed(grads: Gradient, selection: Selection, memory: PyTree) -> Gradient:
    if selection.weigh is None:
        return grads
    everywhere = jax.lax.all_gather((grads.output.logits, grads.kept), DATA_AXIS, tiled=True)
    weights = selection.weigh(memory, *everywhere).reshape(-1, len(grads.kept))[jax.lax.axis_index(DATA_AXIS)]
    weights = jnp.where(grads.kept, weights, 0)
    return grads._replace(value=grads.value * weights[:, None], norm=grads.norm * weights)


def _statistics(current: Current, batch: Batch, keys: jax.Array, seen: Gradient, batching: Batching) -> list[PyTree]:
    """As `dp` has them, less the noise: over all the real images, clipped, and divided by B."""
    measured = map_in_slices(current.measure, (batch.images, keys, seen.output), batching.microbatch)
    pairs = zip(current.adaptation.objective.statistics, measured, strict=True)
    totals = [clipped_sum(values, statistic.clip_norm, batch.real).total for statistic, values in pairs]
    return optax.tree.scale(1 / batching.batch_size, psum_once(totals, DATA_AXIS))


def _kept_mean(values: PyTree, kept: jax.Array) -> tuple[PyTree, jax.Array]:
    """The mean over the kept images of all devices (zero if there are none), and their count."""
    sums = jax.tree.map(lambda x: jax.vmap(jnp.where, (0, 0, None))(kept, x, 0).sum(0, dtype=jnp.float32), values)
    sums, count = psum_once((sums, kept.sum(dtype=jnp.float32)), DATA_AXIS)
    return jax.tree.map(lambda total: total / jnp.maximum(count, 1), sums), count


def _clipped_mean(grads: jax.Array, hyper: Hyper, batching: Batching) -> jax.Array:
    total = jax.lax.psum(clipped_sum(grads, hyper.clip_norm).total, DATA_AXIS)
    summed = ClippedSum(total, jnp.float32(batching.batch_size), hyper.clip_norm)
    return clip_per_example(hyper.clip_norm).update(summed, optax.EmptyState())[0]

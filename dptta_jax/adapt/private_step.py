"""The `dp` step. It is built from an `Objective` alone, and its state has no place for a memory of raw data."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from dptta_jax.adapt.gradients import image_gradient
from dptta_jax.adapt.microbatch import scan_microbatches
from dptta_jax.adapt.network import Network
from dptta_jax.adapt.state import (
    DATA_AXIS,
    MOMENTUM,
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
from dptta_jax.methods.records import Objective
from dptta_jax.privacy import keys
from dptta_jax.privacy.clipping import ClippedSum, clipped_sum
from dptta_jax.privacy.noise import NoiseState
from dptta_jax.privacy.transforms import clip_and_noise
from dptta_jax.trees import PyTree


class PrivateState(NamedTuple):
    learner: Learner
    noise: NoiseState


def private_step(network: Network, objective: Objective, batching: Batching, noise: str, steps: int | None) -> Step:
    """`steps` is the length of the longest noise epoch, or None if it is not known."""

    def privatizer(clip_norm: PyTree, sigma: PyTree, key: PyTree = None) -> optax.GradientTransformationExtraArgs:
        return clip_and_noise(clip_norm, sigma, key, noise, steps=steps, momentum=MOMENTUM)

    def init(key: jax.Array) -> PrivateState:
        learner = source_learner(network)
        return PrivateState(learner, privatizer(1.0, 1.0, key).init(learner.theta))

    def reset(state: PrivateState) -> PrivateState:
        return init(keys.split(state.noise.key)[0])

    def step(state: PrivateState, params: PyTree, hyper: Hyper, batch: Batch) -> tuple[PrivateState, Info]:
        learner, forward = state.learner, functools.partial(network.logits, params)
        # The sharpness-aware direction is the last noised update: this batch's own gradient would mix its images.
        at = moved_uphill(learner.theta, learner.last_update, objective.rho) if objective.rho else learner.theta

        def add_microbatch(summed: ClippedSum, inputs: tuple[Batch, jax.Array]) -> tuple[ClippedSum, Info]:
            (images, real), image_key = inputs
            grads, seen = jax.vmap(functools.partial(image_gradient, forward, objective, at))(images, image_key)
            logits = jax.vmap(functools.partial(forward, learner.theta))(images) if objective.rho else seen.logits
            loss, norm = (jnp.where(real, number, jnp.nan) for number in (seen.loss, jnp.linalg.norm(grads, axis=1)))
            info = Info(logits, real, norm > hyper.clip_norm, loss, norm)
            return summed + clipped_sum(grads, hyper.clip_norm, real), info

        inputs = (batch, image_keys(hyper, learner, batch))
        local, info = scan_microbatches(add_microbatch, ClippedSum.zeros_like(at), inputs, batching.microbatch)
        # The divisor is B, whatever padding the devices and microbatches needed.
        summed = ClippedSum(jax.lax.psum(local.total, DATA_AXIS), jnp.float32(batching.batch_size), local.clip_norm)
        delta, noise_state = privatizer(hyper.clip_norm, hyper.noise_multiplier).update(summed, state.noise)
        learner = descend(network, objective, learner, delta, hyper.learning_rate)
        return PrivateState(learner, noise_state), info

    return Step(init, step, reset)

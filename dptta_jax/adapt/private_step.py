"""The `dp` step. It is built from an `Objective` alone, and its state has no place for a memory of raw data."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from dptta_jax.adapt.adaptation import Adaptation, Current, moved_uphill
from dptta_jax.adapt.gradients import image_gradient
from dptta_jax.adapt.release import Release
from dptta_jax.adapt.state import Batching, Hyper, Info, Learner, SplitStep, Step, slot_keys
from dptta_jax.devices.mesh import DATA_AXIS
from dptta_jax.devices.microbatch import scan_microbatches
from dptta_jax.devices.programs import Batch
from dptta_jax.privacy import keys
from dptta_jax.privacy.clipping import ClippedSum
from dptta_jax.privacy.noise import NoiseState
from dptta_jax.privacy.transforms import clip_and_noise
from dptta_jax.trees import PyTree


class PrivateState(NamedTuple):
    learner: Learner
    noise: NoiseState


def private_step(adaptation: Adaptation, batching: Batching, noise: str, steps: int | None) -> Step:
    """`steps` is the length of the longest noise epoch, or None if it is not known."""
    layout, objective, rho = Release(adaptation), adaptation.objective, adaptation.objective.rho
    strategy = adaptation.dynamics.strategy(noise, steps)

    def privatizer(clip_norm: PyTree, sigma: PyTree, key: PyTree = None) -> optax.GradientTransformationExtraArgs:
        return clip_and_noise(clip_norm, sigma, key, strategy, steps=steps)

    def init(key: jax.Array) -> PrivateState:
        return PrivateState(adaptation.start(), privatizer(1.0, 1.0, key).init(jnp.zeros(layout.size, jnp.float32)))

    def reset(state: PrivateState) -> PrivateState:
        return init(keys.split(state.noise.key)[0])

    def gather(learner: Learner, params: PyTree, hyper: Hyper, batch: Batch, first: PyTree) -> tuple[jax.Array, Info]:
        current = Current(adaptation, params, learner)
        # The sharpness-aware direction is the last noised update: this batch's own gradient would mix its images.
        at = moved_uphill(learner.theta, learner.last_update, rho) if rho else learner.theta

        def add_microbatch(total: jax.Array, inputs: tuple[Batch, jax.Array]) -> tuple[jax.Array, Info]:
            (images, weight, _), image_key = inputs
            real = weight > 0
            grads, seen = jax.vmap(functools.partial(image_gradient, current, at))(images, image_key)
            output = jax.vmap(functools.partial(current.forward, learner.theta))(images) if rho else seen.output
            measured = jax.vmap(current.measure)(images, image_key, output)
            loss, norm = (jnp.where(real, number, jnp.nan) for number in (seen.loss, jnp.linalg.norm(grads, axis=1)))
            info = Info(output.logits, real, norm > hyper.clip_norm, loss, norm)
            return total + layout.summed(grads, measured, weight, hyper), info

        inputs = (batch, slot_keys(hyper.seed, learner.steps, first, len(batch.real), batch.numbers))
        nothing = jnp.zeros(layout.size, jnp.float32)
        local, info = scan_microbatches(add_microbatch, nothing, inputs, batching.microbatch)
        return jax.lax.psum(local, DATA_AXIS), info

    def release(state: PrivateState, params: PyTree, hyper: Hyper, total: jax.Array) -> PrivateState:
        # The divisor is B, whatever padding the devices and microbatches needed.
        bound, slots = layout.bound(hyper), jnp.float32(batching.batch_size)
        mean, noise_state = privatizer(bound, hyper.noise_multiplier).update(
            ClippedSum(total, slots, bound), state.noise
        )
        delta, means, noises = layout.split(mean, hyper, hyper.noise_multiplier / slots)
        learner = adaptation.advance(state.learner, hyper, delta, means, noises)
        return PrivateState(adaptation.guarded(learner, params, batching.batch_size), noise_state)

    def step(state: PrivateState, params: PyTree, hyper: Hyper, batch: Batch) -> tuple[PrivateState, Info]:
        total, info = gather(state.learner, params, hyper, batch, 0)
        return release(state, params, hyper, total), info

    is_given_keys = objective.probe or objective.example_loss or objective.statistics
    return Step(init, step, reset, SplitStep(gather, release, layout.size, not (strategy.decays or is_given_keys)))

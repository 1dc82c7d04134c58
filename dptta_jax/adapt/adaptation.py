"""An objective joined to a network: how the model answers, and how its state moves. All modes share it."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dptta_jax.adapt import guard
from dptta_jax.adapt.dynamics import Dynamics
from dptta_jax.adapt.network import Network
from dptta_jax.adapt.state import Hyper, Learner
from dptta_jax.methods.inputs import Example
from dptta_jax.methods.records import Objective
from dptta_jax.output import Output
from dptta_jax.trees import PyTree

_HEAD_START = 16  # steps, so that a fast run is preconditioned as one from its second
_FIRST_DISTANCE = 10.0  # for the first, when η is not yet known


class Prepared(NamedTuple):
    """What an objective took from public images."""

    public: PyTree = None
    starts: tuple[PyTree, ...] = ()  # the first state of each statistic
    reference: guard.Reference | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Adaptation:
    network: Network
    objective: Objective
    dynamics: Dynamics
    prepared: Prepared
    measures: tuple[PyTree, ...] = ()  # zeros, shaped like what each statistic measures

    def start(self) -> Learner:
        theta = jnp.asarray(self.network.source)
        zeros, teacher = jnp.zeros_like(theta), theta if self.objective.teacher < 1 else None
        released = jax.tree.map(jnp.asarray, self.prepared.starts)
        travelled = jnp.float32(_FIRST_DISTANCE) if self.objective.preconditioner else None
        watch = guard.first_watch(self.prepared.reference) if self.prepared.reference else None
        optimizer = self.objective.optimizer.init(zeros)
        return Learner(theta, optimizer, zeros, jnp.int32(0), released, teacher, travelled, watch)

    def preconditioned(self, vector: jax.Array, learner: Learner) -> jax.Array:
        if (preconditioner := self.objective.preconditioner) is None:
            return vector
        assert learner.travelled is not None
        tensors = preconditioner.apply(self.network.tensors(vector), self.prepared.public, learner.travelled)
        return jnp.concatenate([tensors[name].ravel() for name in self.network.names])

    def tensors(self, params: PyTree, theta: PyTree, released: tuple[PyTree, ...]) -> dict[str, jax.Array]:
        """All that differs from the source model: θ, and what the statistics fold in."""
        changed = self.network.tensors(theta)
        for statistic, state in zip(self.objective.statistics, released, strict=True):
            if statistic.fold:
                changed |= statistic.fold(state, self.network.anatomy_of(params, changed))
        return changed

    def advance(
        self, learner: Learner, hyper: Hyper, delta: jax.Array, means: list[PyTree], noises: list[jax.Array]
    ) -> Learner:
        """One step, from Δ and each statistic's mean and noise level."""
        inputs = zip(self.objective.statistics, learner.released, means, noises, strict=True)
        released = tuple(statistic.update(*given) for statistic, *given in inputs)
        learner = learner._replace(last_update=delta, steps=learner.steps + 1, released=released)
        return self._descended(learner, hyper.learning_rate) if self.objective.learns else learner

    def guarded(self, learner: Learner, params: PyTree, batch_size: int) -> Learner:
        """After `advance`. A rollback keeps the statistics, and the noise goes on."""
        if (reference := self.prepared.reference) is None:
            return learner

        def checked() -> Learner:
            watch, sound = guard.checked(
                learner.watch, reference, self.network, params, learner.theta, learner.steps, batch_size
            )
            back = self.start()._replace(
                steps=learner.steps, released=learner.released, last_update=learner.last_update
            )
            return optax.tree.where(sound, learner, back)._replace(watch=watch)

        between = guard.steps_between_checks(batch_size)
        return checked() if between == 1 else jax.lax.cond(learner.steps % between == 0, checked, lambda: learner)

    def _descended(self, learner: Learner, rate: jax.Array) -> Learner:
        objective, source, gradient = (
            self.objective,
            self.network.source,
            self.preconditioned(learner.last_update, learner),
        )
        rate = rate * learner.watch.pace if objective.guard else rate
        if learner.travelled is not None:
            learner = learner._replace(travelled=jnp.maximum(learner.travelled, _HEAD_START * rate) + rate)
        if penalty := objective.penalty:
            public = (self.prepared.public,) if objective.prepare else ()
            gradient += jax.grad(lambda theta: penalty(self.network.tensors(theta), *public))(learner.theta)
        direction, optimizer = objective.optimizer.update(gradient, learner.optimizer, learner.theta - source)
        theta = learner.theta + (rate if self.dynamics.downhill else -rate) * direction
        if objective.pull:
            theta -= objective.pull * (theta - source)
        teacher = learner.teacher
        if teacher is not None:
            teacher = optax.incremental_update(theta, teacher, 1 - objective.teacher)
        return learner._replace(theta=theta, optimizer=optimizer, teacher=teacher)


@dataclasses.dataclass(frozen=True, eq=False)
class Current:
    """The model during one step. It holds nothing of any image, so all that it gives is of one image alone."""

    adaptation: Adaptation
    params: PyTree
    learner: Learner

    def forward(self, theta: jax.Array, image: jax.Array) -> Output:
        changed = self.adaptation.tensors(self.params, theta, self.learner.released)
        return self.adaptation.network.output(self.params, changed, image)

    def example(self, theta: jax.Array, image: jax.Array, key: jax.Array, output: Output) -> Example:
        def teacher(view: jax.Array) -> Output:
            average = self.learner.teacher
            at = jnp.asarray(self.adaptation.network.source) if average is None else average
            return jax.lax.stop_gradient(self.forward(at, view))

        released = self.learner.released[0] if self.adaptation.objective.statistic else None
        model, public = functools.partial(self.forward, theta), self.adaptation.prepared.public
        reference = self.adaptation.prepared.reference
        blank = self.learner.watch.logits.mean(0) if reference and reference.images.dtype == np.uint8 else None
        return Example(image.astype(jnp.float32), output, model, key, public, released, teacher, blank)

    def rescaled(self, gradient: jax.Array, logits: jax.Array) -> jax.Array:
        if (preconditioner := self.adaptation.objective.preconditioner) is None:
            return gradient
        preconditioned = self.adaptation.preconditioned(gradient, self.learner)
        return preconditioned * (preconditioner.length(logits) / (jnp.linalg.norm(preconditioned) + 1e-20))

    def measure(self, image: jax.Array, key: jax.Array, output: Output) -> list[PyTree]:
        """What each statistic takes from one image."""
        example = self.example(self.learner.theta, image, key, output)
        pairs = zip(self.adaptation.objective.statistics, self.learner.released, strict=True)
        return [statistic.measure(example._replace(released=state)) for statistic, state in pairs]


def moved_uphill(theta: jax.Array, direction: jax.Array, rho: float) -> jax.Array:
    return theta + rho * direction / (jnp.linalg.norm(direction) + 1e-12)

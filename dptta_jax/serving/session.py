"""An `Adapter`'s engine and state on the devices, once the shape of its images is known."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from dptta_jax import build
from dptta_jax.adapt.adaptation import Prepared
from dptta_jax.adapt.guard import rollbacks_of
from dptta_jax.adapt.private_step import PrivateState
from dptta_jax.calibration.dry_run import on_stand_in
from dptta_jax.calibration.public import Batches, in_batches
from dptta_jax.classifier import Classifier
from dptta_jax.config.recipe import ResolvedRecipe
from dptta_jax.devices.mesh import REPLICATED, mesh_for, place
from dptta_jax.engine import storing
from dptta_jax.engine.gradient import GradientPrograms
from dptta_jax.engine.state import Overlay, State
from dptta_jax.health.assessment import assess
from dptta_jax.health.sampling import NO_SAMPLE
from dptta_jax.methods.records import Objective
from dptta_jax.serving.calls import AdapterState, CallQueue
from dptta_jax.serving.feeder import Feeder, Position
from dptta_jax.serving.ledger import Ledger
from dptta_jax.serving.saved import Saved
from dptta_jax.storage.migrations import with_named_fisher
from dptta_jax.trees import named_leaves

_MOST_STEPS_PILED = 1_000_000
_A_LONG_RUN, _MOST_EXCESS, _LEAST_PACE = 4096, 0.25, 0.02
_PUBLIC = "public_images"


class Session:
    def __init__(
        self,
        classifier: Classifier,
        recipe: ResolvedRecipe,
        public: Batches | None,
        ledger: Ledger,
        saved: Saved | None,
        epoch: int,
    ) -> None:
        """The noise always starts afresh, also from `saved`, which has all that was taken from the public images."""
        config, self.classifier, self._recipe, self._lasting = recipe.config, classifier, recipe, dict[str, Any]()
        mesh = mesh_for([1], config.batch_size, jax.local_devices()[: config.batch_size])
        params, gradient = place(classifier.params, mesh, REPLICATED), None
        if recipe.method:
            prepared = _prepared(classifier, recipe.method.objective, saved) if saved else public
            built = build.build_step(classifier, config, recipe.method, mesh, params, public=prepared)
            gradient, self._lasting["prepared"] = GradientPrograms(built, mesh), built.adaptation.prepared
        if recipe.has_queries and config.public_data:
            self._lasting[_PUBLIC] = saved.arrays[_PUBLIC] if saved else build.images_for_queries(classifier, public)()
            public = in_batches(self._lasting[_PUBLIC], config.batch_size)
        self.engine = build.build_engine(
            recipe, build.build_queries(classifier, config, mesh, params), gradient, public
        )

        now = AdapterState(Position(self.engine.start(recipe.noise_key(epoch))))
        self._noise_before, self._steps_before, self._pace = 0.0, 0, 1.0
        if saved:
            state, counts = storing.restored(self.engine, now.at.state, saved.arrays), saved.about["counts"]
            state = state._replace(at=state.at._replace(steps=counts["steps"]))
            self._noise_before = saved.about["piled_up_noise"]
            now = AdapterState(Position(self._slowed(state)), counts["images"], counts["repeats"])
            self._steps_before = _gradient_steps(now)
        self.feeder = Feeder(self.engine)
        self.calls = CallQueue(self.feeder, now, ledger, config.max_appearances, self._rekeyed)

    def flush(self) -> None:
        self.calls.change(self._flushed)

    def to_save(self) -> tuple[AdapterState, dict[str, np.ndarray]]:
        """With the ledger. A query's round may span many saves, so what it has gathered is released first."""
        return self.calls.current_and_ledger(
            lambda now: self._flushed(now) if self.engine.query_of(now.at.state) else now
        )

    def reset(self) -> None:
        def at_the_source(now: AdapterState) -> AdapterState:
            at = Position(self.engine.reset(now.at.state))
            return self.calls.without_pending(now)._replace(at=at, sample=NO_SAMPLE)

        self.calls.change(at_the_source)
        self._noise_before, self._steps_before, self._pace = 0.0, 0, 1.0

    @property
    def kept(self) -> Overlay:
        """The model as its last phase, or `carry_on_from`, left it."""
        return self.calls.current().at.state.kept

    def carry_on_from(self, ended: State, images: int) -> None:
        """Takes over the model with which another engine has ended, after reading so many images."""

        def with_that_model(now: AdapterState) -> AdapterState:
            state = self.engine.start(self._recipe.noise_key(), ended.kept)
            at = state.at._replace(steps=now.at.state.at.steps + ended.at.steps)
            return now._replace(at=Position(state._replace(at=at)), images=now.images + images)

        self.calls.change(with_that_model)

    def tensors(self, now: AdapterState) -> dict[str, np.ndarray]:
        """All that differ from the source model's."""
        return {name: np.array(tensor) for name, tensor in self.engine.kept(now.at.state).tensors.items()}

    def arrays(self, now: AdapterState) -> dict[str, np.ndarray]:
        """All that may be saved. The pending images' slots are free again."""
        state = now.at.state
        at = state.at._replace(filled=state.at.filled - state.pending)
        return storing.released_arrays(state._replace(at=at)) | named_leaves(jax.device_get(self._lasting))

    def health(self, now: AdapterState, names: Sequence[str] | None) -> dict[str, Any]:
        finite, gradient = all(np.isfinite(one).all() for one in self.tensors(now).values()), now.at.state.gradient
        rollbacks = rollbacks_of(gradient and gradient.learner.watch)
        names = names or [str(number) for number in range(self.classifier.num_classes)]
        return assess(now.sample, self.piled_up_noise(now), finite, rollbacks, self._recipe.class_shares, names)

    def piled_up_noise(self, now: AdapterState) -> float:
        """That of earlier noise epochs is independent of this one's, and fades with the pull."""
        steps = min(max(0, _gradient_steps(now) - self._steps_before), _MOST_STEPS_PILED)
        pull = self._recipe.method.objective.pull if self._recipe.method else 0.0
        return math.hypot(self._pace * self._recipe.piled_up_noise(steps), self._noise_before * (1 - pull) ** steps)

    def _slowed(self, state: State) -> State:
        """η was chosen for noise that goes on cancelling, which a restore ends. So a guarded method's steps shrink
        while more noise has piled up than an unbroken run would have.
        """
        learner = state.gradient.learner if state.gradient else None
        if not (learner and learner.watch and self.engine.gradient and self._noise_before):
            return state
        excess = self._noise_before / (self._recipe.piled_up_noise(_A_LONG_RUN) + 1e-30) - 1
        most = float(learner.watch.pace) if learner.watch.rollbacks else 1.0
        self._pace = min(max(1 - excess / _MOST_EXCESS, _LEAST_PACE), most)
        watch = learner.watch._replace(pace=self.engine.gradient.put(np.float32(self._pace)))
        return state._replace(gradient=state.gradient._replace(learner=learner._replace(watch=watch)))

    def _flushed(self, now: AdapterState) -> AdapterState:
        return now._replace(at=self.feeder.flush(now.at))

    def _rekeyed(self, at: Position) -> Position:
        if self._recipe.config.noise_seed is not None:
            return at
        state, programs = at.state._replace(key=self._recipe.noise_key()), self.engine.gradient
        if programs and isinstance(state.gradient, PrivateState):
            # The buffers stay: they are of steps that were taken, and correlated noise goes on cancelling them.
            noise = state.gradient.noise._replace(key=programs.put(self._recipe.noise_key()))
            state = state._replace(gradient=state.gradient._replace(noise=noise))
        return at._replace(state=state)


def _gradient_steps(now: AdapterState) -> int:
    return int(gradient.learner.steps) if (gradient := now.at.state.gradient) else 0


def _prepared(classifier: Classifier, objective: Objective, saved: Saved) -> Prepared | None:
    if not objective.reads_public_data:
        return None
    network = classifier.network(objective)
    like = on_stand_in(network, objective, classifier.params, classifier.image).prepared
    return storing.filled({"prepared": like}, with_named_fisher(saved.arrays, network))["prepared"]

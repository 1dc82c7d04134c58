"""The gradient phase's side of the engine: one trial's step, compiled in the parts that arrivals of any size need."""

import functools

import jax
import numpy as np
from jax.sharding import Mesh

from dptta_jax.adapt.modes import Built
from dptta_jax.adapt.private_step import PrivateState
from dptta_jax.adapt.state import Hyper, Info, Learner
from dptta_jax.devices.mesh import BY_IMAGE, REPLICATED, place
from dptta_jax.devices.programs import Batch, compile_sharded
from dptta_jax.engine.state import Overlay
from dptta_jax.trees import PyTree


class GradientPrograms:
    def __init__(self, built: Built, mesh: Mesh) -> None:
        step, self.adaptation, _ = built
        self.is_private, self._mesh = step.split is not None, mesh
        replicated = functools.partial(compile_sharded, mesh=mesh, inputs=REPLICATED, outputs=REPLICATED)
        self._init, self.reset, self._tensors = map(replicated, (step.init, step.reset, self.adaptation.tensors))
        self._start = replicated(self.adaptation.start)
        self.step = compile_sharded(step.step, mesh, (*[REPLICATED] * 3, BY_IMAGE), (REPLICATED, BY_IMAGE))
        if split := step.split:

            def gather(given: tuple[Learner, PyTree, Hyper, jax.Array, jax.Array], batch: Batch) -> tuple[PyTree, Info]:
                learner, params, hyper, first_slot, before = given
                total, info = split.gather(learner, params, hyper, batch, first_slot)
                return before + total, info

            self.terms_cancel = split.terms_cancel
            self.gather = compile_sharded(gather, mesh, (REPLICATED, BY_IMAGE), (REPLICATED, BY_IMAGE))
            self.release, self.nothing = replicated(split.release), self.put(np.zeros(split.size, np.float32))

    def put(self, tree: PyTree) -> PyTree:
        return place(tree, self._mesh, REPLICATED)

    def init(self, key: np.ndarray) -> PyTree:
        return self._init(self.put(key))

    def tensors(self, params: PyTree, learner: Learner) -> dict[str, jax.Array]:
        """θ, and what the statistics fold in."""
        return self._tensors(params, learner.theta, learner.released)

    def starting_from(self, overlay: Overlay, state: PyTree) -> PyTree:
        """The noise goes on from `state`, whichever learner the overlay goes back to."""
        network = self.adaptation.network
        learner = overlay.learner or jax.device_get(self._start())
        parts = [overlay.tensors.get(name, source) for name, source in network.tensors(network.source).items()]
        theta: PyTree = np.concatenate([np.ravel(part) for part in parts], dtype=np.float32)
        return state._replace(learner=self.put(learner._replace(theta=theta)))

    def in_a_new_epoch(self, state: PyTree) -> PyTree:
        return state._replace(noise=self.reset(state).noise) if isinstance(state, PrivateState) else state

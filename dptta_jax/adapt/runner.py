"""Compiles a step for a mesh, and for several trials at once."""

from collections.abc import Callable

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dptta_jax.adapt.state import Hyper, Info, Step
from dptta_jax.devices.mesh import BY_IMAGE, BY_TRIAL, DATA_AXIS, REPLICATED, TRIAL_AXIS, fetch, place, round_up
from dptta_jax.devices.microbatch import map_in_slices
from dptta_jax.devices.programs import Batch, compile_sharded
from dptta_jax.trees import PyTree


class Runner:
    """One step for several trials, which share the frozen parameters and the images.

    States and hyperparameters have a leading trial axis. `step` and `reset` consume the state that they are given.
    A device works on `together` trials at once, so that its activations do not grow with their count.
    """

    def __init__(
        self,
        step: Step,
        mesh: Mesh,
        trials: int = 1,
        report: Callable[[Info, Batch], PyTree] = lambda info, _: info,
        together: int = 1,
    ) -> None:
        self.mesh, self.trials = mesh, trials

        def step_trials(states: PyTree, params: PyTree, hypers: Hyper, batch: Batch) -> tuple[PyTree, PyTree]:
            def one(state: PyTree, hyper: Hyper) -> tuple[PyTree, PyTree]:
                state, info = step.step(state, params, hyper, batch)
                return state, report(info, batch)

            return map_in_slices(one, (states, hypers), min(together, len(hypers.seed)))

        def reset_trials(states: PyTree, which: jax.Array) -> PyTree:
            return jax.vmap(lambda state, flag: optax.tree.where(flag, step.reset(state), state))(states, which)

        by_trial = NamedSharding(mesh, BY_TRIAL)
        inputs, outputs = (BY_TRIAL, REPLICATED, BY_TRIAL, BY_IMAGE), (BY_TRIAL, PartitionSpec(TRIAL_AXIS, DATA_AXIS))
        self.step = compile_sharded(step_trials, mesh, inputs, outputs, donate_argnums=0)
        self.reset = jax.jit(reset_trials, donate_argnums=0, out_shardings=by_trial)
        self._init = jax.jit(jax.vmap(step.init), out_shardings=by_trial)

    def init(self, keys: np.ndarray) -> PyTree:
        return self._init(self.put(keys))

    def put(self, per_trial: PyTree) -> PyTree:
        """Host arrays onto the mesh. Spare rows of devices get copies of the last trial, which `get` drops."""
        rows = np.minimum(np.arange(round_up(self.trials, self.mesh, TRIAL_AXIS)), self.trials - 1)
        return place(jax.tree.map(lambda x: np.asarray(x)[rows], per_trial), self.mesh, BY_TRIAL)

    def put_hypers(self, hypers: list[Hyper]) -> Hyper:
        return self.put(Hyper(*zip(*hypers, strict=True)).as_arrays())

    def get(self, per_trial: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x[: self.trials], fetch(per_trial))

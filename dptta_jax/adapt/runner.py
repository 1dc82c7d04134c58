"""Compiles a step for a mesh, and for several trials at once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dptta_jax.adapt.mesh import BY_IMAGE, BY_TRIAL, REPLICATED, TRIAL_AXIS, fetch, place, round_up
from dptta_jax.adapt.microbatch import map_in_slices
from dptta_jax.adapt.state import DATA_AXIS, Batch, Hyper, Info, Step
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


def compile_predict(logits_of: Callable[..., jax.Array], microbatch: int, mesh: Mesh) -> Callable[..., jax.Array]:
    """`predict(given, images)` from `logits_of(given, image)`, with no step."""

    def predict(given: PyTree, images: jax.Array) -> jax.Array:
        return map_in_slices(functools.partial(logits_of, given), (images,), microbatch)

    return compile_sharded(predict, mesh, (REPLICATED, BY_IMAGE), BY_IMAGE)


def compile_sharded(
    function: Callable[..., PyTree], mesh: Mesh, inputs: PyTree, outputs: PyTree, **options: Any
) -> Any:
    # With the check on, jax.grad sums different images' gradients across devices.
    sharded = jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
    shardings = jax.tree.map(functools.partial(NamedSharding, mesh), outputs)
    flags = compiler_options(mesh.devices.flat[0].platform)
    return jax.jit(sharded, out_shardings=shardings, compiler_options=flags, **options)


def put_batch(images: np.ndarray, real: np.ndarray, mesh: Mesh) -> Batch:
    """Starts a batch on its way to the devices, padded to a multiple of their count."""
    if padding := round_up(len(real), mesh, DATA_AXIS) - len(real):
        images, real = (np.concatenate([x, np.zeros((padding, *x.shape[1:]), x.dtype)]) for x in (images, real))
    return place(Batch(images, real), mesh, BY_IMAGE)


@functools.cache
def compiler_options(platform: str) -> dict[str, str] | None:
    """Gives XLA's CPU kernel library the matmuls alone: its reductions are slower than the compiler's own."""
    if platform != "cpu":
        return None
    options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:  # the option is experimental, and another XLA may not know it
        return None
    return options

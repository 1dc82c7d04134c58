"""A query's side of the engine: the clipped sum of its measures over a batch, and that sum's release."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from dptta_jax.adapt.network import output_of
from dptta_jax.adapt.state import slot_keys
from dptta_jax.classifier import Classifier
from dptta_jax.devices.mesh import BY_IMAGE, DATA_AXIS, REPLICATED
from dptta_jax.devices.microbatch import scan_microbatches
from dptta_jax.devices.programs import compile_sharded
from dptta_jax.engine.forward import Forward, Seen
from dptta_jax.engine.state import SOURCE, Arrivals, Overlay, State
from dptta_jax.errors import UserError
from dptta_jax.methods.inputs import Tensors
from dptta_jax.methods.phases import Query
from dptta_jax.output import Output
from dptta_jax.privacy import noise
from dptta_jax.privacy.clipping import weighted_clipped_sum
from dptta_jax.privacy.strategies import INDEPENDENT
from dptta_jax.trees import PyTree, map_named, named_leaves

_FEWEST_VALUES = 4096  # sums are padded to this times a power of 4, so that few draws of noise are compiled


class _Observation:
    """An `Observation`. It notes what is read of it."""

    def __init__(self, classifier: Classifier, given: Mapping[str, Any]) -> None:
        self._classifier, self._given, self.read = classifier, given, set[str]()

    def __getattr__(self, name: str) -> Any:
        if name not in self._given:
            raise AttributeError(f"An Observation has no attribute {name!r}")
        self.read.add(name)
        return self._given[name]

    @property
    def image(self) -> jax.Array:
        return self.pixels.astype(jnp.float32)

    def model(self, image: jax.Array, tensors: Tensors | None = None) -> Output:
        return output_of(self._classifier.predict, map_named((tensors or {}).get, self.params), image)

    def kept_model(self, image: jax.Array) -> Output:
        return output_of(self._classifier.predict, self.kept_params, image)

    def norm_inputs(self, tensors: Tensors | None = None) -> dict[str, jax.Array]:
        if (model := self._classifier.model) is None:
            raise UserError("This query reads the norms' inputs, which a predict of your own hides. Give model=.")
        found = model.norm_inputs(map_named((tensors or {}).get, self.params), self.pixels[None])
        return {name: inputs[0] for name, inputs in found.items()}


class _Program(NamedTuple):
    summed: Callable[..., jax.Array]
    reads: set[str]
    zeros: PyTree  # shaped like a measure


class Queries:
    def __init__(self, forward: Forward) -> None:
        self.forward, self._compiled = forward, functools.cache(self._compile)

    def summed(
        self, query: Query, state: State, arrivals: Arrivals, seen_by: Callable[[Overlay], Seen], seed: int
    ) -> np.ndarray:
        """Over these images, in units of the clip norm. It is float64, so that a long round adds no rounding."""
        forward, (summed, reads, _) = self.forward, self._program(query, state.query)
        overlays = {"output": state.candidate, "kept_output": state.kept, "source_output": SOURCE}
        seen = {name: seen_by(overlay) for name, overlay in overlays.items() if name in reads}
        own: dict[str, Any] = {name: found.output for name, found in seen.items()}
        cached = next(iter(seen.values()), None)
        if "is_blank" in reads:
            cached = cached or seen_by(state.kept)
            own["is_blank"] = cached.is_blank
        if "pixels" in reads:
            own["pixels"] = arrivals.load().images
        if "key" in reads:
            own["key"] = arrivals.load().numbers
        models = {"params": state.candidate, "kept_params": state.kept}
        shared = {name: forward.params(overlay) for name, overlay in models.items() if name in reads}
        place = np.array([seed, state.at.steps, state.at.filled], np.uint32)
        weight = cached.weight if cached else arrivals.load().weight
        total = summed((state.query, shared, place, np.float32(query.clip_norm)), (own, weight))
        return np.asarray(total, np.float64) / query.clip_norm

    def zeros(self, query: Query) -> PyTree:
        return self._program(query, np.float32(0)).zeros

    def is_random(self, query: Query, state: PyTree) -> bool:
        return "key" in self._program(query, state).reads

    def shaped(self, query: Query, state: PyTree, values: np.ndarray) -> PyTree:
        leaves, structure = jax.tree.flatten(self._program(query, state).zeros)
        parts = np.split(np.float32(values), np.cumsum([leaf.size for leaf in leaves])[:-1])
        return jax.tree.unflatten(structure, map(np.reshape, parts, (leaf.shape for leaf in leaves)))

    def _program(self, query: Query, state: PyTree) -> _Program:
        leaves, structure = jax.tree.flatten(state)
        return self._compiled(query.measure, structure, tuple(map(jax.typeof, leaves)))

    def _compile(self, measure: Callable[..., PyTree], structure: Any, types: tuple[Any, ...]) -> _Program:
        classifier, reads = self.forward.classifier, set[str]()

        def everything(state: PyTree, params: PyTree, image: jax.Array) -> PyTree:
            output = output_of(classifier.predict, params, image)
            given: dict[str, Any] = dict.fromkeys(("output", "kept_output", "source_output"), output)
            given |= {"pixels": image, "is_blank": jnp.bool(False)}
            given |= {"params": params, "kept_params": params, "key": jax.random.key(0)}
            measured = measure(state, observation := _Observation(classifier, given))
            reads.update(observation.read)
            return measured

        state = structure.unflatten([jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in types])
        shapes = jax.eval_shape(everything, state, classifier.params, classifier.image)
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), shapes)
        nothing = np.zeros(sum(leaf.size for leaf in named_leaves(zeros).values()), np.float32)
        runs_the_model = bool(reads & {"params", "kept_params"})

        def summed(fixed: tuple[PyTree, ...], batch: tuple[dict[str, Any], jax.Array]) -> jax.Array:
            (state, shared, place, clip_norm), (own, weight) = fixed, batch

            def one(own: dict[str, Any]) -> jax.Array:
                measured = measure(state, _Observation(classifier, shared | own))
                return ravel_pytree(jax.tree.map(jnp.float32, measured))[0]

            def add(total: jax.Array, some: tuple[dict[str, Any], jax.Array]) -> tuple[jax.Array, None]:
                return total + weighted_clipped_sum(jax.vmap(one)(some[0]), clip_norm, some[1]).total, None

            inputs = (own | {"key": slot_keys(place[0], place[1], place[2], len(weight), own.get("key"))}, weight)
            size = self.forward.microbatch if runs_the_model else len(weight)
            return jax.lax.psum(scan_microbatches(add, nothing, inputs, size)[0], DATA_AXIS)

        return _Program(compile_sharded(summed, self.forward.mesh, (REPLICATED, BY_IMAGE), REPLICATED), reads, zeros)


def released(total: np.ndarray, slots: int, key: Any, multiplier: float) -> tuple[np.ndarray, float, np.ndarray]:
    """A sum of terms of norm 1 at most with its noise, the noise's standard deviation, and the next key."""
    if not multiplier:
        return total, 0.0, key
    # The sum is rounded to float32 twice on its way to the noise's grid, which adds this much to its sensitivity.
    multiplier *= 1 + slots * 2.0**-23
    size = _FEWEST_VALUES * 4 ** math.ceil(math.log(max(len(total) / _FEWEST_VALUES, 1), 4))
    noised, key = _add_noise(np.pad(np.float32(total), (0, max(0, size - len(total)))), key, np.float32(multiplier))
    return np.asarray(noised, np.float64)[: len(total)], multiplier, np.asarray(key)


@jax.jit
def _add_noise(total: jax.Array, key: jax.Array, multiplier: jax.Array) -> tuple[jax.Array, jax.Array]:
    state = noise.start_epoch(INDEPENDENT, key, total)
    noised, state = noise.add_noise(INDEPENDENT, None, state, total, jnp.float32(1), multiplier)
    return noised, state.key

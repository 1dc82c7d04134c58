"""A model as the steps see it: frozen parameters, and one flat vector θ of those that adapt."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.methods.inputs import Anatomy
from dptta_jax.output import Output
from dptta_jax.trees import PyTree, map_named, named_leaves

Predict = Callable[[PyTree, jax.Array], Output | jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """One flat θ means one norm, one draw of noise and one all-reduce a step, however many tensors adapt."""

    predict: Predict
    names: tuple[str, ...]  # of the adapted tensors, in θ's order
    source: np.ndarray  # θ before any adaptation
    shapes: tuple[tuple[int, ...], ...]
    anatomy: Anatomy

    @classmethod
    def of(cls, predict: Predict, params: PyTree, names: Sequence[str], anatomy: Anatomy | None = None) -> "Network":
        leaves = named_leaves(params)
        parts = [np.asarray(leaves[name], np.float32) for name in names]
        source = np.concatenate([np.zeros(0, np.float32), *parts], axis=None)
        return cls(predict, tuple(names), source, tuple(map(np.shape, parts)), anatomy or Anatomy())

    def tensors(self, theta: PyTree) -> dict[str, jax.Array]:
        """A θ on the host is split there, which compiles nothing."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes], dtype=int)
        parts = (np if isinstance(theta, np.ndarray) else jnp).split(theta, ends)[:-1]
        return {name: part.reshape(shape) for name, part, shape in zip(self.names, parts, self.shapes, strict=True)}

    def anatomy_of(self, params: PyTree, changed: dict[str, jax.Array]) -> Anatomy:
        return dataclasses.replace(self.anatomy, tensors=named_leaves(params) | changed)

    def output(self, params: PyTree, changed: dict[str, jax.Array], image: jax.Array) -> Output:
        return output_of(self.predict, map_named(changed.get, params), image)


def output_of(predict: Predict, params: PyTree, image: jax.Array) -> Output:
    """The model only ever sees a batch of one, so it cannot mix images, whatever it is."""
    answer = predict(params, image[None])
    both = answer if isinstance(answer, Output) else (answer, answer)
    return Output(*(part[0].astype(jnp.float32) for part in both))

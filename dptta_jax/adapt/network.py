"""A model as the steps see it: frozen parameters, and one flat vector θ of those that adapt."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.output import Output
from dptta_jax.trees import PyTree, map_named, named_leaves


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """One flat θ means one norm, one draw of noise and one all-reduce a step, however many tensors adapt."""

    predict: Callable[[PyTree, jax.Array], jax.Array]
    shapes: dict[str, tuple[int, ...]]  # of the adapted tensors, in θ's order
    source: np.ndarray  # θ before any adaptation

    @classmethod
    def of(cls, predict: Callable[[PyTree, jax.Array], jax.Array], params: PyTree, names: Sequence[str]) -> "Network":
        leaves = named_leaves(params)
        source = np.concatenate([np.asarray(leaves[name], np.float32).ravel() for name in names])
        return cls(predict, {name: np.shape(leaves[name]) for name in names}, source)

    def tensors(self, theta: PyTree) -> dict[str, PyTree]:
        """θ as named tensors, in NumPy or JAX as it came."""
        ends = np.cumsum([int(np.prod(shape)) for shape in self.shapes.values()])
        parts: PyTree = np.split(theta, ends[:-1]) if isinstance(theta, np.ndarray) else jnp.split(theta, ends[:-1])
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def merged(self, params: PyTree, theta: PyTree) -> PyTree:
        return map_named(self.tensors(theta).get, params)

    def logits(self, params: PyTree, theta: jax.Array, image: jax.Array) -> jax.Array:
        """The model only ever sees a batch of one, so it cannot mix images, whatever it is."""
        answer = self.predict(self.merged(params, theta), image[None])
        return (answer.logits if isinstance(answer, Output) else answer)[0].astype(jnp.float32)

"""NEO (2025): the head reads the features less their mean over the stream. It takes no gradient.

It assumes many classes, evenly mixed: on a stream of few, the mean is the classes themselves.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dptta_jax.errors import UserError
from dptta_jax.methods.inputs import Anatomy, Example, Public
from dptta_jax.methods.records import Method, Objective, Statistic

_CLIP = 2.0  # in lengths of a typical feature vector


class Centre(NamedTuple):
    mean: jax.Array
    length: jax.Array  # of the features of a public image
    steps: jax.Array


def neo(num_classes: int, min_rate: float = 0.01) -> Method:
    """The mean is over all steps so far, until a step's weight falls to `min_rate`."""

    def init(public: Public) -> Centre:
        if public.anatomy.head is None:
            raise UserError("neo moves the model's head, which a predict of your own hides. Give model= instead.")
        squares = public.mean(lambda model, image: jnp.square(model(image).features))
        return Centre(jnp.zeros_like(squares), jnp.sqrt(squares.sum()), jnp.float32(0))

    def measure(example: Example) -> jax.Array:
        return (example.output.features - example.released.mean) / example.released.length

    def update(centre: Centre, offset: jax.Array, noise: jax.Array) -> Centre:
        # Under heavy noise the first steps count for less: the mean itself has a length of about 1 at most.
        doubt = offset.size * noise**2
        rate = jnp.maximum(1 / (centre.steps + 1 + doubt), jnp.minimum(min_rate, 1 / (1 + doubt)))
        return Centre(centre.mean + rate * centre.length * offset, centre.length, centre.steps + 1)

    def fold(centre: Centre, anatomy: Anatomy) -> dict[str, jax.Array]:
        weight, bias = (anatomy.tensors[f"{anatomy.head}.{name}"] for name in ("weight", "bias"))
        return {f"{anatomy.head}.bias": bias - jnp.dot(weight, centre.mean, precision="highest")}

    return Method(Objective(statistic=Statistic(measure, _CLIP, 1.0, init, update, fold)))

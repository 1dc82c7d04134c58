"""One image's gradient, with the prediction from the same forward pass."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dptta_jax.methods.records import Objective, Selection
from dptta_jax.trees import PyTree

Forward = Callable[[jax.Array, jax.Array], jax.Array]  # (θ, image) -> logits


class Gradient(NamedTuple):
    value: jax.Array
    logits: jax.Array
    kept: jax.Array


def image_gradient(
    forward: Forward, objective: Objective, theta: jax.Array, image: jax.Array, key: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, tuple[PyTree, ...]]]:
    """The gradient, and beside it the logits and what the probe found."""

    def loss(theta: jax.Array) -> tuple[jax.Array, tuple[jax.Array, tuple[PyTree, ...]]]:
        logits = forward(theta, image)
        probed = _probe(forward, objective, theta, image, logits, key)
        return objective.loss(logits, *probed), (logits, probed)

    return jax.grad(loss, has_aux=True)(theta)


def filtered_gradient(
    forward: Forward,
    objective: Objective,
    selection: Selection,
    memory: PyTree,
    theta: jax.Array,
    image: jax.Array,
    key: jax.Array,
    real: jax.Array,
) -> Gradient:
    """The gradient if the image passes the filters, else zero. Every image costs the same, so this suits `vmap`."""
    value, (logits, probed) = image_gradient(forward, objective, theta, image, key)
    kept = real & selection.keep(memory, logits) & _passes(selection, probed)
    return _finite_or_dropped(value, logits, kept)


def lazy_filtered_gradient(
    forward: Forward,
    objective: Objective,
    selection: Selection,
    memory: PyTree,
    theta: jax.Array,
    image: jax.Array,
    key: jax.Array,
    real: jax.Array,
) -> Gradient:
    """As `filtered_gradient`, but a rejected image costs no probe and no backward pass. Not for use under `vmap`."""
    logits, backward = jax.vjp(lambda theta: forward(theta, image), theta)

    def rejected() -> tuple[jax.Array, jax.Array]:
        return jnp.zeros_like(theta), jnp.array(False)

    def probed_gradient() -> tuple[jax.Array, jax.Array]:
        probed = _probe(forward, objective, theta, image, logits, key)

        def accepted() -> tuple[jax.Array, jax.Array]:
            return backward(jax.grad(objective.loss)(logits, *probed))[0], jnp.array(True)

        return jax.lax.cond(_passes(selection, probed), accepted, rejected) if probed else accepted()

    value, kept = jax.lax.cond(real & selection.keep(memory, logits), probed_gradient, rejected)
    return _finite_or_dropped(value, logits, kept)


def _probe(
    forward: Forward, objective: Objective, theta: jax.Array, image: jax.Array, logits: jax.Array, key: jax.Array
) -> tuple[PyTree, ...]:
    if objective.probe is None:
        return ()
    theta, logits = jax.lax.stop_gradient((theta, logits))
    return (objective.probe(functools.partial(forward, theta), image, logits, key),)


def _passes(selection: Selection, probed: tuple[PyTree, ...]) -> jax.Array | bool:
    return selection.keep_probed(*probed) if probed else True


def _finite_or_dropped(value: jax.Array, logits: jax.Array, kept: jax.Array) -> Gradient:
    kept &= jnp.isfinite(value).all()
    return Gradient(jnp.where(kept, value, 0), logits, kept)

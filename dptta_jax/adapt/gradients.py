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
    loss: jax.Array  # NaN if the method rejects the image
    norm: jax.Array  # likewise


class Seen(NamedTuple):
    """What the forward pass found."""

    logits: jax.Array
    probed: tuple[PyTree, ...]
    loss: jax.Array


def image_gradient(
    forward: Forward, objective: Objective, theta: jax.Array, image: jax.Array, key: jax.Array
) -> tuple[jax.Array, Seen]:
    def loss(theta: jax.Array) -> tuple[jax.Array, Seen]:
        logits = forward(theta, image)
        probed = _probe(forward, objective, theta, image, logits, key)
        value = objective.loss(logits, *probed)
        return value, Seen(logits, probed, value)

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
    value, (logits, probed, loss) = image_gradient(forward, objective, theta, image, key)
    kept = real & selection.keep(memory, logits) & _passes(selection, probed)
    return _finite_or_dropped(value, logits, kept, loss)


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

    def rejected() -> Gradient:
        return _finite_or_dropped(jnp.zeros_like(theta), logits, jnp.array(False), jnp.float32(0))

    def probed_gradient() -> Gradient:
        probed = _probe(forward, objective, theta, image, logits, key)

        def accepted() -> Gradient:
            loss, slope = jax.value_and_grad(objective.loss)(logits, *probed)
            return _finite_or_dropped(backward(slope)[0], logits, jnp.array(True), loss)

        return jax.lax.cond(_passes(selection, probed), accepted, rejected) if probed else accepted()

    return jax.lax.cond(real & selection.keep(memory, logits), probed_gradient, rejected)


def within_limits(grads: Gradient, max_norm: jax.Array, max_loss: jax.Array) -> Gradient:
    """Drops the hard images of a batch, as the alternative to clipping them."""
    kept = grads.kept & ~(grads.norm > max_norm) & ~(grads.loss > max_loss)
    return grads._replace(value=jnp.where(kept[:, None], grads.value, 0), kept=kept)


def _probe(
    forward: Forward, objective: Objective, theta: jax.Array, image: jax.Array, logits: jax.Array, key: jax.Array
) -> tuple[PyTree, ...]:
    if objective.probe is None:
        return ()
    theta, logits = jax.lax.stop_gradient((theta, logits))
    return (objective.probe(functools.partial(forward, theta), image, logits, key),)


def _passes(selection: Selection, probed: tuple[PyTree, ...]) -> jax.Array | bool:
    return selection.keep_probed(*probed) if probed else True


def _finite_or_dropped(value: jax.Array, logits: jax.Array, kept: jax.Array, loss: jax.Array) -> Gradient:
    kept &= jnp.isfinite(value).all()
    measured = (jnp.where(kept, jnp.float32(number), jnp.nan) for number in (loss, jnp.linalg.norm(value)))
    return Gradient(jnp.where(kept, value, 0), logits, kept, *measured)

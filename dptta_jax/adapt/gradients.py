"""One image's gradient, with the prediction from the same forward pass."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dptta_jax.adapt.adaptation import Current
from dptta_jax.methods.records import Selection
from dptta_jax.output import Output
from dptta_jax.trees import PyTree


class Gradient(NamedTuple):
    value: jax.Array
    output: Output
    kept: jax.Array
    loss: jax.Array  # NaN if the method rejects the image
    norm: jax.Array  # likewise


class Seen(NamedTuple):
    """What the forward pass found."""

    output: Output
    probed: tuple[PyTree, ...]
    loss: jax.Array


def image_gradient(current: Current, theta: jax.Array, image: jax.Array, key: jax.Array) -> tuple[jax.Array, Seen]:
    objective = current.adaptation.objective

    def loss(theta: jax.Array) -> tuple[jax.Array, Seen]:
        output = current.forward(theta, image)
        probed = _probe(current, theta, image, output.logits, key)
        if objective.example_loss:
            value = objective.example_loss(current.example(theta, image, key, output))
        else:
            value = objective.loss(output.logits, *probed) if objective.loss else jnp.float32(0)
        return value, Seen(output, probed, value)

    gradient, seen = jax.grad(loss, has_aux=True)(theta)
    return current.rescaled(gradient, seen.output.logits), seen


def filtered_gradient(
    current: Current,
    selection: Selection,
    memory: PyTree,
    theta: jax.Array,
    image: jax.Array,
    key: jax.Array,
    real: jax.Array,
) -> Gradient:
    """The gradient if the image passes the filters, else zero. Every image costs the same, so this suits `vmap`."""
    value, (output, probed, loss) = image_gradient(current, theta, image, key)
    kept = real & selection.keep(memory, output.logits) & _passes(selection, probed)
    return _finite_or_dropped(value, output, kept, loss)


def lazy_filtered_gradient(
    current: Current,
    selection: Selection,
    memory: PyTree,
    theta: jax.Array,
    image: jax.Array,
    key: jax.Array,
    real: jax.Array,
) -> Gradient:
    """As `filtered_gradient`, but a rejected image costs no probe and no backward pass.

    It is for a `loss` on the logits, and not for use under `vmap`.
    """
    loss_of = current.adaptation.objective.loss
    assert loss_of is not None
    logits, backward, features = jax.vjp(lambda theta: current.forward(theta, image)[:2], theta, has_aux=True)
    output = Output(logits, features)

    def rejected() -> Gradient:
        return _finite_or_dropped(jnp.zeros_like(theta), output, jnp.array(False), jnp.float32(0))

    def probed_gradient() -> Gradient:
        probed = _probe(current, theta, image, logits, key)

        def accepted() -> Gradient:
            loss, slope = jax.value_and_grad(loss_of)(logits, *probed)
            return _finite_or_dropped(current.rescaled(backward(slope)[0], logits), output, jnp.array(True), loss)

        return jax.lax.cond(_passes(selection, probed), accepted, rejected) if probed else accepted()

    return jax.lax.cond(real & selection.keep(memory, logits), probed_gradient, rejected)


def within_limits(grads: Gradient, max_norm: jax.Array, max_loss: jax.Array) -> Gradient:
    """Drops the hard images of a batch, as the alternative to clipping them."""
    kept = grads.kept & ~(grads.norm > max_norm) & ~(grads.loss > max_loss)
    return grads._replace(value=jnp.where(kept[:, None], grads.value, 0), kept=kept)


def _probe(
    current: Current, theta: jax.Array, image: jax.Array, logits: jax.Array, key: jax.Array
) -> tuple[PyTree, ...]:
    if (probe := current.adaptation.objective.probe) is None:
        return ()
    theta, logits = jax.lax.stop_gradient((theta, logits))
    return (probe(lambda view: current.forward(theta, view).logits, image, logits, key),)


def _passes(selection: Selection, probed: tuple[PyTree, ...]) -> jax.Array | bool:
    return selection.keep_probed(*probed) if probed else True


def _finite_or_dropped(value: jax.Array, output: Output, kept: jax.Array, loss: jax.Array) -> Gradient:
    kept &= jnp.isfinite(value).all()
    measured = (jnp.where(kept, jnp.float32(number), jnp.nan) for number in (loss, jnp.linalg.norm(value)))
    return Gradient(jnp.where(kept, value, 0), output, kept, *measured)

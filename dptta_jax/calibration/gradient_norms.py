"""What the step-size rule needs to know of a model and a method. It reads a few public or synthetic images."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.adapt.adaptation import Current
from dptta_jax.adapt.gradients import image_gradient
from dptta_jax.adapt.network import Network
from dptta_jax.calibration.public import Batches, in_batches, joined, prepare, public_view
from dptta_jax.devices.mesh import REPLICATED, mesh_for, place
from dptta_jax.devices.programs import compile_predict, put_batch
from dptta_jax.errors import UserError
from dptta_jax.methods.entropies import margin
from dptta_jax.methods.inputs import FEW
from dptta_jax.methods.records import Objective
from dptta_jax.trees import PyTree


class GradientNorms(NamedTuple):
    """Mean lengths of gradients in θ, at the source model."""

    margin_scale: float  # the margin's. Noise of ν in each value moves the margin by ν times this
    gradient_norm: float  # the method's loss's
    size: int  # of θ


def gradient_norms(
    network: Network, objective: Objective, params: PyTree, image: jax.ShapeDtypeStruct, public: Batches | None
) -> GradientNorms:
    mesh = mesh_for([1], 1, jax.local_devices()[:1])
    params = place(params, mesh, REPLICATED)
    images = public_view(network, params, image, public, 1, mesh).first(FEW)
    # Only what the loss can read is prepared.
    unread: dict[str, Any] = {} if objective.example_loss else {"prepare": None, "statistic": None, "guard": False}
    objective = dataclasses.replace(objective, **unread)
    view = public_view(network, params, image, in_batches(images, FEW) if public else None, 1, mesh)
    adaptation = joined(network, objective, prepare(objective, view, network, params, image), params, image)

    def norms(params: PyTree, image: jax.Array) -> jax.Array:
        current = Current(adaptation, params, adaptation.start())
        theta, key = current.learner.theta, jax.random.key(jnp.uint32(image.sum()))
        steepness = jax.grad(lambda theta: margin(current.forward(theta, image).logits))(theta)
        return jnp.linalg.norm(jnp.stack([steepness, image_gradient(current, theta, image, key)[0]]), axis=1)

    batch = put_batch(images, np.ones(len(images), bool), mesh)
    found = np.asarray(compile_predict(norms, 1, mesh)(params, batch.images))
    found = found[np.isfinite(found).all(1)]
    if not found[:, 0].any():
        raise UserError("learning_rate=auto finds no effect of the adapted tensors on the logits. Set a number.")
    margin_scale, gradient_norm = map(float, found.mean(0))
    # A loss against a teacher is flat at the source. Later its gradient is of the order of the margin's.
    return GradientNorms(
        margin_scale, gradient_norm if gradient_norm > 1e-4 * margin_scale else margin_scale / 4, len(network.source)
    )

"""Tries a user's own method on synthetic images, so that a fault shows before any budget is spent.

The model is a stand-in with the real one's tensors and shapes. It compiles in a moment, and its answers run from
unsure to very sure, so that a method with a threshold is not taken for one that never learns.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.adapt.adaptation import Adaptation, Current
from dptta_jax.adapt.gradients import image_gradient
from dptta_jax.adapt.network import Network
from dptta_jax.adapt.state import Hyper
from dptta_jax.calibration.public import joined, prepare, public_view, synthetic_images
from dptta_jax.devices.mesh import mesh_for
from dptta_jax.errors import UserError, first_line
from dptta_jax.methods.records import Objective
from dptta_jax.output import Output
from dptta_jax.trees import PyTree, named_leaves

_IMAGES = 48


def on_stand_in(network: Network, objective: Objective, params: PyTree, image: jax.ShapeDtypeStruct) -> Adaptation:
    """The objective on the stand-in. What it prepares has the right shapes, and meaningless values."""
    shapes = jax.eval_shape(lambda params, image: network.output(params, {}, image), params, image)
    stand_in = dataclasses.replace(network, predict=functools.partial(_stand_in, network.names, shapes))
    public = public_view(stand_in, params, image, None, _IMAGES, mesh_for([1], 1, jax.local_devices()[:1]))
    return joined(stand_in, objective, prepare(objective, public, stand_in, params, image), params, image)


def check_objective(network: Network, objective: Objective, params: PyTree, image: jax.ShapeDtypeStruct) -> None:
    def gradients(adaptation: Adaptation, params: PyTree, images: jax.Array) -> jax.Array:
        # After a step, since a loss against a teacher or a statistic may rightly be flat before the first.
        means, noises = jax.tree.map(lambda zero: zero + 0.1, list(adaptation.measures)), [jnp.float32(0)]
        learner = adaptation.start()
        moved = adaptation.advance(learner, Hyper(0.0, 1.0, 0.0, 0), learner.last_update, means, noises * len(means))
        current, keys = Current(adaptation, params, moved), jax.random.split(jax.random.key(0), len(images))
        return jax.vmap(functools.partial(image_gradient, current, moved.theta + 0.1))(images, keys)[0]

    try:
        adaptation = on_stand_in(network, objective, params, image)
        found = np.asarray(jax.jit(functools.partial(gradients, adaptation))(params, synthetic_images(image, _IMAGES)))
    except UserError:
        raise
    except Exception as error:  # it is the user's own code
        mend = " Its loss must give a scalar for one image." * ("scalar-output" in str(error))
        raise UserError(f"The method fails on a synthetic image: {first_line(error)}{mend}") from error
    if objective.learns and not found[np.isfinite(found).all(1)].any():
        raise UserError(
            "The method's gradient is zero or not finite on every synthetic image, so it would learn noise alone. "
            "No gradient passes an argmax, a probe or a teacher: for a second view, use example_loss and example.model."
        )


def _stand_in(names: tuple[str, ...], shapes: Output, params: PyTree, images: jax.Array) -> Output:
    leaves, pixels = named_leaves(params), images.astype(jnp.float32).ravel()
    lever = sum(jnp.mean(leaves[name], dtype=jnp.float32) for name in names) / len(names)
    # The first changes little under a mild augmentation, and the second under none.
    overall, detail = pixels.mean() / 4, (pixels * np.cos(np.arange(len(pixels)) ** 2.0)).mean()

    def answer(like: jax.Array) -> jax.Array:
        phases = np.random.default_rng(0).uniform(0, 2 * np.pi, (2, *like.shape)).astype(np.float32)
        peak = jnp.zeros(like.size).at[jnp.int32(overall) % like.size].set(2).reshape(like.shape)
        return (jnp.exp(2.5 * jnp.sin(overall)) * (peak + jnp.sin(phases[0] + detail) * jnp.sin(phases[1] + lever)))[
            None
        ]

    return Output(*map(answer, shapes))

"""The two games of an audit: the worst gradients that any model could give, and real images through the real model."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.adapt.network import Network
from dptta_jax.auditing.game import BATCH_SIZE, Game, player
from dptta_jax.data.loader import load_batches
from dptta_jax.experiment.plan import Trial
from dptta_jax.experiment.recipe import Recipe
from dptta_jax.experiment.task import build_method
from dptta_jax.methods.eata import Anchor
from dptta_jax.methods.records import Method
from dptta_jax.trees import PyTree

_CLASSES = 10
_MARGIN = 4.5  # confident enough for every method's filter, and not so confident that SAR calls it a collapse
_CANDIDATES = 128


def worst_case_game(recipe: Recipe) -> Game:
    """A made-up model whose two canaries have opposite gradients far above C, and whose other images have none."""
    pattern = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (8, 8, 1))
    strength = 1e4 * (recipe.settings["clip_norm"] or 1.0)

    def predict(params: PyTree, images: jax.Array) -> jax.Array:
        match = (images * pattern).mean((1, 2, 3))  # ±1 for a canary; less once DeYO has destroyed its shape
        lever = params["first"].sum() - params["second"].sum()
        # Zero in value, and steep. It is on another class than the margin, since COME ignores the logits' length.
        slope = strength * match * (lever - jax.lax.stop_gradient(lever))
        return jnp.zeros((len(images), _CLASSES)).at[:, 0].set(_MARGIN * match**8).at[:, 1].set(slope)

    params = {"first": jnp.zeros(2), "second": jnp.zeros(2)}
    network = Network.of(predict, params, list(params))
    background = np.zeros((6, BATCH_SIZE, *pattern.shape), np.float32)
    return Game(network, params, _method(recipe, network, _CLASSES), np.stack([pattern, -pattern]), background, 4)


def image_game(trial: Trial) -> Game:
    """Of the stream's first images, the two whose noise-free updates are furthest apart."""
    task, recipe = trial.task, trial.recipe
    batches = load_batches(trial.stream, task.model.layout.inputs, trial.settings["data.preprocess"])
    readable = (image for images, real in batches for image in images[real])
    images = np.stack(list(itertools.islice(readable, _CANDIDATES)))
    background = np.resize(images, (2, BATCH_SIZE, *images.shape[1:]))
    network = task.network(build_method(recipe, task.num_classes))
    method = _method(recipe, network, task.num_classes)
    scouting = Game(network, task.model.params, method, images, background[:1], 1)
    play = player(scouting, recipe, runs=1)
    updates = np.concatenate([play(image, recipe.hyper._replace(noise_multiplier=0)) for image in images])
    distances = np.array([np.linalg.norm(updates - update, axis=1) for update in updates])
    first, second = np.unravel_index(distances.argmax(), distances.shape)
    view = (updates[first] - updates[second])[:, None]
    return dataclasses.replace(scouting, canaries=images[[first, second]], background=background, epoch=2, view=view)


def _method(recipe: Recipe, network: Network, num_classes: int) -> Method:
    """EATA's penalty is public, so an attacker can subtract it. A Fisher of zero stands for that."""
    source = network.tensors(network.source)
    return build_method(recipe, num_classes, Anchor(source, jax.tree.map(np.zeros_like, source)))

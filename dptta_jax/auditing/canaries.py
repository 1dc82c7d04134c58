"""The two games of an audit: the worst gradients that any model could give, and real images through the real model."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.auditing.game import BATCH_SIZE, Game, player
from dptta_jax.build import batches_of
from dptta_jax.classifier import Classifier
from dptta_jax.config.recipe import ResolvedRecipe
from dptta_jax.methods.inputs import Anatomy, Example
from dptta_jax.methods.records import Method, Statistic
from dptta_jax.output import Output
from dptta_jax.running.trial import Trial
from dptta_jax.trees import PyTree

_ODDS = 10.0  # confident enough for every method's filter, and not so confident that SAR calls it a collapse
_CANDIDATES = 128
_GREY = 127.5
_PATTERN = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (8, 8, 3))


def worst_case_game(recipe: ResolvedRecipe, classes: int) -> Game:
    """A stand-in model whose two canaries have opposite gradients and statistics, far above their clip norms."""
    strength, margin = 1e4 * (recipe.config.clip_norm or 1.0), math.log(_ODDS * (classes - 1))

    def predict(params: PyTree, images: jax.Array) -> Output:
        match = jax.vmap(_match)(images)
        lever = params["first"].sum() - params["second"].sum()
        # Zero in value, and steep. It is on another class than the margin, since COME ignores the logits' length.
        slope = strength * match * (lever - jax.lax.stop_gradient(lever))
        logits = jnp.zeros((len(images), classes)).at[:, 0].set(margin * match**8).at[:, 1].set(slope)
        return Output(logits, jnp.stack([match, jnp.ones_like(match)], axis=1))

    # The stem and the head are there for a statistic to fold into. The model does not read them.
    params: PyTree = {"first": jnp.zeros(2), "second": jnp.zeros(2), "stem": jnp.ones((2, 3, 4, 4))}
    params["head"] = {"weight": jnp.ones((classes, 2)), "bias": jnp.zeros(classes)}
    image, anatomy = (
        jax.ShapeDtypeStruct(_PATTERN.shape, np.float32),
        Anatomy({}, "stem", "head", (0.5,) * 3, (0.5,) * 3),
    )
    background = np.full((6, BATCH_SIZE, *_PATTERN.shape), _GREY, np.float32)
    canaries = _GREY * (1 + np.stack([_PATTERN, -_PATTERN]))
    method = _at_its_worst(_method_of(recipe))
    return Game(Classifier(predict, params, image, classes, anatomy), method, canaries, background, 4)


def image_game(trial: Trial) -> Game:
    """Of the stream's first images, the two whose noise-free updates are furthest apart."""
    classifier, recipe, data = trial.classifier, trial.recipe, trial.config.data
    readable = (image for images, real in batches_of(trial.stream, trial.model, data)() for image in images[real])
    images = np.stack(list(itertools.islice(readable, _CANDIDATES)))
    background = np.resize(images, (2, BATCH_SIZE, *images.shape[1:]))
    scouting = Game(classifier, _method_of(recipe), images, background[:1], 1, None, trial.public_batches)
    play = player(scouting, recipe, runs=1)
    updates = np.concatenate([play(image, recipe.hyper._replace(noise_multiplier=0)) for image in images])
    distances = np.array([np.linalg.norm(updates - update, axis=1) for update in updates])
    first, second = np.unravel_index(distances.argmax(), distances.shape)
    view = (updates[first] - updates[second])[:, None]
    return dataclasses.replace(scouting, canaries=images[[first, second]], background=background, epoch=2, view=view)


def _method_of(recipe: ResolvedRecipe) -> Method:
    assert recipe.method is not None
    return recipe.method


def _match(image: jax.Array) -> jax.Array:
    """±1 for a canary, and 0 for the background; less than 1 once an augmentation has damaged it."""
    return ((image / _GREY - 1) * _PATTERN).mean()


def _at_its_worst(method: Method) -> Method:
    """Each statistic measures the canary's sign. A penalty is public, so an attacker can subtract it."""

    def steep(statistic: Statistic) -> Statistic:
        def measure(example: Example) -> PyTree:
            value = 1e4 * statistic.clip_norm * _match(example.image)
            return jax.tree.map(lambda leaf: jnp.full(jnp.shape(leaf), value), statistic.measure(example))

        return dataclasses.replace(statistic, measure=measure)

    objective = method.objective
    statistics: dict[str, Any] = {
        "statistic": objective.statistic and steep(objective.statistic),
        "parts": tuple(map(steep, objective.parts)),
    }
    return dataclasses.replace(
        method, objective=dataclasses.replace(objective, penalty=None, tensors="first,second", **statistics)
    )

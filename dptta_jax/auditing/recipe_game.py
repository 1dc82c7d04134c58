"""The game for a whole recipe: the product's engine goes through all its rounds, on a folder with one canary in it.

Each phase keeps its rounds, share and images, and does the worst that it could: the canary's term is far above the
clip norm, on the first of many values. The other values hold noise alone, so each stands for one run of the game.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dptta_jax import build
from dptta_jax.auditing.game import BATCH_SIZE
from dptta_jax.classifier import Classifier
from dptta_jax.config.recipe import ResolvedRecipe
from dptta_jax.devices.mesh import REPLICATED, mesh_for, place
from dptta_jax.devices.programs import put_batch
from dptta_jax.engine.engine import Engine
from dptta_jax.engine.gradient import GradientPrograms
from dptta_jax.engine.schedule import schedule
from dptta_jax.engine.state import Arrivals
from dptta_jax.methods.phases import Phase, Query, Recipe
from dptta_jax.methods.records import Method, Objective
from dptta_jax.trees import PyTree

_BATCHES = 6  # of the folder; online, those that are watched
_STEEP = 1e4


def play_recipe(recipe: ResolvedRecipe, images: int, runs: int) -> list[np.ndarray]:
    """For each of the two canaries, all that is released: [runs, releases]. `images` is the real folder's count."""
    seen: list[np.ndarray] = []
    first = (np.arange(runs + 1) == 0).astype(np.float32)

    def measure(state: PyTree, observation: Any) -> jax.Array:
        return _STEEP * observation.image[0] * first

    def update(state: PyTree, release: Any, context: Any) -> PyTree:
        seen.append(release.mean)
        return state

    def predict(params: PyTree, images: jax.Array) -> jax.Array:
        return _STEEP * images * params["theta"][0] * jnp.array([1.0, 0.0])

    def worst(phase: Phase) -> Phase:
        part = phase.images and math.ceil(_BATCHES * min(phase.images / images, 1)) * BATCH_SIZE
        work = Query(measure, update, lambda context: ()) if isinstance(phase.work, Query) else descent
        return dataclasses.replace(phase, work=work, images=part, when=None, afresh=())

    descent = Method(Objective(lambda logits: logits[0], optimizer=optax.identity(), tensors="theta"))
    phases, folder = Recipe(list(map(worst, recipe.phases))), _BATCHES if recipe.config.predictions == "final" else None
    classifier = Classifier(predict, {"theta": 0 * first}, jax.ShapeDtypeStruct((1,), np.float32), 2)
    config = recipe.config.updated({"batch_size": BATCH_SIZE, "microbatch": BATCH_SIZE, "backward_tokens": None})
    mesh, rounds = mesh_for([1], BATCH_SIZE, jax.devices()[:1]), schedule(phases, BATCH_SIZE, folder)
    params, gradient = place(classifier.params, mesh, REPLICATED), None
    for phase, own in zip(phases.phases, rounds, strict=True):
        if phase.work is descent:
            built = build.build_step(classifier, config, descent, mesh, params, steps=folder and own[0].length)
            gradient = GradientPrograms(built, mesh)
    queries, hyper = build.build_queries(classifier, config, mesh, params), recipe.hyper
    hyper = hyper._replace(learning_rate=1.0, clip_norm=hyper.clip_norm or 1.0)
    # The canary is in the batch that is read the most.
    reads = np.bincount([batch for own in rounds for one in own for batch in one.batches], minlength=1)

    def play(canary: float, sigma: float) -> np.ndarray:
        engine = Engine(phases, hyper._replace(noise_multiplier=sigma), queries, gradient, lambda: first, folder)
        state = engine.start(recipe.noise_key())
        seen.clear()
        while (now := engine.round_of(state)) and (folder or state.at.steps < _BATCHES):
            number, is_a_step = now.batches[state.at.batch] if folder else state.at.steps, not engine.query_of(state)
            pixels = np.zeros((BATCH_SIZE, 1), np.float32)
            pixels[0] = canary * (number == reads.argmax())
            batch = put_batch(pixels, np.ones(BATCH_SIZE), mesh)
            state = engine.close_batch(engine.gather(state, Arrivals(BATCH_SIZE, lambda: batch), answer=False)[0])  # noqa: B023
            if is_a_step:
                seen.append(np.asarray(state.gradient.learner.theta))
        return np.array(seen, np.float64).T

    return [play(canary, 0.0)[0] + play(canary, hyper.noise_multiplier)[1:] for canary in (1.0, -1.0)]

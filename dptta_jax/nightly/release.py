"""Learns from the waiting pictures as a run does from a folder, but from where the last release left the model."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np

from dptta_jax import build
from dptta_jax.config.recipe import ResolvedRecipe
from dptta_jax.config.resolve import Setup, resolve
from dptta_jax.config.schema import Config
from dptta_jax.data.catalog import Domain
from dptta_jax.data.order import arrange
from dptta_jax.data.visits import Visit
from dptta_jax.devices.mesh import BY_IMAGE, DATA_AXIS, place, round_up
from dptta_jax.devices.programs import Batch
from dptta_jax.engine.engine import Engine
from dptta_jax.engine.gradient import GradientPrograms
from dptta_jax.engine.queries import Queries
from dptta_jax.engine.state import SOURCE, Arrivals, Overlay, State
from dptta_jax.running.loop import progress_bar
from dptta_jax.serving.ledger import digest


def recipe_for(count: int, given: Config, setup: Setup, lasting: ResolvedRecipe, like: Domain) -> ResolvedRecipe:
    """As for a folder of `count` images. It is told nothing else of them. `lasting` is the state's own recipe."""
    numbers = np.arange(count)
    folder = dataclasses.replace(like, files=list(map(str, numbers)), origins=numbers, ids=None, photos=None)
    stream = arrange([Visit("", folder)], given.batch_size, shuffle=False)
    given = given.updated({"noise_multiplier": lasting.config.noise_multiplier})
    began = {"recipe_version": lasting.version, "choice": {"fields": ()}, "public_data": None}
    recipe = resolve(given, dataclasses.replace(setup, stream=stream), began)
    return lasting if recipe.is_one_pass and lasting.is_one_pass else recipe  # whose step size suits an endless stream


def engine_for(recipe: ResolvedRecipe, count: int, setup: Setup, online: Engine) -> Engine:
    """It shares the `online` engine's copy of the model on the devices."""
    config, forward, public = recipe.config, online.forward, setup.public(recipe.config)
    gradient = online.gradient if recipe is online.recipe else None
    if recipe.method and not gradient:
        given = (setup.classifier, config, recipe.method, forward.mesh, forward.params(SOURCE))
        gradient = GradientPrograms(build.build_step(*given, public=public, steps=recipe.horizon), forward.mesh)
    return build.build_engine(recipe, Queries(forward), gradient, public, math.ceil(count / config.batch_size))


def learn(
    engine: Engine, key: np.ndarray, model: Overlay, pictures: Sequence[np.ndarray], count: int, is_private: bool
) -> State:
    """`count` is public or noised, and is all that the steps and the divisors follow.

    A picture's own hash gives it its batch and its random key. So one picture more or fewer changes nothing for any
    other, and a batch has `batch_size` of them only on average.
    """
    forward, size = engine.forward, engine.forward.batch_size
    hashes = np.frombuffer(b"".join(digest(picture)[:8] for picture in pictures), np.uint32).reshape(-1, 2)
    batch_of = (hashes[:, 0] % count if is_private else np.arange(len(pictures))) // size
    width = round_up(min(size, forward.mesh.size * forward.microbatch) if is_private else size, forward.mesh, DATA_AXIS)

    def load(some: np.ndarray) -> Batch:
        images, numbers = np.zeros((width, *forward.classifier.image.shape), np.uint8), np.zeros(width, np.uint32)
        for slot, one in enumerate(some):
            images[slot], numbers[slot] = pictures[one], hashes[one, 1]
        return place(Batch(images, np.float32(np.arange(width) < len(some)), numbers), forward.mesh, BY_IMAGE)

    def parts(batch: int) -> list[Arrivals]:
        own = np.flatnonzero(batch_of == batch)
        split = np.split(own, range(width, len(own), width))  # an empty batch has one part too
        return [Arrivals(0, functools.partial(load, some), next(places)) for some in split]

    places = itertools.count()
    batches, state = [parts(batch) for batch in range(math.ceil(count / size))], engine.start(key, model)
    forward.cache_for(object())
    with progress_bar(None, desc="learning", unit="batch") as bar:
        while now := engine.round_of(state):
            batch = now.batches[state.at.batch]
            for arrivals in batches[batch]:
                state = engine.gather(state, arrivals, answer=False)[0]
            slots = 0 if state.total is None else min(size, count - batch * size)
            state = engine.close_batch(state._replace(pending=state.pending + slots))
            jax.block_until_ready(state.gradient)  # or batches would pile up on the devices
            bar.update()
    return state

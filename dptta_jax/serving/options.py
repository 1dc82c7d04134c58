"""From an `Adapter`'s keyword arguments to its recipe."""

import dataclasses
import functools
import glob
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dptta_jax import build
from dptta_jax.calibration.public import Batches, in_batches
from dptta_jax.config.method import Own
from dptta_jax.config.recipe import ResolvedRecipe
from dptta_jax.config.resolve import Setup, resolve
from dptta_jax.config.schema import Config
from dptta_jax.errors import UserError, listed, suggestion
from dptta_jax.methods.phases import Recipe
from dptta_jax.methods.records import Method
from dptta_jax.methods.registry import METHODS, declared, name_of, own_settings
from dptta_jax.models.hub import DEMO_MODEL
from dptta_jax.privacy.statement import IN_ALL_COPIES
from dptta_jax.serving.source_models import SourceModel

Adapts = Callable[[str], bool] | str | Sequence[str]

_SHARED = (
    "mode", "epsilon", "delta", "noise_multiplier", "noise", "noise_seed", "max_appearances", "learning_rate",
    "clip_norm", "pull", "equaliser", "presets", "public_data", "batch_size", "seed", "dtype", "image_size",
    "microbatch", "backward_tokens", "architecture", "class_mix",
)  # fmt: skip
_OF_INPUT = {f"input_{name}": f"input.{name}" for name in ("mean", "std", "resize")}
_OF_DATA = ("preprocess", "classes", "class_names", "white_level")


def adapter_config(model: Any, method: str | Method | Recipe, options: dict[str, Any]) -> Config:
    """`model` is None for a user's own `predict`."""
    if not isinstance(method, str | Method | Recipe):
        raise UserError("method must be a name such as 'tent', Method(Objective(loss)), or a Recipe.")
    name, own = (method, own_settings(method)) if isinstance(method, str) else (name_of(method), {})
    fields = {name: name for name in _SHARED} | {name: f"data.{name}" for name in _OF_DATA} | _OF_INPUT
    fields |= {name: f"method.{name}" for name in (*own, "fisher_data")}
    if unknown := [name for name in options if name not in fields]:
        raise UserError(f"An Adapter with this method has no option {unknown[0]}. {suggestion(unknown[0], fields)}")
    fixed = {"model": model, "method.name": name, "data.source": "demo" if model == DEMO_MODEL else "calls"}
    given = (declared(method)[1] if isinstance(method, str) else {}) | options
    config = Config().updated({fields[name]: value for name, value in given.items()} | fixed)
    if config.mode == "dp" and config.delta * config.batch_size >= 1:
        raise UserError(
            f"delta={config.delta:g} protects nothing on even one batch of {config.batch_size} images. "
            "Leave it unset, or keep it well below 1 / the count of images that will ever arrive."
        )
    if (names := config.data.class_names) and os.path.isfile(os.path.expanduser(names)):
        config = config.updated({"data.class_names": Path(names).expanduser().absolute()})
    if model is None:
        of_checkpoints = ("dtype", "image_size", "backward_tokens", "architecture", *_OF_INPUT, *_OF_DATA)
        if unused := [name for name in of_checkpoints if name in options]:
            raise UserError(f"{unused[0]} applies to model=. With your own predict, do that inside it.")
    elif model != DEMO_MODEL and Path(model).expanduser().exists():
        return config.updated({"model": Path(model).expanduser().absolute()})  # so that it restores from any folder
    return config


def with_adapts(config: Config, adapts: Adapts | None, names: Sequence[str]) -> Config:
    """A function is asked about each of `names`, and recorded as the list of those that it accepts."""
    if callable(adapts):
        if not (accepted := [name for name in names if adapts(name)]):
            raise UserError(f"adapts accepts none of the parameters. It is given their names: {listed(names)}.")
        adapts = [glob.escape(name).replace(",", "?") for name in accepted]
    return config.updated({"adapts": adapts})


def setup_for(source: SourceModel, image: Any, own: Own, public: np.ndarray | None = None) -> Setup:
    """`image` is the shape and type of one, if any has been seen. `public` are images that were given in the call."""
    classifier = source.classifier(image)

    @functools.cache
    def batches(config: Config) -> Batches | None:
        if not config.public_data:
            return None
        if public is not None:
            return in_batches(public[: build.PUBLIC_IMAGES], config.batch_size)
        if classifier.model is None:
            raise UserError("With your own predict, give public_data as an array of images, not a name.")
        stream = build.public_stream(config.public_data, classifier.model, config.batch_size, config.data)
        return build.batches_of(stream, classifier.model, config.data)

    return Setup(classifier, None, own, batches, source.index)


def adapter_recipe(config: Config, setup: Setup) -> ResolvedRecipe:
    recipe = resolve(config, setup)
    if setup.classifier.image and recipe.config.method.name not in METHODS:
        build.check_queries(setup.classifier, recipe)
    config = recipe.config.updated({"max_appearances": config.max_appearances})  # `ids=` reads it in every mode
    privacy = recipe.privacy and recipe.privacy | {"adjacency": recipe.privacy["adjacency"] + IN_ALL_COPIES}
    return dataclasses.replace(recipe, config=config, privacy=privacy)

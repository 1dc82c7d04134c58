"""From an `Adapter`'s keyword arguments to its recipe."""

import dataclasses
import glob
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dptta_jax.config.recipe import Recipe, Survey, make_recipe
from dptta_jax.config.schema import Config
from dptta_jax.errors import UserError, listed, suggestion
from dptta_jax.methods import auto
from dptta_jax.methods.records import Method
from dptta_jax.methods.registry import name_of, own_settings
from dptta_jax.models.hub import DEMO_MODEL

Adapts = Callable[[str], bool] | str | Sequence[str]

_SHARED = (
    "mode", "epsilon", "delta", "noise_multiplier", "noise", "noise_seed", "max_appearances", "learning_rate",
    "clip_norm", "pull", "equaliser", "presets", "public_data", "batch_size", "seed", "dtype", "image_size",
    "microbatch", "backward_tokens",
)  # fmt: skip
_OF_DATA = ("preprocess", "classes", "class_names", "white_level")


def adapter_config(model: Any, method: str | Method, options: dict[str, Any]) -> Config:
    """`model` is None for a user's own `predict`."""
    if not isinstance(method, str | Method):
        raise UserError("method must be a name such as 'tent', or Method(Objective(loss)).")
    name, own = (method, own_settings(method)) if isinstance(method, str) else (name_of(method), {})
    fields = {name: name for name in _SHARED} | {name: f"data.{name}" for name in _OF_DATA}
    fields |= {name: f"method.{name}" for name in (*own, "fisher_data")}
    if unknown := [name for name in options if name not in fields]:
        raise UserError(f"An Adapter with this method has no option {unknown[0]}. {suggestion(unknown[0], fields)}")
    fixed = {"model": model, "method.name": name, "data.source": "demo" if model == DEMO_MODEL else "calls"}
    given = (auto.FIELDS if method == "auto" else {}) | options
    config = Config().updated({fields[name]: value for name, value in given.items()} | fixed)
    if config.mode == "dp" and config.delta * config.batch_size >= 1:
        raise UserError(
            f"delta={config.delta:g} protects nothing on even one batch of {config.batch_size} images. "
            "Leave it unset, or keep it well below 1 / the count of images that will ever arrive."
        )
    if (names := config.data.class_names) and os.path.isfile(os.path.expanduser(names)):
        config = config.updated({"data.class_names": Path(names).expanduser().absolute()})
    if model is None:
        _check_own_model(config, options)
    elif model != DEMO_MODEL and Path(model).expanduser().is_dir():
        return config.updated({"model": Path(model).expanduser().absolute()})  # so that it restores from any folder
    return config


def with_adapts(config: Config, adapts: Adapts | None, names: Sequence[str]) -> Config:
    """A function is asked about each of `names`, and recorded as the list of those that it accepts."""
    if callable(adapts):
        if not (accepted := [name for name in names if adapts(name)]):
            raise UserError(f"adapts accepts none of the parameters. It is given their names: {listed(names)}.")
        adapts = [glob.escape(name).replace(",", "?") for name in accepted]
    return config.updated({"adapts": adapts})


def adapter_recipe(config: Config, num_classes: int, own: Method | None, survey: Survey) -> Recipe:
    recipe = make_recipe(config, num_classes, own=own, survey=survey)
    # In every mode, `ids=` reads the first, and a user's own `predict` needs the second.
    kept = config.model_dump(include={"max_appearances", "adapts"})
    return dataclasses.replace(recipe, config=recipe.config.updated(kept))


def _check_own_model(config: Config, options: dict[str, Any]) -> None:
    if unused := [name for name in ("dtype", "image_size", "backward_tokens", *_OF_DATA) if name in options]:
        raise UserError(f"{unused[0]} applies to model=. With your own predict, do that inside it.")
    needed = {"source": [], "plain": ["learning_rate"]}.get(config.mode, ["learning_rate", "clip_norm"])
    is_automatic = "auto" in (config.method.name, config.learning_rate)
    if not (config.presets or is_automatic) and any(getattr(config, name) is None for name in needed):
        raise UserError(f"There are no presets for your own model. Give {' and '.join(needed)}, or use method='auto'.")

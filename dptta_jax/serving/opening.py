"""Makes what an `Adapter` holds: from its arguments, or from a save with the code and the model that it had."""

import logging
import os
from typing import Any

import jax

from dptta_jax.adapt.network import Predict
from dptta_jax.config.resolve import reopened
from dptta_jax.config.schema import Config
from dptta_jax.config.unread import unread_fields
from dptta_jax.devices.programs import collector_paused
from dptta_jax.errors import UserError
from dptta_jax.methods.phases import Recipe
from dptta_jax.methods.records import Method
from dptta_jax.methods.registry import METHODS, canonical
from dptta_jax.models.hub import PAPER_MODEL
from dptta_jax.serving.adapted_model import AdaptedModel
from dptta_jax.serving.options import Adapts, adapter_config, adapter_recipe, setup_for, with_adapts
from dptta_jax.serving.saved import Saved
from dptta_jax.serving.source_models import CheckpointModel, OwnModel, SourceModel
from dptta_jax.storage import migrations
from dptta_jax.trees import PyTree


@collector_paused()
def new_model(
    model: str | os.PathLike[str] | None,
    method: str | Method | Recipe,
    predict: Predict | None,
    params: PyTree,
    adapts: Adapts | None,
    options: dict[str, Any],
) -> AdaptedModel:
    is_own = predict is not None or params is not None
    if is_own and (model is not None or predict is None or params is None or adapts is None):
        raise UserError("Give either model=, or all of predict=, params= and adapts=.")
    public = None
    for name in ("fisher_data", "public_data"):
        if not isinstance(options.get(name), str | os.PathLike | None):
            public, options[name] = options[name], "images given in the call"
    config = adapter_config(None if is_own else model or PAPER_MODEL, method, options)
    source = OwnModel(predict, params) if predict else CheckpointModel.of(config)
    config = with_adapts(config, adapts, source.adaptable)
    public = None if public is None else source.prepare(public)
    image = None if public is None else jax.ShapeDtypeStruct(public.shape[1:], public.dtype)
    setup = setup_for(source, image, None if isinstance(method, str) else method, public)
    recipe = adapter_recipe(config, setup)
    level = logging.WARNING if recipe.choice.is_borrowed else logging.INFO
    logging.getLogger("dptta_jax").log(level, "Steps: %s.", recipe.describe_steps())
    adapted = AdaptedModel(source, config, setup, recipe)
    adapted.notes += unread_fields(config, recipe.config)
    return adapted


@collector_paused()
def restored_model(
    saved: Saved,
    model: str | os.PathLike[str] | None,
    method: str | Method | Recipe | None,
    predict: Predict | None,
    params: PyTree,
    learning_rate: float | None,
) -> AdaptedModel:
    """It refuses code or weights that differ from the saved ones."""
    about = saved.about
    config = Config().updated(about["settings"])
    if about["method_is_object"] and not isinstance(method, Method | Recipe):
        raise UserError("This Adapter had a Method or Recipe of your own. Give it again as method=.")
    name = config.method.name
    # A user's own method must be named again, so that a saved file never decides which code runs.
    named = canonical(method) if isinstance(method, str) else method
    if not about["method_is_object"] and named not in ((name, None) if name in METHODS else (name,)):
        raise UserError(f"This Adapter's method was {name}. Give that as method=.")
    if learning_rate is not None:
        if config.learning_rate is None:
            raise UserError("This Adapter takes no gradient steps, so it has no learning_rate. Leave that out.")
        if learning_rate == "auto":
            raise UserError("On restoring, learning_rate must be a number. Leave it out to keep the saved one.")
        config = config.updated({"learning_rate": learning_rate})
    source: SourceModel
    if config.model:
        config = config.updated({"model": model or config.model})
        source = CheckpointModel.of(config)
    elif predict is None or params is None:
        raise UserError("This Adapter had a model of your own. Give predict= and the source params= again.")
    else:
        source = OwnModel(predict, params)
    stored = about["weights_sha256"]
    if source.sha256() != stored and not (
        isinstance(source, OwnModel) and migrations.is_hash_of(stored, source.leaves())
    ):
        raise UserError("The model's weights or config are not those that this Adapter began with. Give the same.")
    if names := migrations.adapted_names(about):
        config = with_adapts(config, names.__contains__, source.adaptable)
    image = about["example"] and jax.ShapeDtypeStruct(*about["example"])
    setup = setup_for(source, image, None if isinstance(method, str) else method)
    return AdaptedModel(source, config, setup, reopened(config, setup, about, about["privacy"]), saved)

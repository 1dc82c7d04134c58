"""Joins a saved `Adapter` with the code and the model that its owner gives again, and refuses any that differ."""

import os

from dptta_jax.adapt.network import Predict
from dptta_jax.config.schema import Config
from dptta_jax.errors import UserError
from dptta_jax.methods.phases import Recipe
from dptta_jax.methods.records import Method
from dptta_jax.methods.registry import METHODS, canonical
from dptta_jax.serving.options import with_adapts
from dptta_jax.serving.saved import Saved
from dptta_jax.serving.subjects import Checkpoint, OwnModel
from dptta_jax.storage import migrations
from dptta_jax.trees import PyTree


def restored(
    saved: Saved,
    model: str | os.PathLike[str] | None,
    method: str | Method | Recipe | None,
    predict: Predict | None,
    params: PyTree,
    learning_rate: float | None,
) -> tuple[Checkpoint | OwnModel, Config]:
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
    subject: Checkpoint | OwnModel
    if config.model:
        config = config.updated({"model": model or config.model})
        subject = Checkpoint.of(config)
    elif predict is None or params is None:
        raise UserError("This Adapter had a model of your own. Give predict= and the source params= again.")
    else:
        subject = OwnModel(predict, params)
    stored = about["weights_sha256"]
    if subject.sha256() != stored and not (
        isinstance(subject, OwnModel) and migrations.is_hash_of(stored, subject.leaves())
    ):
        raise UserError("The model's weights or config are not those that this Adapter began with. Give the same.")
    if names := migrations.adapted_names(about):
        config = with_adapts(config, names.__contains__, subject.adaptable)
    return subject, config

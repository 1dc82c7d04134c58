"""A model with the classes that it chooses between, and how a method is fitted to it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from dptta_jax.adapt.microbatch import default_microbatch
from dptta_jax.adapt.network import Network
from dptta_jax.adapt.state import Batching
from dptta_jax.data.classes import ClassIndex
from dptta_jax.data.order import Stream, arrange
from dptta_jax.data.sources import choose_visits, open_catalog
from dptta_jax.errors import UserError, first_line
from dptta_jax.experiment.config import Settings
from dptta_jax.experiment.recipe import Recipe
from dptta_jax.methods.eata import Anchor
from dptta_jax.methods.records import Method
from dptta_jax.methods.registry import default_settings, find_method
from dptta_jax.models.model import Model

FISHER_IMAGES = 2000


@dataclasses.dataclass(frozen=True)
class Task:
    model: Model
    classes: tuple[int, ...] | None = None  # None for all of the model's

    @property
    def num_classes(self) -> int:
        return len(self.classes) if self.classes else self.model.num_classes

    def network(self, method: Method) -> Network:
        names = self.model.norm_names(method.objective.adapts)
        if not names:
            raise UserError("The method's `adapts` accepts none of the model's norms. Depths run from 0 to 1.")
        return Network.of(self.model.predictor(self.classes), self.model.params, names)


def class_index(model: Model) -> ClassIndex:
    return ClassIndex(model.num_classes, model.layout.label_names)


def batching_for(settings: Settings, image_shape: tuple[int, ...]) -> Batching:
    microbatch = settings["microbatch"] or default_microbatch(image_shape, jax.default_backend())
    return Batching(settings["batch_size"], microbatch)


def fisher_stream(settings: Settings, model: Model) -> Stream:
    """Its shuffle does not follow `seed`, so that all seeds share one Fisher and one compiled step."""
    source = settings["method.fisher_data"]
    try:
        catalog = open_catalog(source, class_index(model), labels="none", tfds_dir=settings["data.tfds_dir"])
        visits = choose_visits(catalog, "clean" if catalog.has_severities else "all", 1)
    except UserError as error:
        raise UserError(f"method.fisher_data needs clean images. {error}") from None
    return arrange(visits, settings["batch_size"], shuffle=settings["data.shuffle"], limit=FISHER_IMAGES)


def build_method(recipe: Recipe, num_classes: int, anchor: Anchor | None = None) -> Method:
    """Without its anchor, a method that needs one is good only for asking what it adapts."""
    name = recipe.settings["method.name"]
    factory = find_method(name)
    extra: dict[str, Any] = {"anchor": anchor or Anchor({}, {})} if "fisher_data" in default_settings(factory) else {}
    try:
        method = factory(num_classes, **recipe.method_settings, **extra)
    except TypeError as error:
        raise UserError(f"Cannot call {name}(num_classes, **settings): {first_line(error)}.") from error
    if not isinstance(method, Method):
        raise UserError(f"{name} returns a {type(method).__name__}. It must return Method(Objective(loss)).")
    check_loss(method, num_classes)
    return method


def check_loss(method: Method, num_classes: int) -> None:
    if method.objective.probe is not None:
        return
    try:
        shape = jax.eval_shape(method.objective.loss, jax.ShapeDtypeStruct((num_classes,), jnp.float32)).shape
    except Exception as error:  # it is the user's own code
        raise UserError(f"The method's loss fails on one image's logits: {first_line(error)}") from error
    if shape:
        raise UserError(f"The method's loss gives shape {shape} for one image's logits. It must give a scalar.")

"""From a config's fields to the phases of its method."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from dptta_jax.config.schema import Config, MethodConfig
from dptta_jax.errors import UserError, listed
from dptta_jax.methods.equaliser import equaliser
from dptta_jax.methods.inputs import Facts
from dptta_jax.methods.phases import Phase, Recipe
from dptta_jax.methods.records import Method
from dptta_jax.methods.registry import make_method, own_settings

Own = Method | Recipe | None  # given as an object, in place of the one that the config names


def with_method_defaults(config: Config, own: Own, tuned: Mapping[str, Any] | None = None) -> Config:
    """With each of the method's settings as given, or else as `tuned`, or else at its function's default."""
    name, given = config.method.name, config.method.settings
    defaults = {} if own else own_settings(name)
    if foreign := sorted(set(given) - set(defaults)):
        has = f"It has: {listed(defaults)}." if defaults else "It has none."
        raise UserError(f"The method {name} has no setting method.{foreign[0]}. {has}")
    settings = defaults | {key: v for key, v in (tuned or {}).items() if key in defaults and v is not None} | given
    bare = config.model_copy(update={"method": MethodConfig(name=name)})
    return bare.updated({f"method.{key}": value for key, value in settings.items()})


def phases_for(config: Config, num_classes: int, facts: Facts, own: Own) -> Recipe:
    """A `Method` is a recipe of one phase. In mode source the method is never run, so Tent stands for any."""
    if config.mode == "source":
        return Recipe([Phase(make_method("tent", num_classes))])  # type: ignore[arg-type]
    made = own or make_method(
        config.method.name, num_classes, facts, **with_method_defaults(config, own).method.settings
    )
    return made if isinstance(made, Recipe) else Recipe([Phase(made)], {"predictions": "online"})


def with_options(method: Method, config: Config) -> Method:
    """With the fields that any gradient method can have put into its objective."""
    changes: dict[str, Any] = {"pull": config.pull, "tensors": config.adapts}
    if config.equaliser:
        changes["parts"] = (*method.objective.parts, equaliser(correlated=config.noise == "correlated"))
    objective = dataclasses.replace(method.objective, **{k: v for k, v in changes.items() if v is not None})
    return dataclasses.replace(method, objective=objective)

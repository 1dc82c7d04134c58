"""From a config's fields to its `Method`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from dptta_jax.config.schema import Config, MethodConfig
from dptta_jax.errors import UserError, listed
from dptta_jax.methods.equaliser import equaliser
from dptta_jax.methods.records import Method
from dptta_jax.methods.registry import make_method, own_settings


def with_method_defaults(config: Config, own: Method | None, tuned: Mapping[str, Any] | None = None) -> Config:
    """With each of the method's settings as given, or else as `tuned`, or else at its function's default."""
    name, given = config.method.name, config.method.settings
    defaults = {} if own else own_settings(name)
    if foreign := sorted(set(given) - set(defaults)):
        has = f"It has: {listed(defaults)}." if defaults else "It has none."
        raise UserError(f"The method {name} has no setting method.{foreign[0]}. {has}")
    settings = defaults | {key: v for key, v in (tuned or {}).items() if key in defaults and v is not None} | given
    bare = config.model_copy(update={"method": MethodConfig(name=name)})
    return bare.updated({f"method.{key}": value for key, value in settings.items()})


def method_for(config: Config, num_classes: int, own: Method | None = None) -> Method:
    """With the fields that any method can have put into its objective."""
    method = own or make_method(config.method.name, num_classes, **config.method.settings)
    changes: dict[str, Any] = {"pull": config.pull, "tensors": config.adapts}
    if config.equaliser and config.mode != "source":
        changes["parts"] = (*method.objective.parts, equaliser(correlated=config.noise == "correlated"))
    objective = dataclasses.replace(method.objective, **{k: v for k, v in changes.items() if v is not None})
    return dataclasses.replace(method, objective=objective)

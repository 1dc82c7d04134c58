"""Finds a method by name: a built-in one, or a user's own as `module:function` or `file.py:function`."""

import functools
import hashlib
import importlib
import inspect
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dptta_jax.errors import UserError, first_line, suggestion
from dptta_jax.methods.deyo import deyo, deyo_come
from dptta_jax.methods.eata import eata
from dptta_jax.methods.records import Method
from dptta_jax.methods.sar import sar
from dptta_jax.methods.tent import tent

Factory = Callable[..., Method]  # factory(num_classes, **settings)

METHODS: dict[str, Factory] = {"tent": tent, "eata": eata, "sar": sar, "deyo": deyo, "deyo_come": deyo_come}


@functools.cache
def find_method(name: str) -> Factory:
    if name in METHODS:
        return METHODS[name]
    module, _, function = name.rpartition(":")
    if not module:
        raise UserError(f"There is no method {name!r}. {suggestion(name, METHODS)} Your own is file.py:function.")
    try:
        names = runpy.run_path(module) if module.endswith(".py") else vars(importlib.import_module(module))
    except (ImportError, OSError, SyntaxError) as error:
        raise UserError(f"Cannot load the method {name}: {first_line(error)}. Check the path and the file.") from error
    if not callable(names.get(function)):
        raise UserError(f"{module} has no function {function}. It needs one that takes num_classes and gives a Method.")
    return names[function]


def default_settings(factory: Factory) -> dict[str, Any]:
    """A method's own settings, read from its signature. A method with an `anchor` takes `fisher_data` to make it."""
    settings = {}
    for parameter in list(inspect.signature(factory).parameters.values())[1:]:
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            # A default that results cannot record is left unset, and so to the function.
            default = parameter.default if isinstance(parameter.default, int | float | str) else None
            settings["fisher_data" if parameter.name == "anchor" else parameter.name] = default
    return settings


@functools.cache
def source_hash(name: str) -> str | None:
    """Of the file that holds a user's own method, so that a run does not resume under edited code."""
    code = None if name in METHODS else getattr(find_method(name), "__code__", None)
    path = Path(code.co_filename) if code else None
    return hashlib.sha256(path.read_bytes()).hexdigest() if path and path.is_file() else None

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
from dptta_jax.methods.auto import auto
from dptta_jax.methods.deyo import deyo, deyo_come
from dptta_jax.methods.eata import eata
from dptta_jax.methods.inputs import Facts
from dptta_jax.methods.neo import neo
from dptta_jax.methods.phases import Recipe
from dptta_jax.methods.records import Method
from dptta_jax.methods.roid import roid
from dptta_jax.methods.sar import sar
from dptta_jax.methods.spa import spa
from dptta_jax.methods.tent import tent

Factory = Callable[..., Method | Recipe]  # factory(num_classes, **settings), and `facts=` if it takes that

METHODS: dict[str, Factory] = {
    method.__name__: method for method in (tent, eata, sar, deyo, deyo_come, spa, roid, neo, auto)
}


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


def own_settings(name: str) -> dict[str, Any]:
    """A method's own settings and their defaults, read from its signature."""
    # A default that results cannot record is left unset, and so to the function.
    return {
        key: parameter.default if isinstance(parameter.default, int | float | str) else None
        for key, parameter in list(inspect.signature(find_method(name)).parameters.items())[1:]
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and key != "facts"
    }


def canonical(name: str) -> str:
    """A built-in method is the same one under any name that leads to its function."""
    return next((known for known, factory in METHODS.items() if factory is find_method(name)), name)


def declared(name: str) -> tuple[int, dict[str, Any]]:
    """Its version, and its own defaults for an `Adapter`'s options."""
    return getattr(find_method(name), "version", 1), getattr(find_method(name), "defaults", {})


def reads_facts(name: str) -> bool:
    return "facts" in inspect.signature(find_method(name)).parameters


def make_method(name: str, num_classes: int, facts: Facts | None = None, **settings: Any) -> Method | Recipe:
    if reads_facts(name):
        return _called(name, num_classes, facts=facts, **settings)
    return _called_once(name, num_classes, **settings)  # so that trials have equal methods, and share a compiled step


def _called(name: str, num_classes: int, **arguments: Any) -> Method | Recipe:
    try:
        made = find_method(name)(num_classes, **arguments)
    except UserError:
        raise
    except Exception as error:  # it may be the user's own code
        raise UserError(f"Cannot call {name}(num_classes, **settings): {first_line(error)}.") from error
    if not isinstance(made, Method | Recipe):
        raise UserError(f"{name} returns a {type(made).__name__}. It must return Method(Objective(loss)) or a Recipe.")
    return made


_called_once = functools.lru_cache(maxsize=256)(_called)


def name_of(made: Method | Recipe) -> str:
    """What is recorded for one that was given as an object. It is never a built-in method's name."""
    if isinstance(made, Recipe):
        return "custom"
    name = made.name or getattr(made.objective.loss or made.objective.example_loss, "__name__", "")
    name = "custom" if name in ("", "<lambda>") else name
    return f"custom_{name}" if name in METHODS else name


@functools.cache
def source_hash(name: str) -> str | None:
    """Of the file that holds a user's own method, so that a run does not resume under edited code."""
    code = None if name in METHODS else getattr(find_method(name), "__code__", None)
    path = Path(code.co_filename) if code else None
    return hashlib.sha256(path.read_bytes()).hexdigest() if path and path.is_file() else None

"""Expands a sweep's grids into the configs of its trials."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from dptta_jax.config.options import flattened
from dptta_jax.config.schema import Config, renamed
from dptta_jax.errors import UserError
from dptta_jax.methods.registry import METHODS, own_settings

MAX_TRIALS = 100_000


def expand(base: Config, grids: Sequence[Mapping[str, Any]], axes: Mapping[str, list[Any]]) -> list[Config]:
    """The union of `grids`, each a dict from field to values. `axes` are set in every grid, in place of its own."""
    if not isinstance(grids, list | tuple) or not all(isinstance(grid, dict) for grid in grids):
        raise UserError("config.sweep must be a dict from field to values, or a list of such dicts.")
    trials, methods = [], set()
    for grid in grids:
        values = {name: list(v) if isinstance(v, list | tuple | range) else [v] for name, v in flattened(grid).items()}
        methods |= {name for name in values.get("method.name", ()) if name in METHODS}  # `axes` may narrow them
        values = renamed(values) | renamed(axes)
        if empty := [name for name, choices in values.items() if not choices]:
            raise UserError(f"The sweep gives no values for {empty[0]}. Give at least one.")
        for point in itertools.product(*values.values()):
            trials.append(base.updated(dict(zip(values, point, strict=True))))
            if len(trials) > MAX_TRIALS:
                raise UserError(f"The sweep has over {MAX_TRIALS:,} trials. Use a smaller grid.")
    return _with_own_method_settings(trials, methods | {trial.method.name for trial in trials})


def _with_own_method_settings(trials: list[Config], methods: set[str]) -> list[Config]:
    """In a sweep over methods, a setting such as `method.rho` is for those that have it. One that none has is left
    in place, to be refused.
    """
    own = {name: set(own_settings(name)) for name in methods}
    some = set().union(*own.values())
    return [
        trial.updated({f"method.{key}": None for key in some - own[trial.method.name] if key in trial.method.settings})
        for trial in trials
    ]

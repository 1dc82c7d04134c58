"""A trial that is resumed keeps the step sizes that it began with: another model's preset, as release 0.1.0 chose
them, or the rule's as other hardware rounded them.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from dptta_jax.running.trial import Trial

Identity = dict[str, Any]
_STEP_SIZES = ("learning_rate", "clip_norm")


def is_stored(trial: Trial, stored: Sequence[Identity]) -> bool:
    own = trial.identity
    return any(all(one[name] == own[name] for name in _STEP_SIZES) for one in _alike(own, stored))


def with_stored_rounding(trial: Trial, stored: Sequence[Identity], given_clip_norm: float | None) -> Trial:
    if not (stored and trial.recipe.by_rule):
        return trial
    own = trial.identity
    for one in _alike(own, stored):
        sizes = {name: one[name] for name in _STEP_SIZES if one[name] and own[name]}
        if all(math.isclose(value, own[name], rel_tol=0.15) for name, value in sizes.items()):
            config = trial.config.updated(sizes | ({"clip_norm": given_clip_norm} if given_clip_norm else {}))
            return dataclasses.replace(trial, recipe=dataclasses.replace(trial.recipe, config=config))
    return trial


def _alike(own: Identity, stored: Sequence[Identity]) -> list[Identity]:
    """Those that differ from it in their step sizes at most."""
    rest = {name: value for name, value in own.items() if name not in _STEP_SIZES}
    return [one for one in stored if all(one.get(name) == value for name, value in rest.items())]

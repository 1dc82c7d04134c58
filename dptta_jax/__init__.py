"""Private and stable test-time adaptation in JAX.

The names below are the public interface. Those that need models or data load on first use, so that the optax
transforms come without Flax, TFDS or Orbax.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dptta_jax.errors import UserError
from dptta_jax.methods.inputs import Context, Example, Facts, Observation, Release
from dptta_jax.methods.phases import Phase, Query, Recipe, declare
from dptta_jax.methods.records import Method, Objective, Selection, Statistic
from dptta_jax.output import Output
from dptta_jax.privacy.accounting import epsilon_for, noise_multiplier_for
from dptta_jax.privacy.clipping import ClippedSum, clipped_sum
from dptta_jax.privacy.history import total_epsilon
from dptta_jax.privacy.optimizer import private_optimizer
from dptta_jax.privacy.sampling import poisson_batches
from dptta_jax.privacy.transforms import clip_and_noise, clip_per_example

if TYPE_CHECKING:
    from dptta_jax.config.files import default_config
    from dptta_jax.serving.adapter import Adapter

__version__ = "0.3.0"
__all__ = [
    "Adapter",
    "ClippedSum",
    "Context",
    "Example",
    "Facts",
    "Method",
    "Objective",
    "Observation",
    "Output",
    "Phase",
    "Query",
    "Recipe",
    "Release",
    "Selection",
    "Statistic",
    "UserError",
    "clip_and_noise",
    "clip_per_example",
    "clipped_sum",
    "declare",
    "default_config",
    "epsilon_for",
    "noise_multiplier_for",
    "poisson_batches",
    "private_optimizer",
    "total_epsilon",
]
_ON_FIRST_USE = {"Adapter": "dptta_jax.serving.adapter", "default_config": "dptta_jax.config.files"}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)

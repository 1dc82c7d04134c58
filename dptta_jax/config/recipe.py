"""A recipe with nothing left open. `resolve.py` makes it, once; all that follows only reads it."""

import dataclasses
import hashlib
import json
from typing import Any, NamedTuple

import numpy as np

from dptta_jax.adapt.dynamics import dynamics_of
from dptta_jax.adapt.release import gradient_weight
from dptta_jax.adapt.state import Hyper
from dptta_jax.config.schema import Config
from dptta_jax.methods.entropies import LEAST_MARGIN_SCALE
from dptta_jax.methods.phases import Recipe
from dptta_jax.privacy import keys


class StepChoice(NamedTuple):
    """How η and C came about."""

    origin: str = "as given"  # in words
    fields: tuple[str, ...] = ()  # of the config, that were left open
    is_borrowed: bool = False  # they were tuned for something else
    tuned_on: str | None = None  # the images that a preset was chosen on


class GradientSpan(NamedTuple):
    """What the gradient phase's noise and step size are fitted to. Steps are None where they are not known."""

    steps: int | None = None  # without a reset, at most
    epoch: int | None = None  # the longest noise epoch
    noise: float = 1.0  # the largest factor on σ


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResolvedRecipe(Recipe):
    """The fields of `config` that its mode and its phases do not read are at their defaults."""

    config: Config
    version: int
    class_shares: tuple[float, ...] | None
    privacy: dict[str, Any] | None
    choice: StepChoice
    span: GradientSpan

    @property
    def is_one_pass(self) -> bool:
        return is_one_pass(self, self.config)

    @property
    def horizon(self) -> int | None:
        """The longest noise epoch, which only correlated noise needs to know."""
        return self.span.epoch if self.config.noise == "correlated" else None

    @property
    def hyper(self) -> Hyper:
        given = self.config.model_dump(include=set(Hyper._fields), exclude_none=True)
        return Hyper(0, 0, 0, 0)._replace(**given)

    def stored(self) -> dict[str, Any]:
        """What a run or an `Adapter` records beside its config, to carry on under what it began with."""
        phases = None if self.is_one_pass else self.outline()
        shares = {"class_shares": list(self.class_shares)} if self.class_shares else {}
        return {"recipe_version": self.version, "phases": phases, "choice": self.choice._asdict()} | shares

    def noise_key(self, epoch: int = 0) -> np.ndarray:
        """A secret key; or under `noise_seed` one that is reproducible, and differs between trials and epochs."""
        config = self.config
        if config.noise_seed is None:
            return keys.secret_key()
        learning = [config.method.name, sorted(config.method.settings.items()), config.pull, config.adapts]
        learning += ["equaliser"] * bool(config.equaliser) + [config.backward_tokens] * bool(config.backward_tokens)
        learning += list(self.class_shares or ())
        told = [epoch, config.noise_seed, config.noise, config.setting, config.batch_size, self.hyper[:4], learning]
        return np.frombuffer(hashlib.sha256(json.dumps(told).encode()).digest(), np.uint32)

    def piled_up_noise(self, steps: int) -> float:
        """The RMS noise in each adapted value after so many steps, were the optimizer linear. It reads no image."""
        hyper, objective = self.hyper, self.method.objective if self.method else None
        if not (objective and objective.learns and hyper.noise_multiplier and steps):
            return 0.0
        unit = hyper.learning_rate * hyper.clip_norm * hyper.noise_multiplier * self.span.noise / self.config.batch_size
        unit /= gradient_weight(objective) * (LEAST_MARGIN_SCALE if objective.preconditioner else 1)  # its η is in nats
        return unit * dynamics_of(objective).piled_up_noise(self.config.noise, steps, self.horizon)

    def describe_steps(self) -> str:
        values = self.config.model_dump(include={"learning_rate", "clip_norm"}, exclude_none=True)
        listed = ", ".join(f"{name} {value:g}" for name, value in values.items())
        return f"{listed} ({self.choice.origin})" if values else "none"


def is_one_pass(recipe: Recipe, config: Config) -> bool:
    """Whether it is the paper's loop: one gradient phase, which predicts each batch and then learns from it."""
    phases = recipe.phases
    return config.predictions == "online" and len(phases) == 1 and bool(recipe.method) and phases[0].images is None

"""Fills in what a config leaves open: σ, η, C and the method's own. Runs, the `Adapter` and the audit all use it."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dptta_jax.adapt.dynamics import dynamics_of
from dptta_jax.adapt.modes import CLIPPING_MODES
from dptta_jax.adapt.state import Hyper
from dptta_jax.calibration.gradient_norms import GradientNorms
from dptta_jax.config.method import method_for, with_method_defaults
from dptta_jax.config.options import Role
from dptta_jax.config.presets import Choice, choose_preset, has_presets
from dptta_jax.config.schema import LIMITS, Config
from dptta_jax.config.step_sizes import PRECONDITIONED, step_sizes
from dptta_jax.data import identity
from dptta_jax.data.order import Stream
from dptta_jax.data.sources.demo import is_demo
from dptta_jax.errors import UserError
from dptta_jax.methods.records import Method, Objective
from dptta_jax.privacy import keys
from dptta_jax.privacy.accounting import calibrate, epsilon_for
from dptta_jax.privacy.repeats import repeat_cost
from dptta_jax.privacy.statement import privacy_statement
from dptta_jax.privacy.strategies import Strategy


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A config with nothing left open. The fields that its mode and method do not read are at their defaults."""

    config: Config
    origin: str  # of η and C, in words
    privacy: dict[str, Any] | None
    choice: Choice | None = None  # of a preset, if one was used
    by_rule: bool = False  # η is from `learning_rate=auto`

    @property
    def is_borrowed(self) -> bool:
        """Whether η or C was tuned for something else."""
        return bool(self.choice and self.choice.misfits)

    @property
    def hyper(self) -> Hyper:
        given = self.config.model_dump(include=set(Hyper._fields), exclude_none=True)
        return Hyper(0, 0, 0, 0)._replace(**given)

    def noise_key(self, epoch: int = 0) -> np.ndarray:
        """A secret key; or under `noise_seed` one that is reproducible, and differs between trials and epochs."""
        config = self.config
        if config.noise_seed is None:
            return keys.secret_key()
        learning = [config.method.name, sorted(config.method.settings.items()), config.pull, config.adapts]
        learning += ["equaliser"] * bool(config.equaliser) + [config.backward_tokens] * bool(config.backward_tokens)
        told = [epoch, config.noise_seed, config.noise, config.setting, config.batch_size, self.hyper[:4], learning]
        return np.frombuffer(hashlib.sha256(json.dumps(told).encode()).digest(), np.uint32)

    def describe_steps(self) -> str:
        values = self.config.model_dump(include={"learning_rate", "clip_norm"}, exclude_none=True)
        return (
            ", ".join(f"{name} {value:g}" for name, value in values.items()) + f" ({self.origin})" if values else "none"
        )


class Survey(NamedTuple):
    """What may be known of the model."""

    gauge: Callable[[Config], GradientNorms] | None = None
    has_wide_stem: bool = False  # as the equaliser needs
    knows_photos: bool = False  # it is an ImageNet model, so synthetic images stand for its own kind


def make_recipe(
    given: Config,
    num_classes: int,
    stream: Stream | None = None,
    own: Method | None = None,
    survey: Survey = Survey(),  # noqa: B008
) -> Recipe:
    """`stream` is None where it is not known beforehand. `own` stands in place of the method that `given` names."""
    given = _with_equaliser(given, survey)
    objective = method_for(with_method_defaults(given, own), num_classes, own).objective
    config, privacy = _with_noise(given, objective, stream) if given.mode == "dp" else (_without_noise(given), None)

    learns = config.mode != "source" and objective.learns
    needed = ["learning_rate"] * learns + ["clip_norm"] * (learns and config.mode in CLIPPING_MODES)
    unread = {"learning_rate", "clip_norm"} - set(needed)
    if not learns:
        unread |= {*LIMITS, "tuning_rates", "tuning_data", "diagnostics", "pull", "adapts", "backward_tokens"}
    config = config.updated({name: Config.model_fields[name].default for name in unread})

    origin, choice = "the best on the tuning data" if config.tuning_rates else "as given", None
    if by_rule := learns and _is_by_rule(config, objective, survey):
        config, origin = _with_step_sizes(_with_public_data(config, objective, True), objective, stream, survey)
    elif objective.preconditioner and "clip_norm" in needed:
        config = config.updated({"clip_norm": config.clip_norm or 1.0})
    if unset := [name for name in needed if getattr(config, name) is None]:
        choice = choose_preset(config, config.noise_multiplier or 0.0)
        origin = choice.origin if unset == needed else f"{unset[0]} {choice.origin}"
        config = config.updated({name: getattr(choice.preset, name) for name in unset})
    # A preset's learning rate only holds with the ρ and α that it was tuned with.
    tuned = choice.preset if choice and "learning_rate" in unset else None
    config = with_method_defaults(config, own, {"rho": tuned.rho, "fisher_alpha": tuned.fisher_alpha} if tuned else {})
    config = _with_public_data(config, method_for(config, num_classes, own).objective, by_rule)
    return Recipe(config, origin, privacy, choice, by_rule)


def _with_equaliser(config: Config, survey: Survey) -> Config:
    """`auto` has it wherever it suits the model, and the model's own kind of image is known."""
    if config.mode == "source":
        return config.updated({"equaliser": None})
    if config.equaliser is not None or config.method.name != "auto":
        return config
    has_reference = survey.knows_photos or bool(config.public_data) or is_demo(config.data.source)
    return config.updated({"equaliser": survey.has_wide_stem and has_reference})


def _is_by_rule(config: Config, objective: Objective, survey: Survey) -> bool:
    if config.learning_rate is not None:
        return config.learning_rate == "auto"
    if objective.preconditioner:
        return not config.presets
    return survey.gauge is not None and not has_presets(config)


def _with_step_sizes(config: Config, objective: Objective, stream: Stream | None, survey: Survey) -> tuple[Config, str]:
    if objective.preconditioner:
        gauge = PRECONDITIONED
    elif survey.gauge:
        gauge = survey.gauge(config)
    else:
        raise UserError("learning_rate=auto needs the shape of your images. Give some public ones as public_data.")
    rate, clip, reasons = step_sizes(config, objective, gauge, _longest_epoch(config, stream) if stream else None)
    return config.updated({"learning_rate": rate, "clip_norm": clip}), reasons


def _with_noise(config: Config, objective: Objective, stream: Stream | None) -> tuple[Config, dict[str, Any] | None]:
    if limits := [name for name in LIMITS if getattr(config, name) is not None]:
        raise UserError(f"{limits[0]} is a filter, which mode dp does not allow. Unset it, or use mode=plain.")
    image_cost, photo_cost = 1.0, None
    if stream is not None:
        strategy = dynamics_of(objective).strategy(config.noise, horizon(config, stream))
        image_cost, photo_cost = _repeat_costs(stream, config.setting, strategy)
    cost, sigma, epsilon = image_cost * config.max_appearances, config.noise_multiplier, config.epsilon
    if sigma is not None:
        epsilon = epsilon_for(sigma / cost, config.delta)
    elif epsilon is not None:
        sigma = calibrate(epsilon, config.delta, cost)
    else:
        raise UserError("epsilon must be a finite number above 0. For no privacy, use mode=clip or mode=plain.")
    # Under enough noise ε is 0, which the field does not allow; a larger one is true as well.
    config = config.updated(
        {"noise_multiplier": sigma, "epsilon": max(epsilon, 1e-29) if math.isfinite(epsilon) else None}
    )
    if config.epsilon is None or config.noise_seed is not None:
        return config, None
    return config, privacy_statement(sigma, config.delta, config.noise, config.max_appearances, image_cost, photo_cost)


def _without_noise(config: Config) -> Config:
    return config.without(Role.DP_ONLY).updated({"epsilon": None})


def _with_public_data(config: Config, objective: Objective, by_rule: bool) -> Config:
    if config.mode == "source" or not (objective.reads_public_data or by_rule):
        return config.updated({"public_data": None})
    if config.public_data is None and is_demo(config.data.source):
        return config.updated({"public_data": "demo:public"})
    if config.public_data is None and objective.prepare and objective.needs_public_data:
        off = ", or turn its penalty off with method.fisher_alpha=0" * bool(config.method.fisher_alpha)
        raise UserError(
            f"{config.method.name} needs public clean images. Name them with public_data (or method.fisher_data){off}."
        )
    return config


def noise_epochs(stream: Stream, setting: str) -> list[slice]:
    starts = stream.starts if setting == "episodic" else (0,)
    return [slice(start, end) for start, end in zip(starts, (*starts[1:], stream.steps), strict=True)]


def horizon(config: Config, stream: Stream) -> int | None:
    """The longest noise epoch, which only correlated noise needs to know."""
    return _longest_epoch(config, stream) if config.noise == "correlated" else None


def _longest_epoch(config: Config, stream: Stream) -> int:
    return max(epoch.stop - epoch.start for epoch in noise_epochs(stream, config.setting))


@functools.lru_cache(maxsize=64)
def _repeat_costs(stream: Stream, setting: str, strategy: Strategy) -> tuple[float, float | None]:
    """The factors on μ for the stream's repeats of an image, and of a photo if it shows one in several versions."""
    images, photos, epochs = (
        identity.image_numbers(stream),
        identity.photo_numbers(stream),
        noise_epochs(stream, setting),
    )
    image_cost, photo_cost = (repeat_cost([numbers[e] for e in epochs], strategy) for numbers in (images, photos))
    return image_cost, photo_cost if len(np.unique(photos)) < len(np.unique(images)) else None

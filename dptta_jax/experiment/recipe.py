"""Fills in what settings leave open: σ, η, C and the method's own. Runs, the `Adapter` and the audit all use it."""

import dataclasses
import hashlib
import json
from typing import Any

import numpy as np

from dptta_jax.adapt.modes import CLIPPING_MODES
from dptta_jax.adapt.state import Hyper
from dptta_jax.data.demo import is_demo
from dptta_jax.errors import UserError, listed
from dptta_jax.experiment.config import Settings, section
from dptta_jax.experiment.fields import FIELDS
from dptta_jax.experiment.presets import choose_preset
from dptta_jax.methods.registry import default_settings, find_method
from dptta_jax.privacy import keys
from dptta_jax.privacy.accounting import calibrate, epsilon_for
from dptta_jax.privacy.statement import privacy_statement

_ONLY_FOR_DP = ("epsilon", "delta", "noise_multiplier", "noise", "noise_seed", "max_appearances")
LIMITS = ("max_gradient_norm", "max_loss")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Settings with nothing left open. Those that the mode does not read are at their defaults."""

    settings: Settings
    origin: str  # of η and C
    privacy: dict[str, Any] | None

    @property
    def hyper(self) -> Hyper:
        given = {name: self.settings[name] for name in Hyper._fields if self.settings[name] is not None}
        return Hyper(0, 0, 0, 0)._replace(**given)

    @property
    def method_settings(self) -> dict[str, Any]:
        own = section(self.settings, "method")
        return {name: value for name, value in own.items() if value is not None and name not in ("name", "fisher_data")}

    def noise_key(self, epoch: int = 0) -> np.ndarray:
        """A secret key; or under `noise_seed` one that is reproducible, and differs between trials and epochs."""
        if self.settings["noise_seed"] is None:
            return keys.secret_key()
        names = ("noise_seed", "noise", "setting", "batch_size", "method.name",
                 "learning_rate", "clip_norm", "noise_multiplier", "seed")  # fmt: skip
        identity = [epoch, [self.settings[name] for name in names], sorted(self.method_settings.items())]
        return np.frombuffer(hashlib.sha256(json.dumps(identity).encode()).digest(), np.uint32)


def make_recipe(settings: Settings, image_cost: float = 1.0, photo_cost: float | None = None) -> Recipe:
    """The costs are the factors on μ for the stream's own repeats of an image and of a photo."""
    settings, mode, privacy = dict(settings), settings["mode"], None
    if mode == "dp":
        if limits := [name for name in LIMITS if settings[name] is not None]:
            raise UserError(f"{limits[0]} is a filter, which mode dp does not allow. Unset it, or use mode=plain.")
        cost, delta = image_cost * settings["max_appearances"], settings["delta"]
        if settings["noise_multiplier"] is None:
            settings["noise_multiplier"] = calibrate(settings["epsilon"], delta, cost)
        else:
            spent = epsilon_for(settings["noise_multiplier"] / cost, delta)
            settings["epsilon"] = spent if np.isfinite(spent) else None
        if settings["epsilon"] is not None and settings["noise_seed"] is None:
            sigma, appearances = settings["noise_multiplier"], settings["max_appearances"]
            privacy = privacy_statement(sigma, delta, settings["noise"], appearances, image_cost, photo_cost)
    else:
        settings |= {name: FIELDS[name].default for name in _ONLY_FOR_DP} | {"epsilon": None}

    needed = [] if mode == "source" else ["learning_rate"] + ["clip_norm"] * (mode in CLIPPING_MODES)
    settings |= {name: None for name in ("learning_rate", "clip_norm") if name not in needed}
    if mode == "source":
        settings |= {name: FIELDS[name].default for name in (*LIMITS, "tuning_rates", "diagnostics")}
    origin, tuned_with = "the best on the tuning data" if settings["tuning_rates"] else "as given", {}
    if unset := [name for name in needed if settings[name] is None]:
        preset, origin = choose_preset(settings, settings["noise_multiplier"] or 0.0)
        origin = origin if unset == needed else f"{unset[0]} {origin}"
        settings |= {name: getattr(preset, name) for name in unset}
        if "learning_rate" in unset:  # a preset's learning rate only holds with the ρ and α that it was tuned with
            tuned_with = {
                name: value for name in ("rho", "fisher_alpha") if (value := getattr(preset, name)) is not None
            }
    return Recipe(settings | _method_settings(settings, tuned_with), origin, privacy)


def _method_settings(settings: Settings, tuned_with: dict[str, float]) -> Settings:
    given = {name: value for name, value in section(settings, "method").items() if value is not None}
    name = given.pop("name")
    defaults = default_settings(find_method(name))
    if foreign := sorted(set(given) - set(defaults)):
        has = f"It has: {listed(defaults)}." if defaults else "It has none."
        raise UserError(f"The method {name} has no setting method.{foreign[0]}. {has}")
    own = defaults | {key: value for key, value in tuned_with.items() if key in defaults} | given
    if "fisher_data" in own:
        if settings["mode"] == "source" or own.get("fisher_alpha") == 0:
            own |= {"fisher_data": None} | ({"fisher_alpha": 0.0} if "fisher_alpha" in own else {})
        elif own["fisher_data"] is None and is_demo(settings["data.source"]):
            own["fisher_data"] = "demo:public"
        elif own["fisher_data"] is None:
            raise UserError(
                f"The penalty of {name} needs public clean images. Name them with method.fisher_data, "
                "or turn it off with method.fisher_alpha=0."
            )
    return {f"method.{key}": value for key, value in own.items()}

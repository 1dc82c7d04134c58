"""From an `Adapter`'s keyword arguments to checked settings."""

from pathlib import Path
from typing import Any

from dptta_jax.errors import UserError, suggestion
from dptta_jax.experiment.config import Settings, default_settings, updated
from dptta_jax.methods import registry
from dptta_jax.models.hub import DEMO_MODEL

_SHARED = (
    "mode", "epsilon", "delta", "noise_multiplier", "noise", "noise_seed", "max_appearances", "learning_rate",
    "clip_norm", "presets", "batch_size", "seed", "dtype", "image_size", "microbatch",
)  # fmt: skip


def adapter_settings(model: Any, method_name: str, options: dict[str, Any]) -> Settings:
    """`model` is None for a user's own `predict`."""
    own = registry.default_settings(registry.find_method(method_name))
    fields = {name: name for name in _SHARED} | {name: f"data.{name}" for name in ("preprocess", "classes")}
    fields |= {name: f"method.{name}" for name in own}
    if unknown := [name for name in options if name not in fields]:
        raise UserError(f"An Adapter with this method has no option {unknown[0]}. {suggestion(unknown[0], fields)}")
    fixed = {"model": model, "method.name": method_name, "data.source": "demo" if model == DEMO_MODEL else "calls"}
    settings = updated(default_settings(), {fields[name]: value for name, value in options.items()} | fixed)
    if model is None:
        _check_own_model(settings, options)
    elif model != DEMO_MODEL and Path(model).expanduser().is_dir():
        settings["model"] = str(Path(model).expanduser().absolute())  # so that it restores from any folder
    return settings


def _check_own_model(settings: Settings, options: dict[str, Any]) -> None:
    if unused := [name for name in ("dtype", "image_size", "preprocess", "classes") if name in options]:
        raise UserError(f"{unused[0]} applies to model=. With your own predict, do that inside it.")
    needed = {"source": [], "plain": ["learning_rate"]}.get(settings["mode"], ["learning_rate", "clip_norm"])
    if not settings["presets"] and any(settings[name] is None for name in needed):
        raise UserError(f"There are no presets for your own model. Give {' and '.join(needed)}.")

"""Chooses η and C for a run that leaves them unset, and says how well the choice fits."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

from dptta_jax.adapt.state import MOMENTUM
from dptta_jax.errors import UserError
from dptta_jax.experiment.config import Settings
from dptta_jax.experiment.preset_table import Preset, read_presets
from dptta_jax.models.hub import DEMO_MODEL, PAPER_MODEL
from dptta_jax.privacy.accounting import noise_multiplier_for
from dptta_jax.privacy.strategies import INDEPENDENT, strategy_for

_PAPER_STEPS = {"episodic": 781, "continual": 11_715}
_DEMO_STEPS = {"episodic": 157, "continual": 1_256}


def choose_preset(settings: Settings, sigma: float) -> tuple[Preset, str]:
    """The preset, and a sentence on where it comes from."""
    on_demo, misfits = settings["model"] == DEMO_MODEL, []
    if settings["presets"]:
        table, origin = read_presets(Path(settings["presets"])), f"the presets in {settings['presets']}"
    else:
        table = read_presets(Path(__file__).parent / ("demo_presets.csv" if on_demo else "paper_presets.csv"))
        origin = "the demo's presets" if on_demo else "the paper's presets"
        if not on_demo and settings["model"] != PAPER_MODEL:
            misfits.append("tuned for another model")
        if settings["image_size"]:
            misfits.append("tuned at another image size")
        if on_demo and not settings["data.source"].startswith("demo"):
            misfits.append("tuned on other data")

    rows = _preferring(table, "method", settings["method.name"], "tent", misfits)
    rows = _preferring(rows, "setting", settings["setting"], None, misfits)
    preset = _for_mode(rows, settings, sigma, _DEMO_STEPS if on_demo else _PAPER_STEPS, misfits) if rows else None
    if preset is None:
        wanted = f"{settings['method.name']} in mode {settings['mode']}"
        raise UserError(f"There is nothing for {wanted} among {origin}. Set learning_rate and clip_norm.")
    if preset.batch_size != settings["batch_size"]:
        misfits.append(f"tuned for batch size {preset.batch_size}")
    return preset, f"from {origin}" + (f". No preset fits exactly: {'; '.join(misfits)}" if misfits else "")


def _for_mode(
    rows: Sequence[Preset], settings: Settings, sigma: float, tuned_steps: dict[str, int], misfits: list[str]
) -> Preset | None:
    mode = settings["mode"]
    in_mode = {name: [row for row in rows if row.mode == name] for name in (mode, "plain", "clip")}
    if mode == "batch_clip" and not in_mode[mode] and in_mode["plain"]:
        misfits.append("the learning rate is that of mode plain, with C = 1")
        return dataclasses.replace(in_mode["plain"][0], clip_norm=1.0)
    if not in_mode[mode]:
        return None
    if mode != "dp":
        return min(in_mode[mode], key=lambda row: abs(row.batch_size - settings["batch_size"]))

    candidates = [row for row in in_mode[mode] if row.noise == settings["noise"]]
    if not candidates:  # independent noise is the worse, so its step size is safe to start from
        candidates = [row for row in in_mode[mode] if row.noise == "independent"]
    if not candidates:
        return None
    preset = min(candidates, key=lambda row: abs(math.log(_sigma(row) / max(sigma, 1e-9))))
    if not math.isclose(_sigma(preset), sigma, rel_tol=0.02):
        scale = min(1.0, _sigma(preset) / max(sigma, 1e-9))
        misfits.append(
            f"tuned for ε = {preset.epsilon:g}" + (", so η is lowered for the larger σ" if scale < 1 else "")
        )
        preset = _scaled(preset, scale)
    if preset.noise != settings["noise"]:
        misfits.append("derived for correlated noise, not tuned")
        preset = _for_correlated_noise(preset, in_mode["clip"], tuned_steps[preset.setting])
    return preset


def _for_correlated_noise(preset: Preset, noise_free: Sequence[Preset], steps: int) -> Preset:
    """η·C times the gain in piled-up noise, capped at its value without noise."""
    correlated = strategy_for("correlated", MOMENTUM)
    gain = INDEPENDENT.piled_up_noise(steps, MOMENTUM) / correlated.piled_up_noise(steps, MOMENTUM)
    cap = _step_length(noise_free[0]) / _step_length(preset) if noise_free and preset.learning_rate else 1.0
    return _scaled(preset, max(1.0, min(gain, cap)))


def _preferring(
    rows: Sequence[Preset], column: str, wanted: str, other: str | None, misfits: list[str]
) -> list[Preset]:
    if exact := [row for row in rows if getattr(row, column) == wanted]:
        return exact
    rest = [row for row in rows if other in (None, getattr(row, column))]
    if rest:
        misfits.append(f"tuned for {column} {getattr(rest[0], column)}")
    return rest


def _scaled(preset: Preset, factor: float) -> Preset:
    return dataclasses.replace(preset, learning_rate=float(f"{preset.learning_rate * factor:.3g}"))


def _step_length(preset: Preset) -> float:
    return preset.learning_rate * (preset.clip_norm or 1.0)


def _sigma(preset: Preset) -> float:
    assert preset.epsilon is not None
    return noise_multiplier_for(preset.epsilon)

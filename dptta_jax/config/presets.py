"""Chooses η and C for a run that leaves them unset, and says how well the choice fits."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path

from dptta_jax.adapt.dynamics import Dynamics
from dptta_jax.config.preset_table import Preset, read_presets
from dptta_jax.config.schema import Config
from dptta_jax.errors import UserError
from dptta_jax.models.hub import DEMO_MODEL, PAPER_MODEL
from dptta_jax.privacy.accounting import noise_multiplier_for

_PAPER_STEPS = {"episodic": 781, "continual": 11_715}
_DEMO_STEPS = {"episodic": 157, "continual": 1_256}


@dataclasses.dataclass(frozen=True)
class Choice:
    preset: Preset
    table: str  # where it is from, in words
    misfits: tuple[str, ...]  # how the run differs from what it was tuned for

    @property
    def origin(self) -> str:
        return f"from {self.table}" + (f". No preset fits exactly: {'; '.join(self.misfits)}" if self.misfits else "")


def has_presets(config: Config) -> bool:
    """Whether there is a table that was tuned for this model."""
    return bool(config.presets) or (config.model in (DEMO_MODEL, PAPER_MODEL) and not config.image_size)


def choose_preset(config: Config, sigma: float) -> Choice:
    on_demo, misfits = config.model == DEMO_MODEL, []
    if config.presets:
        table, origin = read_presets(Path(config.presets)), f"the presets in {config.presets}"
    else:
        table = _built_in("demo_presets.csv" if on_demo else "paper_presets.csv")
        origin = "the demo's presets" if on_demo else "the paper's presets"
        if not on_demo and config.model != PAPER_MODEL:
            misfits.append("tuned for another model")
        if config.image_size:
            misfits.append("tuned at another image size")
        if on_demo and not config.data.source.startswith("demo"):
            misfits.append("tuned on other data")

    rows = _preferring(table, "method", config.method.name, "tent", misfits)
    rows = _preferring(rows, "setting", config.setting, None, misfits)
    preset = _for_mode(rows, config, sigma, _DEMO_STEPS if on_demo else _PAPER_STEPS, misfits) if rows else None
    if preset is None:
        wanted = f"{config.method.name} in mode {config.mode}"
        raise UserError(f"There is nothing for {wanted} among {origin}. Set learning_rate and clip_norm.")
    if preset.batch_size != config.batch_size:
        misfits.append(f"tuned for batch size {preset.batch_size}")
    misfits += [
        f"tuned with no {name} set"
        for name in ("pull", "adapts", "equaliser")
        if getattr(config, name) and not config.presets
    ]
    return Choice(preset, origin, tuple(misfits))


@functools.cache
def _built_in(name: str) -> list[Preset]:
    return read_presets(Path(__file__).parent / name)


def _for_mode(
    rows: Sequence[Preset], config: Config, sigma: float, tuned_steps: dict[str, int], misfits: list[str]
) -> Preset | None:
    mode = config.mode
    in_mode = {name: [row for row in rows if row.mode == name] for name in (mode, "plain", "clip")}
    if mode == "batch_clip" and not in_mode[mode] and in_mode["plain"]:
        misfits.append("the learning rate is that of mode plain, with C = 1")
        return dataclasses.replace(in_mode["plain"][0], clip_norm=1.0)
    if not in_mode[mode]:
        return None
    if mode != "dp":
        return min(in_mode[mode], key=lambda row: abs(row.batch_size - config.batch_size))

    candidates = [row for row in in_mode[mode] if row.noise == config.noise]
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
    if preset.noise != config.noise:
        misfits.append("derived for correlated noise, not tuned")
        preset = _for_correlated_noise(preset, in_mode["clip"], tuned_steps[preset.setting])
    return preset


def _for_correlated_noise(preset: Preset, noise_free: Sequence[Preset], steps: int) -> Preset:
    """η·C times the gain in piled-up noise, capped at its value without noise."""
    gain = Dynamics().piled_up_noise("independent", steps, steps) / Dynamics().piled_up_noise(
        "correlated", steps, steps
    )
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

"""The checks of the numbers that users pass. A traced number has no value yet, and passes."""

import math
import numbers
from typing import Any

import jax

CLIP_NORMS = (1e-30, 1e30)  # beyond them a float32 sum may underflow or overflow, by more than the noise hides


def check_number(name: str, value: Any, zero_allowed: bool = False) -> None:
    if not _is_traced(value) and not (_is_finite(value) and (value > 0 or (zero_allowed and value == 0))):
        raise ValueError(
            f"{name} must be a finite number {'of 0 or more' if zero_allowed else 'above 0'}, not {value}."
        )


def whole_count(name: str, value: Any) -> int:
    if not (_is_finite(value) and value > 0 and math.isclose(value, round(float(value)), rel_tol=3e-7)):
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value}.")
    return round(float(value))


def whole_steps(steps: Any) -> int:
    """A count such as epochs / sampling_rate. It is rounded up, unless it misses a whole number only by rounding."""
    check_number("steps", steps, zero_allowed=True)
    steps = float(steps)
    return round(steps) if math.isclose(steps, round(steps), rel_tol=3e-7) else math.ceil(steps)


def check_rate(value: Any) -> None:
    if not (_is_finite(value) and 0 < value <= 1):
        raise ValueError(
            f"sampling_rate must be above 0 and at most 1, not {value}: the expected batch size over the count of "
            "examples."
        )


def check_noise_fits(clip_norm: Any, noise_multiplier: Any) -> None:
    if _is_traced(clip_norm) or _is_traced(noise_multiplier):
        return
    if noise_multiplier and not CLIP_NORMS[0] <= float(clip_norm) <= CLIP_NORMS[1]:
        raise ValueError(
            f"With noise, clip_norm must be between {CLIP_NORMS[0]} and {CLIP_NORMS[1]}, not {clip_norm}: "
            "float32 cannot hold the sum. Scale the loss instead."
        )


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _is_finite(value: Any) -> bool:
    return (isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()) and math.isfinite(value)

"""The rule behind `learning_rate=auto`. It reads the model, σ, B and the stream's length, and no private image.

Distances are in nats of the margin between the two leading logits, which makes them comparable between models. An
image's speed is how far its clipped gradient, in the end, moves θ.
"""

import math
from typing import NamedTuple

from dptta_jax.adapt.dynamics import dynamics_of, steady_gain
from dptta_jax.adapt.modes import CLIPPING_MODES
from dptta_jax.adapt.release import gradient_weight
from dptta_jax.calibration.gradient_norms import GradientNorms
from dptta_jax.config.schema import Config
from dptta_jax.methods.entropies import LEAST_MARGIN_SCALE
from dptta_jax.methods.records import Objective

ASSUMED_IMAGES = 16_000  # where neither the stream nor a pull sets a length
# A preconditioned objective measures the model itself, and its gradients have length 1 at most.
PRECONDITIONED = GradientNorms(1.0, 1.0, 1)
_CLIP_SHARE = 0.25  # of the mean gradient's length, which a few long ones dominate: most are clipped
_UNCLIPPED = 0.5  # a shift makes gradients longer than those that were measured
_LONGEST_PILE = 4096  # steps; correlated noise hardly grows after them


class Limits(NamedTuple):
    noise: float  # the RMS that noise may move the margin by
    drift: float  # the speed is this over √images at most
    step: float  # the speed times B
    batch: int  # a smaller B is no faster


_USUAL, _PRECONDITIONED = Limits(2.5, 25.0, 100.0, 64), Limits(1.1, 12.0, 3.2, 16)


class StepSizes(NamedTuple):
    learning_rate: float
    clip_norm: float | None
    reasons: str


def step_sizes(config: Config, objective: Objective, norms: GradientNorms, steps: int | None) -> StepSizes:
    """`steps` is the longest run without a reset, if it is known. A `clip_norm` that is given stays."""
    batch, sigma = config.batch_size, config.noise_multiplier or 0.0
    speeds = _speed_limits(config, objective, steps)
    reason = min(speeds, key=speeds.__getitem__)

    typical = norms.gradient_norm
    own_clip = (
        1.0 if objective.preconditioner else _rounded(typical * (1 if config.mode == "batch_clip" else _CLIP_SHARE))
    )
    clip = (config.clip_norm or own_clip) if config.mode in CLIPPING_MODES else None
    if objective.preconditioner:
        length = min(clip or 1.0, 1.0)
    else:
        length = min(clip, typical / _UNCLIPPED) if clip and config.mode != "batch_clip" else typical / _UNCLIPPED
    length = clip if clip and sigma else length  # the noise follows C, however few gradients reach it
    gain = steady_gain(objective, length * math.hypot(sigma / batch, (batch * norms.size) ** -0.5))
    margin_scale = 1.0 if objective.preconditioner else max(norms.margin_scale, LEAST_MARGIN_SCALE)
    rate = speeds[reason] * batch / (length * gain * margin_scale)

    images = "public" if config.public_data else "synthetic"
    measured = f"the model's margin scale on {images} images"
    if not objective.preconditioner:
        measured = f"on {images} images the margin scale is {norms.margin_scale:.2g} and gradient norms {typical:.2g}"
    return StepSizes(
        _rounded(rate), clip, f"auto: {reason}; " + "in units of " * bool(objective.preconditioner) + measured
    )


def _speed_limits(config: Config, objective: Objective, steps: int | None) -> dict[str, float]:
    """By their reasons."""
    limits, batch, dynamics = (
        _PRECONDITIONED if objective.preconditioner else _USUAL,
        config.batch_size,
        dynamics_of(objective),
    )
    remembered = math.ceil(1 / objective.pull) if objective.pull else None
    span = min(filter(None, (steps, remembered)), default=math.ceil(ASSUMED_IMAGES / batch))
    stream = f"{span * batch:,} images"
    if span != steps:
        stream = f"the {stream} that the pull remembers" if remembered else f"an assumed {stream} (for more, set pull)"
    speeds = {
        f"limited by the length of one step of {batch} images": limits.step / max(batch, limits.batch),
        f"limited by the drift over {stream}": limits.drift / math.sqrt(span * batch),
    }
    if sigma := config.noise_multiplier:
        piled = min(span, _LONGEST_PILE) if config.noise == "correlated" else span
        noise = sigma / gradient_weight(objective) * dynamics.piled_up_noise(config.noise, piled, steps)
        speeds[f"limited by the noise of σ = {sigma:.3g} over {stream}"] = (
            limits.noise / noise / (1 - dynamics.momentum)
        )
    return speeds


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")

"""Joins an adaptation and a mode into a step."""

from typing import Literal, NamedTuple, get_args

from dptta_jax.adapt.adaptation import Adaptation
from dptta_jax.adapt.non_private_step import non_private_step, source_step
from dptta_jax.adapt.private_step import private_step
from dptta_jax.adapt.state import Batching, Step
from dptta_jax.methods.records import Selection

Mode = Literal["dp", "clip", "batch_clip", "plain", "source"]
MODES = get_args(Mode)
CLIPPING_MODES = ("dp", "clip", "batch_clip")


class Built(NamedTuple):
    step: Step
    adaptation: Adaptation
    batching: Batching


def step_for(
    adaptation: Adaptation, selection: Selection, mode: Mode, batching: Batching, noise: str, steps: int | None
) -> Step:
    if mode == "dp":
        return private_step(adaptation, batching, noise, steps)
    return (
        source_step(adaptation, batching)
        if mode == "source"
        else non_private_step(adaptation, selection, batching, mode)
    )

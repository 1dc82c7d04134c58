"""Joins a method and a mode into a step."""

from dptta_jax.adapt.network import Network
from dptta_jax.adapt.open_step import open_step, source_step
from dptta_jax.adapt.private_step import private_step
from dptta_jax.adapt.state import Batching, Step
from dptta_jax.methods.records import Method

MODES = ("dp", "clip", "batch_clip", "plain", "source")
CLIPPING_MODES = ("dp", "clip", "batch_clip")


def build_step(
    network: Network,
    method: Method,
    mode: str,
    batching: Batching,
    noise: str = "independent",
    steps: int | None = None,
) -> Step:
    if mode == "dp":
        return private_step(network, method.objective, batching, noise, steps)
    if mode == "source":
        return source_step(network, batching)
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, not {mode!r}.")
    return open_step(network, method, batching, mode)

"""From ε to σ and the privacy statement, with the stream's own repeats paid for."""

import functools
import math
from typing import Any

import numpy as np

from dptta_jax.config.schema import LIMITS, Config
from dptta_jax.data import identity
from dptta_jax.data.order import Stream
from dptta_jax.errors import UserError
from dptta_jax.privacy.accounting import calibrate, epsilon_for
from dptta_jax.privacy.repeats import repeat_cost
from dptta_jax.privacy.statement import privacy_statement
from dptta_jax.privacy.strategies import INDEPENDENT, Strategy


def noise_multiplier(config: Config, image_cost: float = 1.0) -> float:
    if config.mode != "dp":
        return 0.0
    if config.noise_multiplier is not None:
        return config.noise_multiplier
    if config.epsilon is None:
        raise UserError("epsilon must be a finite number above 0. For no privacy, use mode=clip or mode=plain.")
    return calibrate(config.epsilon, config.delta, image_cost * config.max_appearances)


def with_noise(
    config: Config, stream: Stream | None, strategy: Strategy | None
) -> tuple[Config, dict[str, Any] | None]:
    """`strategy` is that of a lone gradient phase. In any other recipe two repeats may meet in one sum."""
    if limits := [name for name in LIMITS if getattr(config, name) is not None]:
        raise UserError(f"{limits[0]} is a filter, which mode dp does not allow. Unset it, or use mode=plain.")
    image_cost, photo_cost = _repeat_costs(stream, config.setting, strategy) if stream else (1.0, None)
    if stream:
        identity.check_appearances(stream, config.max_appearances)
    sigma, epsilon = noise_multiplier(config, image_cost), config.epsilon
    if epsilon is None or config.noise_multiplier is not None:
        epsilon = epsilon_for(sigma / (image_cost * config.max_appearances), config.delta)
    # Under enough noise ε is 0, which the field does not allow; a larger one is true as well.
    config = config.updated(
        {"noise_multiplier": sigma, "epsilon": max(epsilon, 1e-29) if math.isfinite(epsilon) else None}
    )
    if config.epsilon is None or config.noise_seed is not None:
        return config, None
    repeats = config.max_appearances, image_cost, photo_cost, config.data.ids
    return config, privacy_statement(sigma, config.delta, config.noise, *repeats)


def episodes(stream: Stream, setting: str) -> list[range]:
    """The batches between two resets."""
    starts = stream.starts if setting == "episodic" else (0,)
    return [range(start, end) for start, end in zip(starts, (*starts[1:], stream.steps), strict=True)]


@functools.lru_cache(maxsize=64)
def _repeat_costs(stream: Stream, setting: str, strategy: Strategy | None) -> tuple[float, float | None]:
    """The factors on μ for the stream's repeats of an image, and of a photo if it shows one in several versions."""

    def cost(numbers: np.ndarray) -> float:
        epochs = [numbers[episode.start : episode.stop] for episode in episodes(stream, setting)]
        return repeat_cost(epochs if strategy else [epoch.reshape(1, -1) for epoch in epochs], strategy or INDEPENDENT)

    images, photos = identity.image_numbers(stream), identity.photo_numbers(stream)
    return cost(images), cost(photos) if len(np.unique(photos)) < len(np.unique(images)) else None

"""What the queries share: clipping a part of a measure, shrinking an estimate by its noise, and changing the head."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.methods.inputs import Context

FEWEST_PRESENT = 0.25  # of the images. With more blank frames, a round decides nothing


def clipped(vector: jax.Array, norm: Any) -> jax.Array:
    """In units of `norm`, and of length 1 at most."""
    return vector / jnp.maximum(jnp.linalg.norm(vector), norm)


def shrunk(value: Any, noise: Any, usual: float) -> Any:
    """The posterior mean of a number that is usually within `usual` of 0."""
    return value * usual**2 / (usual**2 + noise**2)


def james_stein(vector: np.ndarray, noise_power: float) -> np.ndarray:
    """Less the share of its squared length that noise would have by itself."""
    return vector * max(0.0, 1 - noise_power / (np.square(vector).sum() + 1e-30))


def share_present(shares: np.ndarray, noise: float) -> float:
    """Of the images, from their mean probabilities. Blank and unreadable ones add nothing to those."""
    return float(np.clip(1 + shrunk(shares.sum() - 1, noise * np.sqrt(shares.size), 0.3), 0.01, 1.5))


def head_plus(context: Context, part: str, change: np.ndarray) -> dict[str, np.ndarray]:
    """The candidate's `weight` or `bias` of the head, with `change` added. That has a row for each logit in play."""
    name = f"{context.anatomy.head}.{part}"
    tensor = np.array(context.candidate[name], np.float32)
    if len(tensor) == 1:  # one output z stands for the logits 0 and z
        return {name: tensor + np.reshape(change[1] - change[0], tensor.shape)}
    tensor[list(context.anatomy.classes or range(len(tensor)))] += change.reshape(-1, *tensor.shape[1:])
    return {name: tensor}

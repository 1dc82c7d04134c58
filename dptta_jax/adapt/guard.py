"""The guard: it goes back to the source model when θ no longer tells public images apart as the source does.

It reads θ and public or made-up images alone, so it costs no privacy.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dptta_jax.adapt.network import Network
from dptta_jax.trees import PyTree

WITNESSES = 8
IMAGES_BETWEEN_CHECKS = 256
LEAST_LIKENESS = 0.25
_SLOWER, _FASTER = 0.5, 1.02  # the pace after a check that fails, and after one that passes


class Watch(NamedTuple):
    pace: jax.Array  # a factor on η, of 1 at most
    rollbacks: jax.Array


def first_watch() -> Watch:
    return Watch(jnp.float32(1), jnp.int32(0))


def rollbacks_of(watch: Watch | None) -> int:
    return 0 if watch is None else int(watch.rollbacks)


def likeness(source: jax.Array, adapted: jax.Array) -> jax.Array:
    """Of logits [images, classes]: how much of the source's differences between images is left, as a share of all that
    the model says. It is 1 for the source at any temperature, and 0 for a model that is constant or random.
    """
    source, adapted = (logits - logits.mean(1, keepdims=True) for logits in (source, adapted))
    differences = source - source.mean(0)
    now, before = ((differences * logits).sum() / jnp.linalg.norm(logits) for logits in (adapted, source))
    return jnp.where(before > 0, now / before, 1)


def is_sound(network: Network, params: PyTree, theta: jax.Array, witnesses: jax.Array) -> jax.Array:
    """What the statistics fold in is left out: it suits the stream, and is meant to distort any other image."""

    def logits(theta: jax.Array) -> jax.Array:
        return jax.lax.map(lambda image: network.output(params, network.tensors(theta), image).logits, witnesses)

    return likeness(*jax.lax.map(logits, jnp.stack([network.source, theta]))) >= LEAST_LIKENESS


def after_check(watch: Watch, sound: jax.Array) -> Watch:
    return Watch(jnp.minimum(watch.pace * jnp.where(sound, _FASTER, _SLOWER), 1), watch.rollbacks + ~sound)

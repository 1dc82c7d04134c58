"""The guard: it goes back to the source model when θ no longer tells a few images apart as the source does.

It reads θ and synthetic or public images alone, so it costs no privacy. They take turns, so that no step is slow.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dptta_jax.adapt.network import Network
from dptta_jax.trees import PyTree

GUARD_IMAGES = 8
LEAST_SIMILARITY = 0.25
_IMAGES_A_LOOK = 16  # of the stream, for each forward pass of one of its own
_SLOWER = 0.5  # the pace after a check that fails
_FASTER = 1.02 ** (1 / 256)  # and after each image of one that passes


class Reference(NamedTuple):
    images: PyTree
    logits: PyTree  # the source model's


class Watch(NamedTuple):
    pace: jax.Array  # a factor on η, of 1 at most
    rollbacks: jax.Array
    logits: jax.Array  # of each of its images, when it was last asked about


def first_watch(reference: Reference) -> Watch:
    return Watch(jnp.float32(1), jnp.int32(0), jnp.asarray(reference.logits))


def rollbacks_of(watch: Watch | None) -> int:
    return 0 if watch is None else int(watch.rollbacks)


def steps_between_checks(batch_size: int) -> int:
    return max(1, _IMAGES_A_LOOK // batch_size)


def logits_at(network: Network, params: PyTree, theta: PyTree, images: PyTree) -> jax.Array:
    """What the statistics fold in is left out: it suits the stream, and is meant to distort any other image."""
    return jax.lax.map(lambda image: network.output(params, network.tensors(theta), image).logits, images)


def similarity(source: jax.Array, adapted: jax.Array) -> jax.Array:
    """Of logits [images, classes]: how much of the source's differences between images is left, as a share of all that
    the model says. It is 1 for the source at any temperature, and 0 for a model that is constant or random.
    """
    source, adapted = (logits - logits.mean(1, keepdims=True) for logits in (source, adapted))
    differences = source - source.mean(0)
    now, before = ((differences * logits).sum() / jnp.linalg.norm(logits) for logits in (adapted, source))
    return jnp.where(before > 0, now / before, 1)


def checked(
    watch: Watch, reference: Reference, network: Network, params: PyTree, theta: jax.Array, steps: jax.Array, size: int
) -> tuple[Watch, jax.Array]:
    """The watch after this step's turn of its images, and whether θ is sound. `size` is the batch's."""
    count, between = len(reference.images), steps_between_checks(size)
    looks = min(count, math.ceil(size / _IMAGES_A_LOOK))
    turn = (steps // between % count * looks + jnp.arange(looks)) % count
    logits = watch.logits.at[turn].set(logits_at(network, params, theta, jnp.asarray(reference.images)[turn]))
    sound = similarity(reference.logits, logits) >= LEAST_SIMILARITY
    pace = jnp.minimum(watch.pace * jnp.where(sound, _FASTER ** (size * between), _SLOWER), 1)
    return Watch(pace, watch.rollbacks + ~sound, jnp.where(sound, logits, reference.logits)), sound

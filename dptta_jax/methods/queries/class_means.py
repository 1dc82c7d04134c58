"""Class means: turns each row of the head toward the mean features of the images that it is given.

It follows `matching`, since the means of a collapsed model would entrench the collapse. The first rounds find the
features' centre and their usual distance from it, which is the clip norm of the later ones.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.methods.inputs import Anatomy, Context, Observation, Release
from dptta_jax.methods.phases import Query
from dptta_jax.methods.queries.common import clipped, head_plus

ROUNDS = (0.05, 0.15, 0.8)  # their parts of the budget
_CENTRING = 2  # rounds
_LOG_RANGE = 4.0  # of the distance, around the last estimate
_FEATURES, _COUNT, _DISTANCE = 0.9, 0.3, 0.31  # weights, whose squares add up to 1 at most
_SHARP = 3.0  # an image counts in full once its margin is a third of the range of its logits
_APART = 0.4  # how far a class's mean usually is from the centre, in clip norms
_BLEND = 0.7  # the length of what is added to a row, over the row's own


class Means(NamedTuple):
    centre: np.ndarray
    distance: Any
    rows: np.ndarray  # to be added to the head's weight
    bias: np.ndarray
    rounds: int = 0


def class_means() -> Query:
    return Query(_measure, _update, _init, _propose)


def features_of(anatomy: Anatomy) -> int:
    """How many the head reads."""
    return np.shape(anatomy.tensors[f"{anatomy.head}.weight"])[1]


def _init(context: Context) -> Means:
    rows = np.zeros((context.num_classes, features_of(context.anatomy)), np.float32)
    return Means(rows[0], np.sqrt(rows.shape[1]) / 2, rows, rows[:, 0])


def _measure(state: Means, observation: Observation) -> tuple[jax.Array, ...]:
    logits, features = observation.output
    logits += state.rows @ features + state.bias
    first, second = jax.lax.top_k(logits, 2)[0]
    sure = jnp.tanh(_SHARP * (first - second) / (first - logits.min() + 1e-9))
    is_centring, counted = state.rounds < _CENTRING, ~observation.is_blank
    given = jax.nn.one_hot(jnp.where(is_centring, 0, logits.argmax()), len(logits)) * jnp.where(is_centring, 1, sure)
    offset = features - state.centre
    distance = jnp.linalg.norm(offset) + 1e-9
    direction = clipped(offset, jnp.where(state.rounds == 0, distance, state.distance))  # there is no clip norm yet
    log_distance = jnp.clip(jnp.log(distance / state.distance) / _LOG_RANGE, -1, 1)
    parts = (_FEATURES * jnp.outer(given, direction), _COUNT * given, _DISTANCE * log_distance)
    return tuple(counted * part for part in parts)


def _update(state: Means, release: Release, context: Context) -> Means:
    sums, shares = release.mean[0] / _FEATURES, (release.mean[1] / _COUNT).clip(1 / release.images)
    if state.rounds < _CENTRING:
        present = max(shares[0], 0.25)
        distance = state.distance * np.exp(_LOG_RANGE * np.clip(release.mean[2] / _DISTANCE / present, -1, 1))
        centre = state.centre + sums[0] / present * (state.distance if state.rounds else distance)
        return state._replace(centre=centre, distance=distance, rounds=state.rounds + 1)

    means = sums / shares[:, None]
    error = 1 / (shares * release.images) + means.shape[1] * np.square(release.noise / _FEATURES / shares)
    trust = 1 / (1 + error / _APART**2)
    middle = np.average(means, 0, trust)  # it weighs the classes alike, however skewed the stream is
    directions = (means - middle) / (np.linalg.norm(means - middle, axis=1, keepdims=True) + 1e-9)
    rows = _BLEND * trust[:, None] * directions * _row_lengths(context)
    # What a class gains is zero midway between the middle and its own mean.
    bias = -(rows * (state.centre + state.distance * (middle + means) / 2)).sum(1)
    return state._replace(rows=rows, bias=bias, rounds=state.rounds + 1)


def _row_lengths(context: Context) -> np.ndarray:
    weight = jnp.asarray(context.candidate[f"{context.anatomy.head}.weight"], jnp.float32)
    rows = np.asarray(context.anatomy.logits_of(weight.reshape(len(weight), -1).T)).T
    return np.linalg.norm(rows - rows.mean(0), axis=1, keepdims=True)


def _propose(state: Means, context: Context) -> dict[str, np.ndarray]:
    return head_plus(context, "weight", state.rows) | head_plus(context, "bias", state.bias)

"""Matches a stated class mix: moves the head's bias until the classes are predicted about as often as they occur.

The mix may be rough, so a gap within a slack is left. And a round's step is in proportion to the gap, so a model that
is sure of its answers hardly moves for a mix that is somewhat wrong.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.methods.inputs import Context, Observation, Release
from dptta_jax.methods.phases import Query
from dptta_jax.methods.queries.common import head_plus, share_present, shrunk

SLACK = 0.25  # of the logarithm of a small share
_LONGEST_STEP = 1.5  # in the same units
_STEP = 0.5  # standard deviations of the logits, for each of those units
_USUAL_SPREAD, _LOG_RANGE = 1.5, 2.0  # of that standard deviation
_COUNTS, _SPREAD = 0.96, 0.28  # weights, whose squares add up to 1


class Matching(NamedTuple):
    mix: np.ndarray
    bias: np.ndarray  # to be added
    pace: np.ndarray  # halved for a class whenever it overshoots
    last_step: np.ndarray
    log_spread: float = 0.0  # the mean over the rounds so far
    rounds: int = 0


def match_mix(mix: Sequence[float]) -> Query:
    zeros = np.zeros(len(mix), np.float32)
    first = Matching(np.array(mix, np.float32), zeros, zeros + 1, zeros)
    return Query(_measure, _update, lambda context: first, _propose)


def _measure(state: Matching, observation: Observation) -> tuple[jax.Array, jax.Array]:
    logits, counted = observation.output.logits, ~observation.is_blank
    predicted = jax.nn.one_hot((logits + state.bias).argmax(), len(logits))
    log_spread = jnp.clip(jnp.log(logits.std() / _USUAL_SPREAD) / _LOG_RANGE, -1, 1)
    return counted * _COUNTS * predicted, counted * _SPREAD * log_spread


def _update(state: Matching, release: Release, context: Context) -> Matching:
    mix, rounds = state.mix, state.rounds + 1
    present = share_present(release.mean[0] / _COUNTS, release.noise / _COUNTS)
    shares, noise = release.mean[0] / _COUNTS / present, release.noise / _COUNTS / present
    images = release.images * present
    log_spread = state.log_spread + (release.mean[1] / _SPREAD * _LOG_RANGE - state.log_spread) / rounds
    spread = _USUAL_SPREAD * np.exp(shrunk(log_spread, release.noise / _SPREAD * _LOG_RANGE / np.sqrt(rounds), 0.7))

    floor = 2 / images + 2 * noise
    gap = np.log((mix + floor) / (shares.clip(0) + floor))
    allowed = SLACK * (1 - mix) + np.sqrt(noise**2 + mix * (1 - mix) / images) / (mix + floor)
    step = np.sign(gap) * (np.abs(gap) - allowed).clip(0, _LONGEST_STEP) * (present > 0.25)
    pace = state.pace * np.where(step * state.last_step < 0, 0.5, 1)
    return Matching(mix, state.bias + _STEP * spread * pace * step, pace, step, log_spread, rounds)


def _propose(state: Matching, context: Context) -> dict[str, np.ndarray]:
    return head_plus(context, "bias", state.bias)

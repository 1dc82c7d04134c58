"""Matches a stated class mix: moves the head's bias until the classes are predicted about as often as they occur.

The mix may be rough. So nothing moves until some class is off by more than roughness explains, and even then a gap
within a slack is left. Gaps are the logarithm of a stated share over the predicted one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.methods.inputs import Context, Observation, Release
from dptta_jax.methods.phases import Query
from dptta_jax.methods.queries.common import FEWEST_PRESENT, head_plus, share_present, shrunk

DOMINANT = 2 / 3  # a class's share
_RARER = 1.5  # the factor by which a rough share may be wrong
_SLACK, _LONGEST_STEP = 0.2, 1.5
_ROUGH = (0.55, 1.0)  # the largest gap at which steps begin, and at which they have their whole length
_STEP = 0.65  # standard deviations of the logits, for a gap of 1
_USUAL_SPREAD, _LOG_RANGE = 1.5, 2.0  # of that standard deviation
_COUNTS, _SPREAD = 0.96, 0.28  # weights, whose squares add up to 1


class Matching(NamedTuple):
    mix: np.ndarray  # as stated; after the first round, as aimed at
    bias: np.ndarray  # to be added
    pace: np.ndarray  # halved for a class whenever it overshoots
    last_step: np.ndarray
    log_spread: float = 0.0  # the mean over the rounds so far
    rounds: int = 0
    evidence: float = 0.0  # that the model is at fault and not the mix, from 0 to 1


def match_mix(mix: Sequence[float]) -> Query:
    zeros = np.zeros(len(mix), np.float32)
    first = Matching(np.array(mix, np.float32), zeros, zeros + 1, zeros)
    return Query(_measure, _update, lambda context: first, _propose, done=_is_done, report=_report)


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
    aim = mix if state.rounds else _aim(mix, shares)
    stated_gap, gap = (np.log((one + floor) / (shares.clip(0) + floor)) for one in (mix, aim))
    doubt = np.sqrt(noise**2 + mix * (1 - mix) / images) / (mix + floor)
    room = np.maximum(1 - mix, 0.05)  # a share near 1 cannot be off by a large factor
    # The first round alone decides, or noise would have a new chance in each. It allows for the largest of K draws.
    largest = ((np.abs(stated_gap) - doubt * np.sqrt(1 + np.log(len(mix)))) / room).max()
    evidence = state.evidence if state.rounds else np.interp(largest, _ROUGH, (0, 1))
    slack = room * np.interp(evidence, (0, 1), (_ROUGH[0], _SLACK))
    step = evidence * np.sign(gap) * (np.abs(gap) - doubt - slack).clip(0, _LONGEST_STEP) * (present > FEWEST_PRESENT)
    pace = state.pace * np.where(step * state.last_step < 0, 0.5, 1)
    return Matching(aim, state.bias + _STEP * spread * pace * step, pace, step, log_spread, rounds, evidence)


def _aim(mix: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """An answer that leaves a dominant class is seldom right. If some must, the others are taken at their rarest."""
    is_dominant = mix > DOMINANT
    return (mix + (_RARER - 1) * is_dominant) / _RARER if (is_dominant & (shares > mix)).any() else mix


def _propose(state: Matching, context: Context) -> dict[str, np.ndarray]:
    return head_plus(context, "bias", state.bias)


def _is_done(state: Matching) -> bool:
    return bool(state.rounds and not state.evidence)


def _report(state: Matching) -> dict[str, float]:
    return {"evidence": state.evidence}

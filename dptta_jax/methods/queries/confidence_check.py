"""The checks of gradient steps among few classes, and of a new head.

A model's *confidence* is the mean of Σp². Its *crowding* is the squared distance of its mean prediction from the stated
class mix, or from an even one. Confidence less crowding is the information of the predictions, in Gini's form.

Information alone would not do. On a stream of mostly one class, a model that has been ruined spreads its answers over
the classes, and so has more of it. So steps must gain confidence, and any change in crowding counts against them.
Each image's change is clipped, so a collapse from one class into another looks like a fall in crowding. It shows as a
*rise* in the share of that other class.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.methods.inputs import Context, Observation, Release
from dptta_jax.methods.phases import Query
from dptta_jax.methods.queries import verdicts
from dptta_jax.methods.queries.common import FEWEST_PRESENT, clipped, share_present, shrunk
from dptta_jax.methods.queries.verdicts import Check, binned

_OF_STEPS, _OF_A_HEAD = 0.25, 0.7  # the *reach*: the clip norm of one image's change in confidence
# In units of the reach: the gain that does not yet count, the spread of one image's gain, how far the true gain drifts
# between two online checks, and the usual change in crowding.
_MARGIN, _BY_IMAGE, _DRIFT, _USUAL_CROWDING = 0.015, 0.35, 0.012, 0.2
_MORE_CROWDING, _LESS_CROWDING = 2.0, 0.3  # what a unit of each costs
_CLIPPED = 0.04  # this much more crowding costs double: the reach clips most of a collapse away
_RISE = 5.0  # what the square of the largest rise in one class's share costs
_WEIGHTS = np.array([0.68, 0.6, 0.45])  # of the three parts of a measure, which are seldom all at their largest
_PARTS = ("confidence", "crowding")


class _Found(NamedTuple):
    confidence: np.ndarray
    doubt: float
    crowding: np.ndarray
    crowding_doubt: float
    predictions: np.ndarray  # the mean ones of all three models, at least
    rise: np.ndarray  # the largest in any class's mean prediction, at least


def confidence_check(names: Sequence[str] | None = None, pooled_with: str | None = None) -> Query:
    """Keeps a candidate that is surer than the source, with its answers spread over the classes as before.

    Args:
        names: of the classes. With them, it notes when the predictions look collapsed.
        pooled_with: its own phase's name, if the candidate changes slowly, so that the last check still counts.
    """

    def update(state: Check, release: Release, context: Context) -> Check:
        if (found := _found(state, release, _OF_STEPS)) is None:
            return state
        found = _pooled(found, context.reports.get(pooled_with or "", {}))
        crowding = shrunk(found.crowding, found.crowding_doubt, _USUAL_CROWDING * _OF_STEPS)
        costs = np.where(crowding > 0, _MORE_CROWDING * (1 + crowding / _CLIPPED), -_LESS_CROWDING)
        gains = found.confidence - np.maximum(costs * crowding, _RISE * found.rise**2)
        parts = np.array([found.confidence, found.crowding, found.rise])
        state = state._replace(gains=gains, parts=parts, doubt=found.doubt)
        return verdicts.decided(state, _MARGIN * _OF_STEPS, found.predictions)

    report = functools.partial(verdicts.report, parts=(*_PARTS, "rise"), names=names)
    return Query(_measure_of(_OF_STEPS), update, _first, keep=verdicts.keep, report=report)


def mix_check(mix: Sequence[float]) -> Query:
    """Keeps a head unless its predictions are clearly further from the mix than the kept model's."""

    def update(state: Check, release: Release, context: Context) -> Check:
        if (found := _found(state, release, _OF_A_HEAD, mix)) is None:
            return state
        gains, doubt = -found.crowding, found.crowding_doubt
        return state._replace(gains=gains, doubt=doubt, verdict=int(gains[0] - gains[1] < -_MARGIN - 2 * doubt))

    return Query(_measure_of(_OF_A_HEAD), update, _first, keep=verdicts.keep, report=verdicts.report)


def _first(context: Context) -> Check:
    has_kept = verdicts.has_kept(context)
    return Check(has_kept, _WEIGHTS * ([0.75, 0.75, 1] if has_kept else 1), parts=np.zeros((3, 2)))


@functools.cache
def _measure_of(reach: float) -> Callable[[Check, Observation], Any]:
    def measure(state: Check, observation: Observation) -> tuple[jax.Array, ...]:
        chances = jax.nn.softmax(jnp.stack([output.logits for output in verdicts.outputs(observation)]))
        confidences, shares = jnp.square(chances).sum(1), binned(chances)
        parts = (
            jnp.clip((confidences[:2] - confidences[2]) / reach, -1, 1),
            jax.vmap(clipped, (0, None))(shares[:2] - shares[2], math.sqrt(2) * reach),
            shares[2],
        )
        return tuple(~observation.is_blank * weight * part for weight, part in zip(state.weights, parts, strict=True))

    return measure


def _found(state: Check, release: Release, reach: float, mix: Sequence[float] | None = None) -> _Found | None:
    """None if nearly all the images are blank."""
    present = share_present(release.mean[2] / state.weights[2], release.noise / state.weights[2])
    if present < FEWEST_PRESENT:
        return None
    units = np.array([reach, math.sqrt(2) * reach, 1]) / state.weights / present
    (confidence, changes, source), noises = map(np.multiply, release.mean, units), release.noise * units
    gap = source - (source.mean() if mix is None else binned(np.array(mix)))
    crowding = 2 * changes @ gap + np.square(changes).sum(1) - len(gap) * noises[1] ** 2
    crowding_doubt = 2 * math.hypot(noises[1] * np.linalg.norm(gap), noises[2] * np.linalg.norm(changes[0]))
    for pair in (confidence, changes, crowding):
        pair[1] *= state.has_kept  # or it is known to be zero
    doubt = math.hypot(noises[0], _BY_IMAGE * reach / math.sqrt(release.images * present))
    predictions, rise = np.vstack([source + changes, source]) - 2 * noises[2], (changes.max(1) - noises[1]).clip(0)
    return _Found(confidence, doubt, crowding, crowding_doubt, predictions, rise)


def _pooled(found: _Found, before: Mapping[str, Any]) -> _Found:
    """With the last check's report, as a Kalman filter would."""
    if not before.get("doubt"):
        return found
    weight = 1 / (1 + found.doubt**2 / (before["doubt"] ** 2 + (_DRIFT * _OF_STEPS) ** 2))
    was_kept = {True: (1, 0), False: (0, 1), "source": (0, 0)}[before["verdict"]]
    pooled = {
        name: weight * getattr(found, name) + (1 - weight) * (np.array([(1, 0), was_kept]) @ before[name])
        for name in _PARTS
    }
    return found._replace(**pooled, doubt=found.doubt * weight**0.5, crowding_doubt=found.crowding_doubt * weight**0.5)

"""The released check: it compares the candidate and the kept model with the source, on unlabelled images.

A model's *confidence* is the mean of Σp². Its *crowding* is the squared distance of its mean prediction from the stated
class mix, or from an even one. Confidence less crowding is the information of the predictions, in Gini's form.

Information alone would not do. On a stream of mostly one class, a model that has been ruined spreads its answers over
the classes, and so has more of it. So a model must gain confidence, and less crowding counts in its favour only when
something else says that the crowding was wrong: a stated mix, or a shift that shows in the first layers.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.methods.inputs import Context, Observation, Release, Tensors
from dptta_jax.methods.phases import Query, Verdict
from dptta_jax.methods.queries.common import clipped, share_present, shrunk

_BINS = 32  # more classes share these, so that the noise does not grow with their count
_DEVIATIONS = 1.5  # a gain must be above the margin by so many of its standard deviations
# In units of `reach`: that margin, the spread of one image's gain, how far the true gain drifts between two online
# checks, and the usual change in crowding.
_MARGIN, _BY_IMAGE, _DRIFT, _USUAL_CROWDING = 0.015, 0.35, 0.012, 0.2
_MORE_CROWDING, _LESS_CROWDING = -2.0, -0.3  # what a unit of each is worth, unless there is evidence of a collapse
_UNCROWDING = 0.55  # and what less of it is worth with such evidence, among many classes
_TOO_SURE = (0.8, 0.9)  # a source that is this confident has not collapsed: the stream is skewed
_FEWEST_PRESENT = 0.25
_WEIGHTS = np.array([0.68, 0.6, 0.45, 0.2])  # of the four parts of a measure, which are seldom all at their largest
_VERDICTS: tuple[Verdict, ...] = (False, True, "source")


class Check(NamedTuple):
    """Each pair is of the candidate and the kept model, against the source."""

    reach: float
    has_kept: bool  # the kept model is not the source
    weights: np.ndarray
    gains: np.ndarray
    changes: np.ndarray  # in confidence, and in crowding
    doubt: float = math.inf  # the standard deviation of a gain
    verdict: int = 0  # its place in `_VERDICTS`
    largest: tuple[int, float] = (0, 0.0)  # the class that the served model gives most images to, and their share


class _Found(NamedTuple):
    confidence: np.ndarray
    doubt: float
    crowding: np.ndarray
    crowding_doubt: float
    source_confidence: float  # at most
    predictions: np.ndarray  # the mean ones of all three models, at least


def check(
    reach: float = 0.7,
    mix: Sequence[float] | None = None,
    names: Sequence[str] | None = None,
    shifted: Callable[[Tensors], float] = lambda tensors: 0.0,
    pooled_with: str | None = None,
    margin: float | None = None,
) -> Query:
    """Keeps a candidate that is clearly better than the source, and no worse than the kept model.

    Args:
        reach: the clip norm of one image's change in confidence. The gentler a proposal, the smaller it can be.
        names: of the classes. With them and no mix, it notes when the predictions look collapsed.
        shifted: `shifted(tensors)` says, from 0 to 1, how surely a model's tensors show a shift of the images.
        pooled_with: its own phase's name, if the candidate changes slowly, so that the last check still counts.
        margin: the gain that does not yet count. By default it is a small part of `reach`.
    """

    def update(state: Check, release: Release, context: Context) -> Check:
        if (found := _found(state, release, mix)) is None:
            return state
        found = _pooled(found, context.reports.get(pooled_with or "", {}), reach)
        gains, doubt = _gains(found, reach, _worth_of_less_crowding(found, context, shifted) if mix is None else 1.0)
        verdict = _verdict(gains[0], gains[1] if state.has_kept else None, doubt, margin or _MARGIN * reach)
        served = found.predictions[{True: 0, False: 1, "source": 2}[verdict]]
        largest = (int(served.argmax()), served.max())
        changes = np.array([found.confidence, found.crowding])
        return Check(*state[:3], gains, changes, doubt, _VERDICTS.index(verdict), largest)

    def report(state: Check) -> dict[str, Any]:
        note = _collapse_note(*state.largest, names) if names and mix is None else None
        changes = dict(zip(("confidence", "crowding"), state.changes, strict=True))
        return _report(state) | changes | ({"note": note} if note else {})

    return Query(_measure, update, lambda context: _first(reach, context), keep=_keep, report=report)


def mix_check(mix: Sequence[float]) -> Query:
    """Keeps a head unless its predictions are clearly further from the mix than the kept model's."""

    def update(state: Check, release: Release, context: Context) -> Check:
        if (found := _found(state, release, mix)) is None:
            return state
        gains, doubt = -found.crowding, found.crowding_doubt
        return state._replace(gains=gains, doubt=doubt, verdict=int(gains[0] - gains[1] > -_MARGIN - 2 * doubt))

    return Query(_measure, update, lambda context: _first(0.7, context), keep=_keep, report=_report)


def _first(reach: float, context: Context) -> Check:
    has_kept = any(tensor is not context.anatomy.tensors[name] for name, tensor in context.kept.items())
    return Check(reach, has_kept, _WEIGHTS * ([0.75, 0.75, 1, 1] if has_kept else 1), np.zeros(2), np.zeros((2, 2)))


def _measure(state: Check, observation: Observation) -> tuple[jax.Array, ...]:
    outputs = (observation.output, observation.kept_output, observation.source_output)
    chances = jax.nn.softmax(jnp.stack([output.logits for output in outputs]))
    confidences, binned = jnp.square(chances).sum(1), _binned(chances)
    parts = (
        jnp.clip((confidences[:2] - confidences[2]) / state.reach, -1, 1),
        jax.vmap(clipped, (0, None))(binned[:2] - binned[2], math.sqrt(2) * state.reach),
        binned[2],
        2 * confidences[2] - 1,
    )
    return tuple(~observation.is_blank * weight * part for weight, part in zip(state.weights, parts, strict=True))


def _binned(shares: Any) -> Any:
    bins = min(shares.shape[-1], _BINS)
    return shares @ np.float32(np.arange(shares.shape[-1])[:, None] % bins == np.arange(bins))


def _found(state: Check, release: Release, mix: Sequence[float] | None) -> _Found | None:
    """None if nearly all the images are blank."""
    present = share_present(release.mean[2] / state.weights[2], release.noise / state.weights[2])
    if present < _FEWEST_PRESENT:
        return None
    units = np.array([state.reach, math.sqrt(2) * state.reach, 1, 1]) / state.weights / present
    (confidence, changes, source, sure), noises = map(np.multiply, release.mean, units), release.noise * units
    gap = source - (source.mean() if mix is None else _binned(np.array(mix)))
    crowding = 2 * changes @ gap + np.square(changes).sum(1) - len(gap) * noises[1] ** 2
    crowding_doubt = 2 * math.hypot(noises[1] * np.linalg.norm(gap), noises[2] * np.linalg.norm(changes[0]))
    for pair in (confidence, changes, crowding):
        pair[1] *= state.has_kept  # or it is known to be zero
    doubt = math.hypot(noises[0], _BY_IMAGE * state.reach / math.sqrt(release.images * present))
    predictions = np.vstack([source + changes, source]) - 2 * noises[2]
    return _Found(confidence, doubt, crowding, crowding_doubt, (sure + noises[3] + 1) / 2, predictions)


def _pooled(found: _Found, before: Mapping[str, Any], reach: float) -> _Found:
    """With the last check's report, as a Kalman filter would."""
    if not before.get("doubt"):
        return found
    weight = 1 / (1 + found.doubt**2 / (before["doubt"] ** 2 + (_DRIFT * reach) ** 2))
    was_kept = {True: (1, 0), False: (0, 1), "source": (0, 0)}[before["verdict"]]
    pooled = {
        name: weight * getattr(found, name) + (1 - weight) * (np.array([(1, 0), was_kept]) @ before[name])
        for name in ("confidence", "crowding")
    }
    return found._replace(**pooled, doubt=found.doubt * weight**0.5, crowding_doubt=found.crowding_doubt * weight**0.5)


def _worth_of_less_crowding(found: _Found, context: Context, shifted: Callable[[Tensors], float]) -> np.ndarray:
    # With few classes, a stream is too often skewed for its crowding to be evidence.
    most = _UNCROWDING * (1 - 2 / context.num_classes) * np.interp(found.source_confidence, _TOO_SURE, (1, 0))
    return _LESS_CROWDING + (most - _LESS_CROWDING) * np.array([shifted(context.candidate), shifted(context.kept)])


def _gains(found: _Found, reach: float, worth_of_less: Any) -> tuple[np.ndarray, float]:
    """And their standard deviation."""
    crowding, doubt = (
        shrunk(one, found.crowding_doubt, _USUAL_CROWDING * reach) for one in (found.crowding, found.crowding_doubt)
    )
    gains = found.confidence + _MORE_CROWDING * crowding.clip(0) + worth_of_less * (-crowding).clip(0)
    return gains, math.hypot(found.doubt, doubt * np.max(worth_of_less, initial=0))


def _verdict(candidate: float, kept: float | None, doubt: float, margin: float) -> Verdict:
    if candidate > max(margin + _DEVIATIONS * doubt, (kept or 0) - doubt / 2):
        return True
    is_worse = candidate < -margin - 2 * _DEVIATIONS * doubt if kept is None else kept <= 0
    return "source" if is_worse else False


def _keep(state: Check) -> Verdict:
    return _VERDICTS[int(state.verdict)]


def _report(state: Check) -> dict[str, Any]:
    return {"gain": state.gains[0], "gain_of_kept": state.gains[1], "doubt": state.doubt, "verdict": _keep(state)}


def _collapse_note(number: int, share: float, names: Sequence[str]) -> str | None:
    if share < min(0.75, max(0.3, 2.5 / len(names))):
        return None
    name = repr(names[int(number)]) if len(names) <= _BINS else "a few classes"
    example = "NAME=90,NAME=10" if len(names) == 2 else "NAME=SHARE,NAME=SHARE,..."
    return (
        f"The model gives {min(share, 1):.0%} of the images or more to {name}. If that is more than there really are, "
        f"stating the classes' rough shares would help: class_mix={example}, or even, or a file."
    )

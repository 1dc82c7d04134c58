"""The released check: it compares the candidate with the kept model and with the source, on unlabelled images.

Of each model it releases the *confidence*, the mean of Σp², and the mean prediction p̄. Its *crowding* is the squared
distance of p̄ from the stated class mix, or from an even one. Confidence less crowding is the information of the
predictions, in Gini's form, whose noise is known.

Information alone would not do. On a stream of mostly one class, a model that has been ruined spreads its answers over
the classes, and so has more of it. So a model must gain confidence, and less crowding counts in its favour only when
something else says that the crowding was wrong: a stated mix, or a shift that shows in the first layers.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.methods.inputs import Context, Observation, Release, Tensors
from dptta_jax.methods.phases import Query, Verdict
from dptta_jax.methods.queries.common import share_present, shrunk

_BINS = 32  # more classes share these, so that the noise does not grow with their count
_MARGIN, _DEVIATIONS = 0.01, 1.5  # a gain must be above the one, by so many of its standard deviations
_USUAL_CROWDING = 0.1  # the usual size of a change in it
_MORE_CROWDING, _LESS_CROWDING = -2.0, -0.3  # what a unit of each is worth, unless there is evidence of a collapse
_UNCROWDING = 0.55  # and what less of it is worth with such evidence, among many classes
_TOO_SURE = (0.8, 0.9)  # a source that is this confident has not collapsed: the stream is skewed
_BY_IMAGE = 0.25  # the standard deviation of one image's gain
_DRIFT = 0.015  # of the true gain, from one check of an online stream to the next
_FEWEST_PRESENT = 0.25
# The weights of the gains in confidence, the mean predictions and the source's confidence: for two models, and three.
_WEIGHTS = {False: (0.68, 0.66, 0.28), True: (0.55, 0.53, 0.24)}


class Check(NamedTuple):
    weights: np.ndarray
    has_kept: bool  # the kept model is not the source
    gains: np.ndarray  # of the candidate and of the kept model, over the source
    doubt: float = math.inf  # their standard deviation
    verdict: int = 0  # its place in `_VERDICTS`
    largest: tuple[int, float] = (0, 0.0)  # the class that the served model gives most images to, and their share


class _Found(NamedTuple):
    """Of the candidate and the kept model, against the source."""

    confidence: np.ndarray
    crowding: np.ndarray
    crowding_doubt: float
    doubt: float
    source_confidence: float
    predictions: np.ndarray  # p̄ of all three
    present: float


_VERDICTS: tuple[Verdict, ...] = (False, True, "source")


def check(
    mix: Sequence[float] | None = None,
    names: Sequence[str] | None = None,
    shifted: Callable[[Tensors], float] = lambda tensors: 0.0,
    pooled_with: str | None = None,
) -> Query:
    """Keeps a candidate that is clearly better than the source, and no worse than the kept model.

    Args:
        names: of the classes. With them and no mix, it notes when the predictions look collapsed.
        shifted: `shifted(tensors)` says, from 0 to 1, how surely a model's tensors show a shift of the images.
        pooled_with: its own phase's name, if the candidate changes slowly, so that the last check still counts.
    """

    def update(state: Check, release: Release, context: Context) -> Check:
        found = _found(state, release, mix)
        if found.present < _FEWEST_PRESENT:
            return state
        gains, doubt = _gains(found, context, mix is not None, shifted)
        before = context.reports.get(pooled_with or "", {})
        if before.get("doubt") and before["verdict"] != "source":
            weight = 1 / (1 + doubt**2 / (before["doubt"] ** 2 + _DRIFT**2))
            earlier = np.array([before["gain"], before["gain" if before["verdict"] else "gain_of_kept"]])
            gains, doubt = weight * gains + (1 - weight) * earlier, doubt * math.sqrt(weight)
        gains[1] *= state.has_kept
        verdict = _verdict(*gains, doubt, bool(state.has_kept))
        served = found.predictions[{True: 0, False: 1, "source": 2}[verdict]]
        largest = (served.argmax(), served.max() - 2 * release.noise / state.weights[1])
        return state._replace(gains=gains, doubt=doubt, verdict=_VERDICTS.index(verdict), largest=largest)

    def report(state: Check) -> dict[str, Any]:
        note = _collapse_note(*state.largest, names) if names and mix is None else None
        return _report(state) | ({"note": note} if note else {})

    return Query(_measure, update, _init, keep=_keep, report=report)


def mix_check(mix: Sequence[float]) -> Query:
    """Keeps a head unless its predictions are clearly further from the mix than the kept model's."""

    def update(state: Check, release: Release, context: Context) -> Check:
        found = _found(state, release, mix)
        gains, doubt = -found.crowding, found.crowding_doubt
        is_kept = found.present >= _FEWEST_PRESENT and gains[0] - gains[1] > -_MARGIN - 2 * doubt
        return state._replace(gains=gains, doubt=doubt, verdict=_VERDICTS.index(bool(is_kept)))

    return Query(_measure, update, _init, keep=_keep, report=_report)


def _init(context: Context) -> Check:
    source = context.anatomy.tensors
    has_kept = any(tensor is not source[name] for name, tensor in context.kept.items())
    return Check(np.float32(_WEIGHTS[has_kept]), has_kept, np.zeros(2))


def _measure(state: Check, observation: Observation) -> tuple[jax.Array, ...]:
    outputs = (observation.output, observation.kept_output, observation.source_output)
    chances = jax.nn.softmax(jnp.stack([output.logits for output in outputs]))
    confidences = jnp.square(chances).sum(1)
    predictions = _binned(chances).at[1].multiply(state.has_kept)
    parts = (confidences[:2] - confidences[2], predictions, 2 * confidences[2] - 1)
    return tuple(~observation.is_blank * weight * part for weight, part in zip(state.weights, parts, strict=True))


def _binned(shares: Any) -> Any:
    bins = min(shares.shape[-1], _BINS)
    return shares @ np.float32(np.arange(shares.shape[-1])[:, None] % bins == np.arange(bins))


def _found(state: Check, release: Release, mix: Sequence[float] | None) -> _Found:
    means, noises = [part / weight for part, weight in zip(release.mean, state.weights, strict=True)], release.noise
    present = share_present(means[1][[0, 2]].mean(0), noises / state.weights[1] / math.sqrt(2))
    confidence, predictions, sure = (mean / present for mean in means)
    noises = noises / state.weights / present
    if not state.has_kept:
        confidence[1], predictions[1] = 0, predictions[2]
    gaps = predictions - (predictions.mean(1, keepdims=True) if mix is None else _binned(np.array(mix)))
    crowding = np.square(gaps).sum(1)  # its bias from the noise is the same for each model
    crowding_doubt = 2 * noises[1] * math.sqrt(max(crowding[[0, 2]].sum() - gaps.shape[1] * noises[1] ** 2, 0))
    doubt = math.sqrt(noises[0] ** 2 + _BY_IMAGE**2 / (release.images * present))
    surest = (sure + noises[2] + 1) / 2
    return _Found(confidence, crowding[:2] - crowding[2], crowding_doubt, doubt, surest, predictions, present)


def _gains(found: _Found, context: Context, has_mix: bool, shifted: Callable[[Tensors], float]) -> Any:
    """And their standard deviation."""
    crowding = shrunk(found.crowding, found.crowding_doubt, _USUAL_CROWDING)
    # With few classes a stream is too often skewed for crowding to be evidence.
    credit = _UNCROWDING * (1 - 2 / context.num_classes) * np.interp(found.source_confidence, _TOO_SURE, (1, 0))
    evidence = np.array([shifted(context.candidate), shifted(context.kept)])
    less = np.ones(2) if has_mix else _LESS_CROWDING + evidence * (credit - _LESS_CROWDING)
    doubt = math.hypot(
        found.doubt, max(less[0], 0) * shrunk(found.crowding_doubt, found.crowding_doubt, _USUAL_CROWDING)
    )
    return found.confidence + _MORE_CROWDING * crowding.clip(0) + less * (-crowding).clip(0), doubt


def _verdict(candidate: float, kept: float, doubt: float, has_kept: bool) -> Verdict:
    if candidate > max(_MARGIN + _DEVIATIONS * doubt, kept - doubt / 2):
        return True
    is_worse = kept <= 0 if has_kept else candidate < -_MARGIN - 2 * _DEVIATIONS * doubt
    return "source" if is_worse else False


def _keep(state: Check) -> Verdict:
    return _VERDICTS[int(state.verdict)]


def _report(state: Check) -> dict[str, Any]:
    return {"gain": state.gains[0], "gain_of_kept": state.gains[1], "doubt": state.doubt, "verdict": _keep(state)}


def _collapse_note(number: int, share: float, names: Sequence[str]) -> str | None:
    if share < min(0.75, max(0.3, 2.5 / len(names))):
        return None
    name = repr(names[int(number)]) if len(names) <= _BINS else "a few classes"
    example = f"{names[0]}=60,{names[1]}=40" if len(names) == 2 else "NAME=SHARE,NAME=SHARE,..."
    return (
        f"The model gives {min(share, 1):.0%} of the images or more to {name}. If they are not really that common, "
        f"stating the classes' rough shares would help: class_mix={example}, or even, or a file."
    )

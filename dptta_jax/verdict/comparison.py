"""The adapted model against the source on labelled images: `better`, `worse` or `unclear`.

Top-1 alone would praise a model that has stopped finding a rare class. So with few classes, balanced accuracy has a
say too.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dptta_jax.data.labels.classes import NO_LABEL
from dptta_jax.errors import UserError
from dptta_jax.verdict.answers import FEW_CLASSES, Answers, class_scores
from dptta_jax.verdict.intervals import paired_interval, totals

_SMALL = 1.0  # a difference in points that does not matter
_POWER = 0.84  # standard errors to spare, so that `more_labels` suffices four times in five
_TOO_FEW = "There are too few labels to tell."


class _Gain(NamedTuple):
    points: float
    low: float
    high: float


def compare(
    labels: np.ndarray, source: Answers, adapted: Answers, names: Sequence[str], groups: np.ndarray | None = None
) -> dict[str, Any]:
    """Accuracies are in percent, and gains in points. Images with the same number in `groups` are not independent."""
    if not len(known := np.flatnonzero(labels != NO_LABEL)):
        raise UserError("None of the images has a label, so the models cannot be compared. Give some labels.")
    labels, source, adapted = labels[known], source.at(known), adapted.at(known)
    groups, present = known if groups is None else groups[known], np.unique(labels)
    before, after = source.predicted == labels, adapted.predicted == labels
    differences, is_few = after.astype(float) - before, len(present) <= FEW_CLASSES
    # Top-1 has one stratum, and balanced accuracy has one for each class.
    strata = [[np.ones(len(labels), bool)], *[[labels == one for one in present]] * is_few]
    measures = [np.array([totals(differences[some], groups[some]) for some in parts]) for parts in strata]
    gains = [_gain(measure) for measure in measures]
    verdict, reason = _judged(gains[0], gains[-1])
    if np.array_equal(source.predicted, adapted.predicted) and np.allclose(source.confidence, adapted.confidence):
        reason = "The two models give the same answers on these images."
    elif len(present) == 1 and verdict != "worse":
        verdict, reason = "unclear", "All labels are of one class, which a collapsed model gets right. Label others."
    by_class = None
    if is_few:
        classes = np.arange(len(names)) if len(names) <= FEW_CLASSES else present
        by_class = {
            "names": [names[one] for one in classes.tolist()],
            "images": [int((labels == one).sum()) for one in classes],
            "source": class_scores(labels, source, classes, len(names) == 2),
            "adapted": class_scores(labels, adapted, classes, len(names) == 2),
            "interval": [gains[1].low, gains[1].high],
        }
    return {
        "verdict": verdict,
        "reason": reason,
        "source_top1": 100 * float(before.mean()),
        "adapted_top1": 100 * float(after.mean()),
        "gain": gains[0].points,
        "interval": [gains[0].low, gains[0].high],
        "images": len(labels),
        "more_labels": _more_labels(measures, len(labels)) if reason == _TOO_FEW else None,
        "by_class": by_class,
        "private": False,
    }


def _gain(strata: np.ndarray, margin: float = 0.0) -> _Gain:
    return _Gain(round(100 * float(np.mean(strata[:, 1] / strata[:, 0])), 9) + 0.0, *paired_interval(strata, margin))


def _judged(top1: _Gain, balanced: _Gain) -> tuple[str, str | None]:
    """A clear loss on one measure is enough, but a clear gain counts only if the other measure has not fallen."""
    rose, fell = top1.low > 0 or balanced.low > 0, top1.high < 0 or balanced.high < 0
    if rose and top1.points >= 0 and balanced.points > -_SMALL:
        return "better", None if top1.low > 0 else "Top-1 alone does not show it, but balanced accuracy rose."
    if rose and fell:
        gained, lost = ("common", "rare") if top1.low > 0 else ("rare", "common")
        return "unclear", f"It gains on {gained} classes and loses on {lost} ones. Choose by the recall that you need."
    if fell:
        return "worse", None if top1.high < 0 else "Top-1 hides it, but balanced accuracy fell."
    if all(gain.high - gain.low <= 2 * _SMALL for gain in (top1, balanced)):
        return "unclear", "Any difference is too small to matter."
    return "unclear", _TOO_FEW


def _more_labels(measures: Sequence[np.ndarray], images: int) -> int:
    """How many would give a verdict, or show that the difference is too small to matter, if they fell as these did."""
    times = 1.05
    while _judged(*(_gain(times * measures[one], _POWER) for one in (0, -1)))[1] == _TOO_FEW:
        times *= 1.05
    return int(float(f"{math.ceil((times - 1) * images):.2g}"))

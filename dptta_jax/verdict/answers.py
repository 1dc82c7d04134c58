"""What a model predicted for some images, and its scores by class. Classes are numbered among those in play."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special

NO_ANSWER = -1
FEW_CLASSES = 20  # at most, for figures by class


class Answers(NamedTuple):
    predicted: np.ndarray  # `NO_ANSWER` where the output is not finite
    confidence: np.ndarray
    entropy: np.ndarray

    @classmethod
    def of(cls, logits: np.ndarray) -> "Answers":
        finite = np.isfinite(logits).all(1)
        chances = scipy.special.softmax(np.where(finite[:, None], logits, 0).astype(np.float64), axis=1)
        return cls(np.where(finite, chances.argmax(1), NO_ANSWER), chances.max(1), scipy.special.entr(chances).sum(1))

    def at(self, images: np.ndarray) -> "Answers":
        return Answers(*(column[images] for column in self))


def class_scores(labels: np.ndarray, answers: Answers, classes: np.ndarray, is_binary: bool) -> dict[str, Any]:
    """The confusion matrix has a row for each label among `classes`, and a last column for all other answers."""
    count, other = len(classes), ~np.isin(answers.predicted, classes)
    confusion = np.zeros((count, count + 1), int)
    columns = np.where(other, count, np.searchsorted(classes, answers.predicted))
    np.add.at(confusion, (np.searchsorted(classes, labels), columns), 1)
    recall = [float(100 * row[own] / row.sum()) if row.any() else None for own, row in enumerate(confusion)]
    return {
        "recall": recall,
        "balanced_accuracy": float(np.mean([value for value in recall if value is not None])),
        "auc": _auc(labels, answers) if is_binary and None not in recall and not other.any() else None,
        "confusion": confusion.tolist(),
    }


def _auc(labels: np.ndarray, answers: Answers) -> float:
    """It ranks by entropy, since in float32 the confidences of all sure predictions round to 1."""
    scores = (2 * answers.predicted - 1) / (np.float64(answers.entropy) + 1e-300)
    negatives = np.sort(scores[labels == 0])
    below, up_to = (np.searchsorted(negatives, scores[labels == 1], side) for side in ("left", "right"))
    return float((below + up_to).mean() / 2 / len(negatives))


def predicted_mix(source: np.ndarray, adapted: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """The percentage of the same images that each model gives to each class. Of many classes, the commonest."""
    shares = [100 * np.bincount(one[one >= 0], minlength=len(names)) / max(1, len(one)) for one in (source, adapted)]
    shown = np.argsort(-np.maximum(*shares), kind="stable")[:FEW_CLASSES]
    shown = np.sort(shown) if len(names) <= FEW_CLASSES else shown[np.maximum(*shares)[shown] > 0]
    before, after = (one[shown].round(3).tolist() for one in shares)
    return {"images": len(source), "names": [names[one] for one in shown], "source": before, "adapted": after}

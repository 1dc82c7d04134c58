"""Whether adaptation has ruined the model, judged from its latest predictions and the source model's.

It reads raw predictions, so it is not private: it is shown to the data's owner, and nothing acts on it.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dptta_jax.health.sampling import FEWEST, Sample

NEARLY_ALL = 0.85  # of the predictions, in one class
_NEARLY_ALL_OF_TWO = 0.95  # since one of two classes is often rare
_MOST_UNSCATTERED = 12  # effective classes
_FIGURES = (
    "largest_class", "largest_class_share", "source_share", "expected_share", "effective_classes",
    "source_effective_classes", "agreement_with_source", "agreement_where_sure",
)  # fmt: skip
_MEND = "Keep the source model, or try a lower learning_rate."


def assess(
    sample: Sample,
    piled_up_noise: float | None,
    finite: bool = True,
    rollbacks: int = 0,
    mix: Sequence[float] | None = None,
    names: Sequence[str] | None = None,
) -> dict[str, Any]:
    """`mix` is each class's share of the images, where labels or the user tell it."""
    reasons = [] if finite else ["The model's weights or outputs are not finite. Lower learning_rate."]
    count, figures = len(sample.predicted), dict[str, Any].fromkeys(_FIGURES)
    if count:
        top, agrees = int(np.bincount(sample.predicted).argmax()), sample.predicted == sample.by_source
        shares = [np.mean(sample.predicted == top), np.mean(sample.by_source == top), None if mix is None else mix[top]]
        spread = [_effective(sample.predicted), _effective(sample.by_source)]
        values = [*shares, *spread, agrees.mean(), agrees[_surest(sample)].mean()]
        rounded = [None if value is None else round(float(value), 4) for value in values]
        figures = dict(zip(_FIGURES, [names[top] if names else str(top), *rounded], strict=True))
    if count >= FEWEST:
        nearly_all = _NEARLY_ALL_OF_TWO if names and len(names) == 2 else NEARLY_ALL
        found = _ruin(sample, figures, piled_up_noise or 0) or _takeover(sample, figures, top, nearly_all)
        reasons += [found] if found else []
    status = "warning" if reasons else "ok" if count >= FEWEST else "unknown"
    noise = None if piled_up_noise is None else float(f"{piled_up_noise:.3g}")
    rest = {"piled_up_noise": noise, "rollbacks": rollbacks, "private": False}
    return {"status": status, "reasons": reasons, "images": count} | figures | rest


def _ruin(sample: Sample, figures: dict[str, Any], noise: float) -> str | None:
    """Few classes are no fault by themselves, since the stream may have few; nor is disagreement, since the source
    may be wrong. A ruined model has both: it narrows, and it overturns what the source was surest of.
    """
    _, share, source_share, expected, classes, before, agreement, held = figures.values()
    is_as_expected = expected is not None and share >= 0.7 and expected >= share - 0.25
    # Mending a stream of few classes narrows it too: from a source that scatters, to classes that it favoured.
    taken_over = share >= np.clip(3 * source_share, 0.25, 0.6)
    least_held, surest = 0.7 if taken_over else 0.5 if before <= _MOST_UNSCATTERED else 0, len(_surest(sample))
    if not is_as_expected and classes < 0.6 * before and held < least_held:
        return (
            f"The predictions have collapsed to {classes:.1f} effective classes, from the source's {before:.1f}, "
            f"and {share:.0%} are of one class. {_MEND}"
        )
    # By Laplace's rule, since a weak source's surest few may be wrong by chance.
    if not is_as_expected and classes < 1.1 * before and (round(held * surest) + 1) / (surest + 2) < 0.2:
        return f"The model keeps only {held:.0%} of the predictions that the source is surest of. {_MEND}"
    if noise > 1 and min(held, agreement) < 0.7:  # more than a norm's scale itself
        return f"Noise of {noise:.2g} has piled up in each value. Lower learning_rate, or set pull."
    return None


def _takeover(sample: Sample, figures: dict[str, Any], top: int, nearly_all: float) -> str | None:
    """A shift often pours the source's predictions into one class, and adaptation then pours in the rest.

    That overturns nothing that the source was sure of, and by its predictions it is just like mending a stream of one
    class. Only the classes' shares tell the two apart.
    """
    name, share, source_share, expected, *_ = figures.values()
    found = f"{share:.0%} of the predictions are {name} (the source's: {source_share:.0%})"
    if expected is not None:
        is_beyond_chance = share - expected > 2 * math.sqrt(expected * (1 - expected) / len(sample.predicted))
        if share >= 0.8 and 3 * (1 - share) < 1 - expected and is_beyond_chance:
            return f"The model has collapsed: {found}, but about {expected:.0%} of the images are."
        return None
    now, before = sample.predicted == top, sample.by_source == top
    has_grown = 2 * (1 - share) <= 1 - source_share and now.sum() - before.sum() > 2 * math.sqrt((now != before).sum())
    if share >= nearly_all and has_grown and _effective(sample.by_source[~before]) <= _MOST_UNSCATTERED:
        return f"{found}. Unless the images really are, the model has collapsed. Labelled images would tell."
    return None


def _surest(sample: Sample) -> np.ndarray:
    """The third of the images that the source is surest of."""
    return np.argsort(-sample.source_confidence)[: -(-len(sample.predicted) // 3)]


def _effective(classes: np.ndarray) -> float:
    """How many equally common classes would be as varied."""
    shares = np.unique(classes, return_counts=True)[1] / len(classes)
    return float(np.exp(-(shares * np.log(shares)).sum()))

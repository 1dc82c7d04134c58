"""Whether adaptation has ruined the model, judged with no labels, from its latest predictions and the source model's.

It reads raw predictions, so it is not private: it is shown to the data's owner, and nothing acts on it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dptta_jax.health.sampling import FEWEST, Sample


def assess(
    sample: Sample,
    piled_up_noise: float | None,
    finite: bool = True,
    rollbacks: int = 0,
    mix: np.ndarray | None = None,
    names: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Few classes are no fault by themselves, since the stream may have few; nor is disagreement, since the source
    may be wrong. A ruined model has both: it narrows, and it overturns what the source was surest of.
    """
    reasons = [] if finite else ["The model's weights or outputs are not finite. Lower learning_rate."]
    figures = dict.fromkeys(("largest_class_share", "effective_classes", "source_effective_classes"), None)
    figures |= dict.fromkeys(("agreement_with_source", "agreement_where_sure"), None)
    if len(sample.predicted):
        agrees = sample.predicted == sample.by_source
        sure = np.argsort(-sample.source_confidence)[: -(-len(agrees) // 3)]
        commonest = np.bincount(sample.predicted).argmax()
        share = float(np.mean(sample.predicted == commonest))
        classes, before, held = _effective(sample.predicted), _effective(sample.by_source), float(agrees[sure].mean())
        figures = dict(zip(figures, (share, classes, before, float(agrees.mean()), held), strict=True))  # type: ignore[arg-type]
        # Mending a stream of few classes narrows it too: from a source that scatters, to classes that it favoured.
        taken_over = share >= np.clip(3 * np.mean(sample.by_source == commonest), 0.25, 0.6)
        least_held = 0.7 if taken_over else 0.5 if before <= 12 else 0
        if len(agrees) >= FEWEST and classes < 0.6 * before and held < least_held:
            reasons.append(
                f"The predictions have collapsed to {classes:.1f} effective classes, from the source's {before:.1f}, "
                f"and {share:.0%} are of one class. Lower learning_rate, or use the method auto."
            )
        # By Laplace's rule, since a weak source's surest few may be wrong by chance.
        elif len(agrees) >= FEWEST and classes < 1.1 * before and (agrees[sure].sum() + 1) / (len(sure) + 2) < 0.2:
            reasons.append(
                f"The model keeps only {held:.0%} of the predictions that the source is surest of. "
                "Lower learning_rate, or use the method auto."
            )
        elif (piled_up_noise or 0) > 1 and min(held, agrees.mean()) < 0.7:  # more than a norm's scale itself
            reasons.append(
                f"Noise of {piled_up_noise:.2g} has piled up in each value. Lower learning_rate, or set pull."
            )
    rounded = {name: None if value is None else round(value, 4) for name, value in figures.items()}
    noise = None if piled_up_noise is None else float(f"{piled_up_noise:.3g}")
    status = "warning" if reasons else "ok" if len(sample.predicted) >= FEWEST else "unknown"
    verdict = {"status": status, "reasons": reasons, "images": len(sample.predicted)}
    return verdict | rounded | {"piled_up_noise": noise, "rollbacks": rollbacks, "private": False}


def _effective(classes: np.ndarray) -> float:
    """How many equally common classes would be as varied."""
    shares = np.unique(classes, return_counts=True)[1] / len(classes)
    return float(np.exp(-(shares * np.log(shares)).sum()))

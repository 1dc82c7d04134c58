"""What the checks share. Each estimates the gain over the source of two models: the candidate, and the kept one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dptta_jax.methods.inputs import Context, Observation
from dptta_jax.methods.phases import Verdict
from dptta_jax.output import Output

_BINS = 32  # more classes share these, so that the noise does not grow with their count
_DEVIATIONS = 1.5  # a gain must be above the margin by so many of its standard deviations
_VERDICTS: tuple[Verdict, ...] = (True, False, "source")  # in the order of `outputs`: each serves that model


class Check(NamedTuple):
    """Each pair is of the candidate and the kept model, against the source."""

    has_kept: bool  # the kept model is not the source
    weights: np.ndarray  # of the parts of a measure
    gains: np.ndarray = np.zeros(2)
    parts: np.ndarray = np.zeros((2, 2))  # the two pairs that the gains are made of
    doubt: float = math.inf  # the standard deviation of a gain
    verdict: int = 1  # its place in `_VERDICTS`
    largest: tuple[int, float] = (0, 0.0)  # the class that the served model gives most images to, and their share


def has_kept(context: Context) -> bool:
    return any(tensor is not context.anatomy.tensors[name] for name, tensor in context.kept.items())


def outputs(observation: Observation) -> tuple[Output, Output, Output]:
    return observation.output, observation.kept_output, observation.source_output


def binned(shares: Any) -> Any:
    bins = min(shares.shape[-1], _BINS)
    return shares @ np.float32(np.arange(shares.shape[-1])[:, None] % bins == np.arange(bins))


def decided(state: Check, margin: float, shares: np.ndarray) -> Check:
    """The candidate must be clearly better than the source, and no worse than the kept model.

    `shares` are those that each of the three models gives to each class, at least.
    """
    (candidate, kept), doubt = state.gains, state.doubt
    is_better = candidate > max(margin + _DEVIATIONS * doubt, kept - doubt / 2)
    goes_back = kept <= 0 if state.has_kept else candidate < -margin - 2 * _DEVIATIONS * doubt
    verdict = _VERDICTS.index(True if is_better else "source" if goes_back else False)
    return state._replace(verdict=verdict, largest=(int(shares[verdict].argmax()), shares[verdict].max()))


def keep(state: Check) -> Verdict:
    return _VERDICTS[int(state.verdict)]


def report(state: Check, parts: Sequence[str] = (), names: Sequence[str] | None = None) -> dict[str, Any]:
    """With the classes' `names`, it notes when the predictions look collapsed."""
    found = {"gain": state.gains[0], "gain_of_kept": state.gains[1], "doubt": state.doubt, "verdict": keep(state)}
    note = names and _collapse_note(*state.largest, names)
    return found | dict(zip(parts, state.parts, strict=False)) | ({"note": note} if note else {})


def _collapse_note(number: int, share: float, names: Sequence[str]) -> str | None:
    if share < min(0.75, max(0.3, 2.5 / len(names))):
        return None
    name = repr(names[int(number)]) if len(names) <= _BINS else "a few classes"
    example = "NAME=90,NAME=10" if len(names) == 2 else "NAME=SHARE,NAME=SHARE,..."
    return (
        f"The model gives {min(share, 1):.0%} of the images or more to {name}. If that is more than there really are, "
        f"stating the classes' rough shares would help: class_mix={example}, or even, or a file."
    )

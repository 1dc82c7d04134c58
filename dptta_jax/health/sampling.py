"""The images that health is judged on: the latest, as both the adapted model and the source predict them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.special

FEWEST = 32  # that can show anything
EARLY_IMAGES = 256
_ONE_IN, _EARLY_ONE_IN = 16, 4  # of the arrivals: more at first, so that a short stream has a sample too
_PLACE = 2  # of the sampled image in each group: the calls at a batch's end and start already wait for the step
_OF_ARRIVALS, _OF_ONLINE, _OF_FINAL = 48, (128, 256), 1024  # images in a sample


class Sample(NamedTuple):
    """Of the same images."""

    predicted: np.ndarray
    by_source: np.ndarray
    source_confidence: np.ndarray


NO_SAMPLE = Sample(*np.zeros((3, 0), int))


def latest(slots: np.ndarray, is_final: bool) -> np.ndarray:
    """Those of a run's slots to judge by. Online, only the last were predicted by nearly the finished model."""
    return slots[-(_OF_FINAL if is_final else int(np.clip(len(slots) // _ONE_IN, *_OF_ONLINE))) :]


def sampled(sample: Sample, seen: int, logits: np.ndarray, source_logits: Callable[[np.ndarray], np.ndarray]) -> Sample:
    """With some of the arrivals that follow `seen` others. `source_logits` is given the places of those."""
    numbers = seen + 1 + np.arange(len(logits))
    one_in = np.where(numbers <= EARLY_IMAGES, _EARLY_ONE_IN, _ONE_IN)
    if not len(chosen := np.flatnonzero(numbers % one_in == _PLACE)[-_OF_ARRIVALS:]):
        return sample
    chances = scipy.special.softmax(source_logits(chosen), axis=1)
    more = (logits[chosen].argmax(1), chances.argmax(1), chances.max(1))
    return Sample(*(np.append(old, new)[-_OF_ARRIVALS:] for old, new in zip(sample, more, strict=True)))

"""The pictures that wait for a release, and a count of them that may be acted on.

Which pictures are new follows from their content, so it is as secret as they are. When they are counted follows from
the files' names and times alone, and the count has noise. docs/nightly.md has the argument.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dptta_jax.engine.queries import released
from dptta_jax.privacy.repeats import content_cost
from dptta_jax.serving.ledger import Ledger, picture_key

COUNT_NOISE = 3  # in units of σ
COST = content_cost(cancels=True) * math.hypot(1, 1 / COUNT_NOISE)  # the factor on μ
_PLAUSIBLE = 4  # standard deviations


@dataclasses.dataclass(frozen=True)
class Picture:
    pixels: np.ndarray  # the model's input
    stored: str  # a hash of the file, which outlasts a change of decoder
    owner: str | None

    @property
    def keys(self) -> list[str]:
        return [picture_key(self.pixels), f"bytes\0{self.stored}"]


class Backlog:
    """`public` may be stored with the model. `private()` is as sensitive as the images."""

    def __init__(self, ledger: Ledger, limit: int, public: dict[str, Any], private: dict[str, np.ndarray]) -> None:
        self._ledger, self._limit = ledger, limit
        self.public: dict[str, Any] = {"counted": 0, "arrived": [0, 0, 0]} | public
        self.pictures: list[np.ndarray] = list(private.get("waiting", ()))
        self._uncounted = int(private.get("uncounted", [0])[0])
        self.tonight = collections.Counter(dict.fromkeys(("new", "known", "past_limit"), 0))  # for the owner's eyes

    def private(self) -> dict[str, np.ndarray]:
        return {"waiting": np.array(self.pictures, np.uint8), "uncounted": np.array([self._uncounted])}

    def knows(self, picture: Picture) -> bool:
        return any(self._ledger.seen(picture.keys))

    def add(self, picture: Picture) -> None:
        """An owner's places follow from its own pictures alone, or one change could run on through many owners.

        So a picture uses up a place even if it is known. One that got no place leaves no mark, or an owner could take
        any number of terms out of the others' sums.
        """
        is_known, keys = self.knows(picture), picture.keys
        has_place = self._ledger.admits(picture.owner, keys[0], self._limit) if picture.owner else True
        if has_place:
            self._ledger.mark(keys)
        self.tonight["known" if is_known else "new" if has_place else "past_limit"] += 1
        if has_place and not is_known:
            self.pictures.append(picture.pixels)
            self._uncounted += 1

    def note_arrivals(self, counts: Sequence[int]) -> None:
        """Of the files that were touched, and then two guesses at how many of them are new. All are public."""
        self.public["arrived"] = [before + int(now) for before, now in zip(self.public["arrived"], counts, strict=True)]

    def count(self, fewest: int, noise_multiplier: float, key: np.ndarray) -> int:
        """How many pictures wait, roughly, or 0 if that is under `fewest`. Each picture is in one noised count."""
        touched, *guesses = self.public["arrived"]
        if not touched or self.public["counted"] + touched < fewest:
            return 0
        [noised], noise, _ = released(np.array([self._uncounted], float), 0, key, COUNT_NOISE * noise_multiplier)
        # Usually a guess is exactly right, and the noised count has only to choose it.
        guess = min(guesses, key=lambda guess: abs(guess - noised))
        self.public["counted"] += guess if abs(guess - noised) <= _PLAUSIBLE * noise else round(noised)
        self.public["arrived"], self._uncounted = [0, 0, 0], 0
        return self.public["counted"] if self.public["counted"] >= fewest else 0

    def clear(self) -> None:
        self.pictures, self.public["counted"] = [], 0

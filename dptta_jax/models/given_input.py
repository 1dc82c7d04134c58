"""The preprocessing that a user gives over a checkpoint's: `input.mean`, `input.std` and `input.resize`."""

import dataclasses
import math
import re
from typing import Any, NamedTuple

import numpy as np

from dptta_jax.errors import UserError
from dptta_jax.inputs import InputSpec
from dptta_jax.models.layout import PIL_FILTERS, Size

_SQUASHES = {"squash": True, "stretch": True, "crop": False, "center": False, "centre": False}


def _words(value: Any) -> list[str]:
    text = value if isinstance(value, str) else ",".join(map(str, np.ravel(value)))
    return re.findall(r"[^\s,;/()\[\]'\"]+", re.sub(r"(?<=\d)\s*[x×]\s*(?=\d)", ",", text.lower()))


def channel_values(value: Any, least: float) -> str:
    """One spelling of one or three numbers. Those for pixels up to 255 are out of range."""
    numbers = [float(word) for word in _words(value)]
    if len(numbers) not in (1, 3) or not all(least <= number <= 5 for number in numbers):
        raise ValueError(value)
    return ",".join(map(str, numbers))


class Resize(NamedTuple):
    sides: tuple[int, ...]  # none, the shorter one, or height and width
    fraction: float | None  # the share of each side that the crop keeps
    squash: bool | None
    interpolation: str | None
    text: str

    @classmethod
    def of(cls, value: Any) -> "Resize":
        words = _words(value)
        filters, modes = ([word for word in words if word in known] for known in (PIL_FILTERS, _SQUASHES))
        sides = tuple(int(word) for word in words if word.isdigit() and 1 < int(word) <= 4096)
        fractions = [float(word) for word in words if word not in (*filters, *modes, *map(str, sides))]
        squash = _SQUASHES[modes[0]] if modes else (len(sides) == 2 if sides or fractions else None)
        is_sound = all(0.25 <= each <= 1 for each in fractions) and (squash or len(sides) < 2)
        if not words or not is_sound or max(len(filters), len(modes), len(fractions) + (len(sides) + 1) // 2) > 1:
            raise ValueError(value)
        return cls(sides, next(iter(fractions), None), squash, next(iter(filters), None), ",".join(words))


@dataclasses.dataclass(frozen=True)
class GivenInput:
    """As the config's fields have them."""

    mean: str | None = None
    std: str | None = None
    resize: str | None = None

    @property
    def names(self) -> list[str]:
        return [f"input.{name}" for name, value in vars(self).items() if value is not None]

    @property
    def size(self) -> Size | None:
        """A height and width with no crop after them are the size at which the model runs."""
        sides = Resize.of(self.resize).sides if self.resize else ()
        return (sides[0], sides[1]) if len(sides) == 2 else None

    def over(self, inputs: InputSpec) -> InputSpec:
        changes: dict[str, Any] = {}
        for name, text in (("mean", self.mean), ("std", self.std)):
            if text is not None:
                values, channels = tuple(map(float, _words(text))), inputs.shape[2]
                if len(values) > channels and len(set(values)) > 1:
                    raise UserError(f"input.{name} has three values, but the model takes grey images. Give one.")
                changes[name] = (values * 3)[:channels]
        resize = Resize.of(self.resize) if self.resize else None
        if resize and resize.interpolation:
            changes["interpolation"] = resize.interpolation
        if resize and resize.squash is not None:
            size = inputs.height, inputs.width
            before = (resize.sides * 2)[:2] or tuple(math.floor(side / (resize.fraction or 1)) for side in size)
            if np.less(before, size).any():
                raise UserError(
                    f"input.resize={self.resize} is less than the {size[0]} × {size[1]} pixels that are then cropped. "
                    "Give the crop's size as image_size."
                )
            changes |= {"resize_to": before, "squash": resize.squash, "crop_only": False}
        return dataclasses.replace(inputs, **changes)

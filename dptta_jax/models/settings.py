"""Reads a checkpoint's JSON settings one at a time, so that a malformed one is refused by its own name."""

import dataclasses
import functools
import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NoReturn

import pydantic
from pydantic import AfterValidator, Field

from dptta_jax.errors import UserError

_REQUIRED: Any = object()


@dataclasses.dataclass(frozen=True)
class Kind:
    """What a setting may be: a type for pydantic, and the same in words."""

    type: Any
    meaning: str


def _whole(least: int, most: int) -> Any:
    return Annotated[float, Field(ge=least, le=most, multiple_of=1), AfterValidator(int)]


def _several(item: Any, least: int = 1) -> Any:
    return Annotated[tuple[item, ...], Field(min_length=least, max_length=8)]


def _one_or_several(item: Any, least: int) -> Any:
    return Annotated[item, AfterValidator(lambda value: (value,) * least)] | _several(item, least)


def one_of(choices: Iterable[Any]) -> Kind:
    choices = tuple(choices)
    return Kind(Literal[choices], " or ".join(json.dumps(choice) for choice in choices))


_Count, _Depth, _Side = _whole(1, 1 << 16), _whole(1, 256), _whole(1, 4096)
_Number = Annotated[float, Field(ge=-1e6, le=1e6)]
_Divisor = Annotated[float, Field(ge=1e-6, le=1e6)]

COUNT = Kind(_Count, "a whole number from 1 to 65536")
COUNTS = Kind(_several(_Count), "a list of whole numbers from 1 to 65536")
DEPTH = Kind(_Depth, "a whole number from 1 to 256")
DEPTHS = Kind(_several(_Depth), "a list of whole numbers from 1 to 256")
OUTPUTS = Kind(_whole(0, 1 << 24), "a whole number")
NUMBER = Kind(_Number, "a number")
RATIO = Kind(Annotated[float, Field(gt=0, le=64)], "a number above 0, up to 64")
EPS = Kind(Annotated[float, Field(ge=0, le=1)], "a number from 0 to 1")
CROP = Kind(Annotated[float, Field(ge=0.25, le=1.5)], "a fraction from 0.25 to 1.5")
FLAG = Kind(Annotated[bool | Literal[0, 1], AfterValidator(bool)], "true or false")
TEXT = Kind(str, "text")
TEXTS = Kind(tuple[str, ...], "a list of names")
MEAN = Kind(_one_or_several(_Number, 1), "a number for each channel")
STD = Kind(_one_or_several(_Divisor, 1), "a number above 0 for each channel")
SIDE = Kind(_Side, "a size from 1 to 4096")
SIZE = Kind(_one_or_several(_Side, 2), "a size from 1 to 4096, or a list that ends with height and width")
WINDOWS = Kind(_Side | _several(_Side | tuple[_Side, _Side]), "a size or a pair, for all stages or for each")  # type: ignore[valid-type]
LABELS = Kind(tuple[str | int | float, ...] | dict[str, str | int | float], "the classes' names")
_SECTION = Kind(dict[str, Any], "a group of settings")


@functools.cache
def _validator(kind: Kind) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind.type)


@dataclasses.dataclass(frozen=True)
class Settings:
    """One JSON object of the file `where`."""

    values: dict[str, Any]
    where: str
    read: set[str] = dataclasses.field(default_factory=set)

    def get(self, key: str, kind: Kind, default: Any = _REQUIRED) -> Any:
        """Null is accepted only where the default is None."""
        self.read.add(key)
        if key not in self.values and default is _REQUIRED:
            self.refuse(f"{key} is missing")
        if key not in self.values or (default is None and self.values[key] is None):
            return default
        text = json.dumps(self.values[key])
        try:
            return _validator(kind).validate_json(text, strict=True)
        except pydantic.ValidationError:
            self.refuse(f"{key} is {text[:40]}, but must be {kind.meaning}")

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, _SECTION, None) or {}, self.where)

    def over(self, defaults: dict[str, Any]) -> "Settings":
        return dataclasses.replace(self, values=defaults | self.values)

    def per_stage(self, key: str, stages: int, default: Any = _REQUIRED) -> tuple[int, ...]:
        """A list with a number for each stage, or one number for all."""
        if not isinstance(self.values.get(key, default), list | tuple):
            return (self.get(key, COUNT, default),) * stages
        values = tuple(self.get(key, COUNTS, default))
        if len(values) != stages:
            self.refuse(f"{key} has {len(values)} values for {stages} stages")
        return values

    def patch_size(self, default: int) -> int:
        *_, height, width = self.get("patch_size", SIZE, (default, default))
        if height != width:
            self.refuse("patch_size is not square")
        return height

    def refuse(self, fault: str) -> NoReturn:
        raise UserError(f"{self.where} has an unusable setting: {fault}. Mend it, or save the model again.")

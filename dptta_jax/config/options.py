"""How a config field is declared and checked: frozen pydantic records, addressed by dotted names."""

import contextlib
import dataclasses
import enum
import functools
import os
from collections.abc import Mapping
from typing import Any, Self, get_args

import numpy as np
import pydantic
from pydantic.fields import FieldInfo

from dptta_jax.errors import UserError, suggestion


class Role(enum.Enum):
    """What may be left out of a record that serves as a key. A field with no role counts in every key."""

    PER_TRIAL = "trials that differ in it share a compiled step"
    OPERATIONAL = "it changes how a run is carried out and not what it computes, so it may differ on resuming"
    DP_ONLY = "no other mode reads it"
    ORDER = "it arranges the images, and does not change which there are"


@dataclasses.dataclass(frozen=True)
class Rule:
    """What a field allows, in words and as pydantic's constraints."""

    wording: str = ""
    limits: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_text: bool = False
    choices: tuple[str, ...] = ()


def one_of(choices: Any) -> Rule:
    """Of a `Literal`, or of names."""
    names = get_args(choices) or tuple(choices)
    return Rule(" | ".join(names), {} if get_args(choices) else {"pattern": f"^({'|'.join(names)})$"}, True, names)


def whole(low: int, high: int | None = None) -> Rule:
    span = f"of {low} or more" if high is None else f"from {low} to {high}"
    return Rule(f"a whole number {span}", {"ge": low, "le": high})


TEXT, FLAG = Rule("text", {"min_length": 1}, is_text=True), Rule("True or False")
NUMBER = Rule("a finite number", {"allow_inf_nan": False})
POSITIVE = Rule("a finite number above 0", {"gt": 1e-30, "lt": 3e38})
NOT_NEGATIVE = Rule("a finite number of 0 or more", {"ge": 0, "lt": 3e38})


def option(default: Any, rule: Rule, help: str, *roles: Role) -> Any:
    about: Any = {"rule": rule, "roles": roles}
    return pydantic.Field(default, description=help, json_schema_extra=about, **rule.limits)


def rule_of(field: FieldInfo) -> Rule:
    about: Any = field.json_schema_extra
    return about["rule"]


def roles_of(field: FieldInfo) -> set[Role]:
    about: Any = field.json_schema_extra
    return set(about["roles"])


class Record(pydantic.BaseModel, frozen=True, extra="forbid", defer_build=True):
    """Hashable, so that a record is its own key."""

    @classmethod
    @functools.cache
    def options(cls) -> dict[str, FieldInfo]:
        """By dotted name."""
        found: dict[str, FieldInfo] = {}
        for name, field in cls.model_fields.items():
            inner = field.default.options() if isinstance(field.default, Record) else None
            found |= {name: field} if inner is None else {f"{name}.{key}": value for key, value in inner.items()}
        return found

    def flat(self) -> dict[str, Any]:
        return flattened(self.model_dump())

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """With these dotted fields checked and set. Values may be text from a command line."""
        values, options = self.model_dump(), self.options()
        for name, value in changes.items():
            group, _, inner = name.partition(".")
            is_open = inner and isinstance(part := getattr(self, group, None), Record) and part.model_extra is not None
            if name not in options and not is_open:
                elsewhere = [known for known in options if known.endswith(f".{name}") or known == f"{name}.name"]
                mend = f"Did you mean {elsewhere[0]}?" if elsewhere else suggestion(name, options)
                raise UserError(f"There is no config field {name}. {mend}")
            (values[group] if inner else values)[inner or name] = _as_meant(name, value, options.get(name))
        try:
            return self.model_validate(values)
        except pydantic.ValidationError as error:
            place = [str(part) for part in error.errors()[0]["loc"]]
            name = place[0] if place[0] in options else ".".join(place[:2])
            raise _refusal(name, changes.get(name), rule_of(options[name])) from None

    def without(self, *roles: Role) -> Self:
        """With the fields of these roles at their defaults."""
        return self.updated(self.fields_with(*roles))

    @classmethod
    @functools.cache
    def fields_with(cls, *roles: Role) -> dict[str, Any]:
        """Those that have any of these roles, with their defaults."""
        return {name: field.default for name, field in cls.options().items() if roles_of(field) & set(roles)}


def flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        inner = flattened(value) if isinstance(value, dict) else None
        flat |= {name: value} if inner is None else {f"{name}.{key}": v for key, v in inner.items()}
    return flat


def _as_meant(name: str, value: Any, field: FieldInfo | None) -> Any:
    """What a person means by a value, where pydantic would take it otherwise. No `field` is a method's own setting."""
    value = value.item() if isinstance(value, np.generic) else value
    if field is None:
        if not isinstance(value, int | float | str | None):
            raise UserError(f"{name} must be a number, text, True or False, so that results can record it.")
        return _parsed(value)
    if field.default is None and isinstance(value, str) and value in ("None", ""):
        return None
    if rule_of(field).is_text:
        if isinstance(value, Mapping):
            return ",".join(f"{key}={each}" for key, each in value.items())
        if isinstance(value, list | tuple):
            return ",".join(map(str, value))
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(_parsed(value), bool) and rule_of(field) is not FLAG:
        raise _refusal(name, value, rule_of(field))
    return _parsed(value)


def _parsed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(value)
    return {"True": True, "False": False, "None": None}.get(value, value)


def _refusal(name: str, value: Any, rule: Rule) -> UserError:
    if rule.choices:
        return UserError(f"{name} cannot be {value!r}. {suggestion(str(value), rule.choices)}")
    mend = " For no privacy, use mode=clip or mode=plain." if name == "epsilon" else ""
    return UserError(f"{name} must be {rule.wording}, not {value!r}.{mend}")

"""The names that `data.class_names` gives the model's classes: from a list, from a file, or by sorting."""

import ast
import contextlib
import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from dptta_jax.errors import UserError, first_line, listed
from dptta_jax.tables import read_text, split_lines

SORTINGS = {"sorted": None, "sorted:torchvision": "torchvision", "sorted:timm": "timm"}
_NUMBERED = (
    re.compile(
        r"[\"'(\[]?(?P<number>\d{1,9})(?:\.0(?=[,;\t]))?[\"']?"
        r"(?P<gap> *[:,;=|\t)\]]\s*|\. +| +(?:- +)?|[._-](?=\D))(?P<name>.+)"
    ),
    re.compile(r"(?P<name>.*[^\s:,;=|]) *(?P<gap>[:,;=|\t ])\s*(?P<number>\d{1,9}),?"),
)
_FIRST_ROW = re.compile(r"^\W*0+\b|\b0+\W*$")  # numbered 0, so no title
_LONGEST_LINE, _LONGEST_LITERAL, _MOST_TITLES = 1000, 4_000_000, 5


def read_names(given: str, count: int) -> tuple[list[str], list[tuple[int, str]]]:
    """The names in the model's order, and other spellings with their classes."""
    is_list = "," in given and not os.path.isfile(os.path.expanduser(given))
    lines = [line.strip() for line in (given.split(",") if is_list else _lines(Path(given))) if line.strip()]
    titles = [line for line in lines[:-count][:_MOST_TITLES] if not _FIRST_ROW.search(line)]
    if found := _numbered(lines[-count:]) if len(lines) == len(titles) + count else None:  # a table may have a heading
        return found
    if len(lines) != count:
        raise UserError(
            f"data.class_names has {len(lines)} names and the model {count} classes ({given[:200]}). "
            "Give a file with one name a line, in the model's order, and no heading."
        )
    names = list(map(_unquoted, lines))
    synsets = ((index, re.fullmatch(r"(n\d{8})\s+(.+)", name)) for index, name in enumerate(names))
    return names, [(index, part) for index, match in synsets if match for part in (match[1], *match[2].split(", "))]


def in_sorted_order(names: Collection[str], library: str | None) -> list[str]:
    """torchvision sorts as text. timm ignores letter case, and sorts digits as numbers."""
    as_text = sorted(names)
    natural = sorted(as_text, key=lambda x: [int(s) if s.isdecimal() else s for s in re.split(r"(\d+)", x.lower())])
    if library is None and natural != as_text:
        first = next(n for n, name in enumerate(as_text) if name != natural[n])
        raise UserError(
            f"torchvision's ImageFolder sorts the classes from number {first} on as {listed(as_text[first:], 3)}, and "
            f"timm as {listed(natural[first:], 3)}. Set data.class_names to sorted:torchvision or sorted:timm, "
            "whichever read the training images."
        )
    return natural if library == "timm" else as_text


def _lines(path: Path) -> list[str]:
    """A list or dict, in JSON or as Python prints it, gives a line for each entry."""
    text = read_text(path)
    if (found := _literal(path, text)) is None:
        lines = [line for line in split_lines(text) if line.strip(",;\t\n ") and not line.startswith("# ")]
        return re.split("[,;\t]", lines[0]) if len(lines) == 1 else lines
    found = found.get("id2label", found) if isinstance(found, dict) else found
    if isinstance(found, dict):
        joined = {key: ", ".join(map(str, value)) if isinstance(value, list) else value for key, value in found.items()}
        return [f"{value}: {key}" if isinstance(value, int) else f"{key}: {value}" for key, value in joined.items()]
    return list(map(str, found)) if isinstance(found, list) else []


def _literal(path: Path, text: str) -> Any:
    if path.suffix.lower() == ".json":
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON: {first_line(error)}. Mend it there.") from error
    if len(text) <= _LONGEST_LITERAL and text.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(text.strip())
    return None


def _numbered(lines: list[str]) -> tuple[list[str], list[tuple[int, str]]] | None:
    """Lines that each have a class's number, from 0 or from 1, before or after its name."""
    for pattern in _NUMBERED:
        found = [match for line in lines if len(line) <= _LONGEST_LINE and (match := pattern.fullmatch(line))]
        numbers = [int(match["number"]) for match in found]
        if sorted(numbers) not in (list(range(len(lines))), list(range(1, len(lines) + 1))):
            continue
        found.sort(key=lambda match: int(match["number"]))
        names = [_unquoted(match["name"].rstrip(",;")) for match in found]
        from_one = [(index, str(index + 1)) for index in range(len(found))] * min(numbers)
        if not all(re.fullmatch(r"[ _-]+|\.", match["gap"]) for match in found):
            return names, [(index, match.string) for index, match in enumerate(found)] + from_one
        if numbers == sorted(numbers):  # after a mere space it may be part of the name, as in "2 stars"
            return lines, [*enumerate(names), *from_one]
    return None


def _unquoted(name: str) -> str:
    return name[1:-1] if re.fullmatch(r"\"[^\"]+\"|'[^']+'", name) else name

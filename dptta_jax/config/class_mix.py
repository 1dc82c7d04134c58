"""Reads `class_mix`: the share of each class among the images, as far as the user knows it."""

import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from dptta_jax.data.labels.classes import NO_LABEL, ClassIndex
from dptta_jax.errors import UserError, first_line, listed
from dptta_jax.tables import find_separator, read_text, split_rows

UNKNOWN, EVEN = "unknown", "even"
_FORMS = f"Give {UNKNOWN}, {EVEN}, shares as in ok=90,defect=10, or a file with a class and its share on each line."
_NUMBER = r"[+-]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][+-]?\d+)?"
_SHARE = re.compile(rf"({_NUMBER}) ?(%?)")
_ROUNDING = 0.02  # of the whole, for shares that are meant to add up to it

Pairs = list[tuple[str, str]]  # a class and its share, as they were written


def class_shares(given: str, index: ClassIndex, classes: Sequence[int] | None) -> tuple[float, ...] | None:
    """For each class in play, adding up to 1; None if the mix is unknown."""
    in_play, word = list(classes or range(index.num_classes)), given.strip().casefold()
    if word in (UNKNOWN, EVEN):
        return None if word == UNKNOWN else (1 / len(in_play),) * len(in_play)
    try:
        is_file = os.path.isfile(os.path.expanduser(given))
        shares = _by_class(_in_file(Path(given)) if is_file else _in_text(given), index)
        if strays := [index.names[number] for number, share in shares.items() if share and number not in in_play]:
            raise UserError(f"{listed(strays)} has a share, and is not among the classes in play. Leave it out.")
        if not 0 < (total := sum(shares.values())) < math.inf:
            raise UserError("The shares must add up to a finite number above 0.")
        absent = [index.names[number] for number in in_play if number not in shares]
        if absent and not any(abs(total / whole - 1) <= _ROUNDING for whole in (1, 100)):
            raise UserError(
                f"There is no share for {listed(absent)}, and the others add up to {total:g}, not to 1 or 100. "
                "Give 0 to a class that does not occur. In --grid, put ; between the shares of one mix."
            )
    except UserError as error:
        raise UserError(f"class_mix={given[:100]}: {error}") from None
    return tuple(shares.get(number, 0.0) / total for number in in_play)


def _in_text(text: str) -> Pairs:
    """A name may have commas in it, so a pair ends at the first separator after its sign."""
    first, *middle = text.strip(" ,;\n").split("=")
    parts = [
        first,
        *(part for between in middle[:-1] for part in re.split(r"[,;\n]", between, maxsplit=1)),
        *middle[-1:],
    ]
    if not middle or len(parts) != 2 * len(middle):
        raise UserError(f"It is no file, and no list of name=share. {_FORMS}")
    return list(zip(parts[::2], parts[1::2], strict=True))


def _in_file(path: Path) -> Pairs:
    text = read_text(path).strip()
    if text.startswith(("{", "[")):
        try:
            found = json.loads(text, object_pairs_hook=tuple)
        except (ValueError, RecursionError) as error:
            raise UserError(f"It is not valid JSON: {first_line(error)}. Mend it there.") from error
        if not isinstance(found, tuple):
            raise UserError('A JSON file must name each class, as in {"ok": 90, "defect": 10}.')
        return [(name, str(share)) for name, share in found]
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("# ")]
    if lines and all("=" in line for line in lines):
        return _in_text("\n".join(lines))
    text = "\n".join(re.sub(rf": +({_NUMBER} ?%?)$", "\t\\1", line) for line in lines)
    separator = find_separator(text, lambda cells: len(cells) > 1 and bool(_SHARE.fullmatch(cells[1])))
    rows = [[cell for cell in cells if cell] for _, cells in split_rows(text, separator)]
    heading = rows.pop(0) if rows and not _SHARE.fullmatch(rows[0][-1]) else []
    if len(rows) == 1 and len(rows[0]) == len(heading) and all(map(_SHARE.fullmatch, rows[0])):
        return list(zip(heading, rows[0], strict=True))  # the names in one row, and the shares under them
    if odd := [row for row in rows if len(row) != 2] if rows else [[]]:
        raise UserError(f"Each line must have a class and its share, and one has {listed(odd[0]) or 'nothing'}.")
    return [(name, share) for name, share in rows]


def _by_class(pairs: Pairs, index: ClassIndex) -> dict[int, float]:
    pairs = [(name.strip().strip("\"'"), share.strip()) for name, share in pairs]
    numbers, shares = index.read({name: "in class_mix" for name, _ in pairs}).classes, dict[int, float]()
    for name, share in pairs:
        if numbers[name] == NO_LABEL:
            raise UserError(f"The model has no class {name!r}. Its classes are {listed(index.names)}.")
        if numbers[name] in shares:
            raise UserError(f"{index.names[numbers[name]]} has two shares. Keep one.")
        shares[numbers[name]] = _number(name, share)
    if len({share.endswith("%") for name, share in pairs if shares[numbers[name]]}) > 1:
        raise UserError("Some shares have a % and others do not. Write all of them alike.")
    return shares


def _number(name: str, share: str) -> float:
    if not (found := _SHARE.fullmatch(share)) or (number := float(found[1].replace(",", "."))) < 0:
        raise UserError(f"The share of {name} must be a number of 0 or more, not {share!r}.")
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", found[1]):
        raise UserError(f"The comma in {share}, the share of {name}, may mark thousands or decimals. Leave it out.")
    return number

"""The rows of a labels file that the csv module cannot split: JSON, and words between spaces."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dptta_jax.data.images.decode import is_file_name
from dptta_jax.data.labels.classes import ClassIndex
from dptta_jax.errors import UserError, first_line
from dptta_jax.tables import Row, split_lines

Find = Callable[[str], list[int]]
_MOST_WORDS = 8  # in one name
_MOST_EMPTY_CELLS = 5_000_000


def json_table(text: str) -> Callable[[], Iterator[Row]]:
    """A way to go through the rows, of which the first is the header."""
    keys, rows, values = dict[str, Any](), 0, 0
    for _, record in _records(text):
        keys |= record
        rows, values = rows + 1, values + len(record)
        if rows * len(keys) > 10 * values + _MOST_EMPTY_CELLS:
            raise UserError(
                f"its first {rows:,} objects have {len(keys):,} different keys. "
                'Give all the same ones, as in {"file": …, "label": …}.'
            )

    def data() -> Iterator[Row]:
        for line, record in _records(text):
            cells = (x[0] if isinstance(x, list) and len(x) == 1 else x for x in map(record.get, keys))
            yield line, ["" if value is None else str(value).strip() for value in cells]

    return lambda: itertools.chain([(0, list(keys))], data())


def joined_names(words: list[str], find: Find, classes: ClassIndex) -> list[str]:
    """The cells of a row that spaces separate: words that together name a file or a class are one cell."""
    cells, start = [], 0
    while len(words) > 2 and start < len(words):
        ends = range(min(len(words), start + _MOST_WORDS), start + 1, -1)
        names = ((end, " ".join(words[start:end])) for end in ends)
        end = next((end for end, name in names if classes.named(name) or find(name)), start + 1)
        cells.append(" ".join(words[start:end]))
        start = end
    return cells or words


def aligner(
    header: Sequence[str], sample: Sequence[list[str]], find: Find, classes: ClassIndex
) -> Callable[[Row], Row]:
    """Puts the spare words of a long row back in their cell, where it is clear which that is."""
    width = max(len(header), min(map(len, sample)))
    place = min(_file_place(cells, find) for cells in sample if len(cells) <= width)
    usual = {cells[place + 2] for cells in sample if len(cells) == width > place + 2}  # in the column after the label

    def aligned(row: Row) -> Row:
        line, cells = row
        if len(cells) <= width or cells[0].startswith("#"):
            return row
        found = max(place, _file_place(cells, find, place))
        before, file, after = cells[:found], cells[found], cells[found + 1 :]
        if found > place == 0:
            before, file = [], " ".join(cells[: found + 1])
        elif found > place == 1:
            before = [" ".join(before)]
        if (room := width - place - 1) == 1:
            after = [" ".join(after)]
        # Spare words do no harm as the numbers of a box, or once it is clear that the class's name has ended.
        has_ended = len(after) > 1 and classes.named(after[0]) and (after[1] in usual or not _has_letters(after[1:2]))
        harmless = has_ended or not _has_letters(after)
        if len(before) > place or (len(after) > room and not harmless):
            raise UserError(f"line {line} has more words than there are columns. Put commas between the columns.")
        return line, [*before, file, *after]

    return aligned


def _has_letters(cells: Sequence[str]) -> bool:
    return any(map(str.isalpha, "".join(cells)))


def _file_place(cells: Sequence[str], find: Find, default: int = 0) -> int:
    places = itertools.chain(
        (n for n, text in enumerate(cells) if is_file_name(text)), (n for n, text in enumerate(cells) if find(text))
    )
    return next(places, default)


def _records(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with its line, or its place in a JSON list or in one object that maps files to labels."""
    try:
        records = json.loads(text) if text.lstrip().startswith("[") else _objects(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"it is not valid JSON: {first_line(error)}. Mend it there.") from error
    for line, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise UserError(f'line {line} is not one JSON object. Write one for each image: {{"file": …, "label": …}}.')
        if record:
            yield line, record


def _objects(text: str) -> Iterator[Any]:
    if isinstance(whole := _parsed(text), dict) and whole and all(map(is_file_name, whole)):
        return ({"file": name} | (x if isinstance(x, dict) else {"label": x}) for name, x in whole.items())
    return map(_parsed, split_lines(text))


def _parsed(line: str) -> Any:
    try:
        return json.loads(line) if line.strip() else {}
    except (ValueError, RecursionError):
        return None

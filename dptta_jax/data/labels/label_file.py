"""Labels from a table of files and classes: CSV, or JSON Lines. Its rows pass through one at a time."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dptta_jax.data.catalog import Labelling
from dptta_jax.data.images.decode import is_file_name
from dptta_jax.data.labels.classes import NO_LABEL, SORTED, ClassIndex
from dptta_jax.data.labels.file_finder import FileFinder
from dptta_jax.data.labels.label_columns import Columns, cell, find_columns, find_header
from dptta_jax.errors import UserError, first_line, listed
from dptta_jax.tables import UNCLOSED, Row, find_separator, read_text, split_lines, split_rows

_ROWS_SAMPLED = 200


@dataclasses.dataclass(frozen=True)
class LabelOptions:
    """The fields of `data` that say where labels come from."""

    labels: str = "auto"
    file_column: str | None = None
    label_column: str | None = None
    class_names: str | None = None
    allow_absent: bool = False


def labels_from_file(
    options: LabelOptions, finder: FileFinder, labelling: Labelling, notes: list[str]
) -> list[np.ndarray]:
    """A row may give any ending of a path that only one photo has. It labels that photo in every domain."""
    path, classes = Path(options.labels), labelling.classes
    columns, rows = _table(path, options, finder, classes)
    # What a label means depends on its whole column, so labels are first kept as numbers for their distinct texts.
    codes, places, absent = dict[str, int](), dict[str, str](), list[str]()
    code_of, second_rows, unused = np.full(len(finder.paths), -1), [], dict[str, str]()
    for line, cells in rows:
        name = cell(cells, columns.file)
        found = finder.find(name) or (None if cells[0].startswith("#") else finder.find_by_link(name))
        if not found and cells[0].startswith("#"):
            continue
        try:
            label = columns.label_of(cells, classes)
            _check_found(name, found, finder, options.allow_absent)
        except UserError as error:
            raise UserError(f"{path}, line {line}: {error}") from None
        if label not in (known := places if found else unused):
            known[label] = f"{path}, line {line}"
        if found is None:
            absent.append(name)
        for index in found or ():
            code = codes.setdefault(label, len(codes))
            if code_of[index] < 0:
                code_of[index] = code
            elif code_of[index] != code:
                second_rows.append((line, index, label))

    if options.class_names == SORTED:
        classes = labelling.classes = classes.with_sorted_names(places | unused, f"labels in {path}")
    reading = classes.read({label: where for label, where in unused.items() if classes.knows(label)} | places)
    labels = np.array([*(reading.classes[label] for label in codes), NO_LABEL])[code_of]
    for line, index, label in second_rows:
        if len({labels[index], reading.classes[label]} - {NO_LABEL}) > 1:
            raise UserError(f"{path}, line {line}: {finder.paths[index]!r} already has another label. Keep one row.")
        labels[index] = max(labels[index], reading.classes[label])

    source = "one-hot columns" if columns.label is None else columns.title(columns.label)
    labelling.how = f"{path.name}: files in {columns.title(columns.file)}, labels in {source}, {reading.how}"
    if absent:
        notes.append(f"{path.name} has rows for absent files, {len(absent)} in all: {listed(absent, 3)}.")
    if unlabelled := [finder.paths[index] for index in np.flatnonzero(labels == NO_LABEL)]:
        notes.append(f"{path.name} has no label for {listed(unlabelled, 3)}: not scored.")
    return finder.split(labels)


def _check_found(name: str, found: list[int] | None, finder: FileFinder, allow_absent: bool) -> None:
    if found is None and (name == UNCLOSED or "\n" in name):  # the rows that it swallowed are not absent files
        raise UserError("a quote above is not closed. Close it.")
    if found is None and not allow_absent:
        garbled = "" if name.isascii() else " If the name is garbled, save the file as UTF-8."
        raise UserError(
            f"{name!r} is not an image in {finder.root}. Give its path within that folder, remove the row, "
            f"or set data.allow_absent=True.{garbled}"
        )
    if found and len(found) > 1 and not finder.is_one_photo(found):
        choices = listed(sorted(finder.paths[index] for index in found))
        raise UserError(f"{name!r} could be {choices}. Give its path within {finder.root}.")


def _table(path: Path, options: LabelOptions, finder: FileFinder, classes: ClassIndex) -> tuple[Columns, Iterator[Row]]:
    """The columns, and the rows of data below any title and header."""
    text, given = read_text(path), (options.file_column or "", options.label_column or "")

    def find(name: str) -> list[int]:
        return finder.find(name) or (finder.find_by_link(name) if is_file_name(name) else None) or []

    def names_an_image(cells: list[str]) -> bool:
        return len(cells) > 1 and any(map(find, cells))

    try:
        all_rows, is_json = _reader(text, path, names_an_image)
        head = list(itertools.islice(all_rows(), _ROWS_SAMPLED))
        header_line, header = head[0] if is_json else find_header(head, find, classes, given) or (0, [])

        def data() -> Iterator[Row]:
            rows = (row for row in all_rows() if row[0] > header_line and row[1] != header)
            return itertools.dropwhile(lambda row: not header and _is_title(row[1], find), rows)

        sample = list(itertools.islice(filter(names_an_image, (cells for _, cells in data())), _ROWS_SAMPLED))
        if not sample:
            raise UserError(f"no row names an image in {finder.root}. It needs two columns: file and label.")
        return find_columns(header, sample, find, classes, *given), data()
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _is_title(cells: list[str], find: Callable[[str], list[int]]) -> bool:
    return sum(map(bool, cells)) == 1 and not any(is_file_name(text) or find(text) for text in cells)


def _reader(
    text: str, path: Path, makes_sense: Callable[[list[str]], bool]
) -> tuple[Callable[[], Iterator[Row]], bool]:
    """A way to go through the rows again and again, and whether the first is surely the header."""
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text[:100].lstrip().startswith('{"'):
        keys = list({key: None for _, record in _records(text) for key in record})
        return lambda: itertools.chain([(0, keys)], _json_rows(text, keys)), True
    separator = find_separator(text, lambda cells: makes_sense(cells) or (len(cells) > 1 and is_file_name(cells[0])))
    return lambda: split_rows(text, separator), False


def _json_rows(text: str, keys: list[str]) -> Iterator[Row]:
    for line, record in _records(text):
        values = (value[0] if isinstance(value, list) and len(value) == 1 else value for value in map(record.get, keys))
        yield line, ["" if value is None else str(value).strip() for value in values]


def _records(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with its line, or its place in a JSON list."""
    try:
        records = json.loads(text) if text.lstrip().startswith("[") else map(_parsed, split_lines(text))
    except (ValueError, RecursionError) as error:
        raise UserError(f"it is not valid JSON: {first_line(error)}. Mend it there.") from error
    for line, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise UserError(f'line {line} is not one JSON object. Write one for each image: {{"file": …, "label": …}}.')
        if record:
            yield line, record


def _parsed(line: str) -> Any:
    try:
        return json.loads(line) if line.strip() else {}
    except (ValueError, RecursionError):
        return None

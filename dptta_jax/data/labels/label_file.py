"""Labels from a table of files and classes: CSV, or JSON Lines. Its rows pass through one at a time."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from dptta_jax.data.catalog import Labelling, Labels
from dptta_jax.data.images.decode import is_file_name
from dptta_jax.data.labels.class_names import SORTINGS
from dptta_jax.data.labels.classes import NO_LABEL, ClassIndex, as_number
from dptta_jax.data.labels.file_finder import FileFinder
from dptta_jax.data.labels.label_columns import Columns, cell, find_columns, find_header
from dptta_jax.data.labels.label_rows import aligner, joined_names, json_table
from dptta_jax.errors import UserError, listed
from dptta_jax.tables import UNCLOSED, Row, find_separator, read_text, split_rows

FOLDER = "folder"
_ROWS_SAMPLED = 200
_MAX_COLUMNS = 5000  # beside one for each class


@dataclasses.dataclass(frozen=True)
class LabelOptions:
    """The fields of `data` that say where labels come from."""

    labels: str = "auto"
    file_column: str | None = None
    label_column: str | None = None
    class_names: str | None = None
    allow_absent: bool = False
    ids: str | None = None

    @property
    def has_file(self) -> bool:
        return self.labels not in ("auto", "folders", "none")

    @property
    def sorting(self) -> str | None:
        return self.class_names if self.class_names in SORTINGS else None


def labels_from_file(options: LabelOptions, finder: FileFinder, classes: ClassIndex) -> Labels:
    """A row may give any ending of a path that only one photo has. It labels that photo in every domain."""
    path, ids, notes = Path(options.labels), [""] * len(finder.paths), []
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
            if columns.ids is not None and not classes.is_blank(owner := cell(cells, columns.ids)):
                for index in found or ():
                    if ids[index] not in ("", owner):
                        raise UserError(f"{name!r} already has the id {ids[index]!r}. Keep one row.")
                    ids[index] = owner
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

    if options.sorting:
        classes = classes.with_sorted_names(places | unused, f"labels in {path}", options.sorting)
    reading = classes.read({label: where for label, where in unused.items() if classes.knows(label)} | places)
    labels = np.array([*(reading.classes[label] for label in codes), NO_LABEL])[code_of]
    for line, index, label in second_rows:
        if len({labels[index], reading.classes[label]} - {NO_LABEL}) > 1:
            raise UserError(f"{path}, line {line}: {finder.paths[index]!r} already has another label. Keep one row.")
        labels[index] = max(labels[index], reading.classes[label])

    if not options.label_column and all(as_number(x) is not None or classes.is_blank(x) for x in codes):
        _check_folders_agree(path, columns, finder, labels, classes)
    if columns.ids is not None and (unowned := [finder.paths[n] for n, owner in enumerate(ids) if not owner]):
        raise UserError(f"{path} has no id for {listed(unowned, 3)}. data.ids needs one for every image: add them.")

    source = "one-hot columns" if columns.label is None else columns.title(columns.label)
    how = f"{path.name}: files in {columns.title(columns.file)}, labels in {source}, {reading.how}"
    if absent:
        notes.append(f"{path.name} has rows for absent files, {len(absent)} in all: {listed(absent, 3)}.")
    if unlabelled := [finder.paths[index] for index in np.flatnonzero(labels == NO_LABEL)]:
        notes.append(f"{path.name} has no label for {listed(unlabelled, 3)}: not scored.")
    labelling = Labelling(classes, how if columns.label is not None or columns.one_hot else "none")
    return Labels(finder.split(labels), labelling, notes, None if columns.ids is None else finder.split(ids))


def _check_folders_agree(
    path: Path, columns: Columns, finder: FileFinder, labels: np.ndarray, classes: ClassIndex
) -> None:
    folders = [file.rpartition("/")[0] for file in finder.paths]
    names = {x: next(filter(classes.named, reversed(x.split("/"))), "") for x in set(folders)}
    keep = (
        "head the columns with the classes' names"
        if columns.label is None
        else f"data.label_column={columns.label + 1}"
    )
    mend = f"Set data.labels=folders to use the folders, or {keep} to use the numbers."
    with _within(path):
        classes.check_agreement(zip(map(names.__getitem__, folders), labels.tolist(), strict=True), "the folders", mend)
    # Numbered folders may be sites or folds. They are the classes if there is one for each, with a label of its own.
    pairs = {
        (x.rpartition("/")[2], label) for x, label in set(zip(folders, labels.tolist(), strict=True)) if label >= 0
    }
    class_of = {label: classes.numbered(name) for name, label in pairs if not classes.named(name)}
    is_one_to_one = len(pairs) == len(set(class_of.values()) - {None}) == classes.num_classes
    if is_one_to_one and (moved := [label for label in sorted(class_of) if class_of[label] != label]):
        raise UserError(f"{path} gives the images in the folder {class_of[moved[0]]} the number {moved[0]}. {mend}")


@contextlib.contextmanager
def _within(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _check_found(name: str, found: list[int] | None, finder: FileFinder, allow_absent: bool) -> None:
    if found is None and (name == UNCLOSED or "\n" in name):  # the rows that it swallowed are not absent files
        raise UserError("a quote above is not closed. Close it.")
    if found is None and not allow_absent:
        garbled = "" if name.isascii() else " If the name is garbled, save the file as UTF-8."
        raise UserError(
            f"{name!r} is not an image in {finder.root}, which has {finder.example(name)!r}. Give its path "
            f"within that folder, remove the row, or set data.allow_absent=True.{garbled}"
        )
    if found and len(found) > 1 and not finder.is_one_photo(found):
        choices = listed(sorted(finder.paths[index] for index in found))
        raise UserError(f"{name!r} could be {choices}. Give its path within {finder.root}.")


def _table(path: Path, options: LabelOptions, finder: FileFinder, classes: ClassIndex) -> tuple[Columns, Iterator[Row]]:
    """The columns, and the rows of data below any title and header."""
    text, ids = read_text(path), None if options.ids == FOLDER else options.ids
    given = [name or "" for name in (options.file_column, options.label_column, ids)]
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text[:100].lstrip().startswith('{"')

    def find(name: str) -> list[int]:
        return finder.find(name) or (finder.find_by_link(name) if is_file_name(name) else None) or []

    def names_an_image(cells: list[str]) -> bool:
        return len(cells) > 1 and any(map(find, cells[:_MAX_COLUMNS]))

    def all_rows() -> Iterator[Row]:
        for line, cells in objects() if objects else split_rows(text, separator):
            if len(cells) > _MAX_COLUMNS + classes.num_classes:
                raise UserError(f"it has {len(cells):,} columns. Give a row for each image, with its file and label.")
            yield line, joined_names(cells, finder.find, classes) if separator == " " else cells

    def data() -> Iterator[Row]:
        rows = (row for row in all_rows() if row[0] > header_line and row[1] != header)
        return map(aligned, itertools.dropwhile(lambda row: not header and _is_title(row[1], find), rows))

    def sampled() -> list[list[str]]:
        return list(itertools.islice(filter(names_an_image, (cells for _, cells in data())), _ROWS_SAMPLED))

    def rows() -> Iterator[Row]:
        with _within(path):
            yield from data()

    with _within(path):
        objects, aligned = json_table(text) if is_json else None, lambda row: row
        separator = "" if is_json else find_separator(text, lambda cells: _has_a_file(cells) or names_an_image(cells))
        head = list(itertools.islice(all_rows(), _ROWS_SAMPLED))
        header_line, header = head[0] if is_json else find_header(head, find, classes, given) or (0, [])
        if (sample := sampled()) and separator == " ":
            header = header if len(header) <= max(map(len, sample)) else []  # its headings have spaces in them
            aligned = aligner(header, sample, find, classes)
            sample = sampled()
        if not sample:
            raise UserError(_no_images([cells for line, cells in head if line > header_line], finder))
        return find_columns(header, sample, find, classes, given), rows()


def _no_images(rows: list[list[str]], finder: FileFinder) -> str:
    names = [text for cells in rows if len(cells) > 1 for text in cells]
    if not names:
        return f"no row names an image in {finder.root}. It needs two columns: file and label."
    name = next(filter(is_file_name, names), names[0])
    return (
        f"no row names an image in {finder.root}: it has {name[:200]!r} where the folder has {finder.example(name)!r}. "
        "Each row needs an image's path within that folder, or an ending of it."
    )


def _has_a_file(cells: list[str]) -> bool:
    return len(cells) > 1 and any(map(is_file_name, cells))


def _is_title(cells: list[str], find: Callable[[str], list[int]]) -> bool:
    return sum(map(bool, cells)) == 1 and not any(is_file_name(text) or find(text) for text in cells)

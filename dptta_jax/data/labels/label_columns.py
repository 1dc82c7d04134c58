"""Finds a labels file's header, and the columns of the file and of the label. A header is believed."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from dptta_jax.data.images.decode import is_file_name
from dptta_jax.data.labels.classes import NO_LABEL, ClassIndex, as_number
from dptta_jax.errors import UserError, listed
from dptta_jax.tables import Row

Cells = Sequence[str]
Find = Callable[[str], list[int]]
# Likeliest first. Letter case and separators do not count: ClassId is class_id.
FILE_HEADINGS = (
    "file", "filename", "path", "filepath", "image", "imageid", "imagename", "imagepath", "imagefile", "img", "id",
)  # fmt: skip
LABEL_HEADINGS = (
    "label", "labels", "class", "classname", "classid", "category", "target", "wnid", "labelname", "labelid",
)  # fmt: skip
_BOXES = re.compile(r"(.+?)(?: [\d.]+){4}(?: \1(?: [\d.]+){4})*")  # as in ImageNet's localisation labels
_FLAGS = {"true": 1, "false": 0, "": 0}


class Columns(NamedTuple):
    header: Cells  # empty if there is none
    file: int
    label: int | None  # None for a one-hot table, and for one of ids alone
    one_hot: dict[int, str]  # the class that each of its columns stands for
    ids: int | None = None

    def title(self, column: int) -> str:
        return _title(self.header, column)

    def label_of(self, cells: Cells, classes: ClassIndex) -> str:
        if self.label is not None:
            return _without_boxes(cell(cells, self.label), classes)
        marked = [column for column in self.one_hot if _flag(cell(cells, column)) != 0]
        # A column that names no class is a misspelt one if nothing else is marked, and otherwise some other flag.
        marked = [column for column in marked if classes.knows(self.one_hot[column])] or marked
        if len(marked) > 1 or any(_flag(cells[column]) != 1 for column in marked):
            raise UserError(f"it marks {listed(self.one_hot[c] for c in marked)}, and not one class by a 1. Keep one.")
        return self.one_hot[marked[0]] if marked else ""


def cell(cells: Cells, column: int) -> str:
    return cells[column] if column < len(cells) else ""


def find_header(head: Sequence[Row], find: Find, classes: ClassIndex, given: Sequence[str]) -> Row | None:
    """Among a file's first rows. Titles may stand above it; a row whose file is absent must not pass for it."""
    wide = [row for row in head if sum(map(bool, row[1])) > 1 or row[1][:2] in (["", "0"], ["", "label"])]
    if len(wide) > 1 and wide[0][1] == ["0", "1"] and any(map(is_file_name, wide[1][1])):  # pandas's own headings
        return wide[0]
    first = next((n for n, (_, cells) in enumerate(wide) if any(map(find, cells))), len(wide))
    words = {*FILE_HEADINGS, *LABEL_HEADINGS, *(heading(name) for name in given if not name.isdigit())} - {""}

    def known(row: Row) -> int:
        named = [text for text in row[1] if heading(text) in words and not classes.named(text)]
        return 0 if any(map(is_file_name, row[1])) else min(2, len(named))

    if best := max(map(known, wide[: first + 1]), default=0):
        return next(row for row in reversed(wide[: first + 1]) if known(row) == best)
    for row in reversed(wide[:first]):
        cells = row[1]
        labels = {text for text in cells if text and (classes.knows(text) or classes.is_blank(text))}
        one_hot = sum(bool(classes.named(text)) for text in labels) > 1
        if not any(map(is_file_name, cells)) and (not labels or one_hot or cells == ["", "0"]):
            return row
    return None


def find_columns(
    header: Cells, sample: Sequence[Cells], find: Find, classes: ClassIndex, given: Sequence[str]
) -> Columns:
    """`sample` has rows of data that name an image. `given` has the user's columns of files, labels and ids, or ""."""
    width = max(map(len, [header, *sample]))
    values = [[cell(cells, column) for cells in sample] for column in range(width)]
    options = ("data.file_column", "data.label_column", "data.ids")
    file, label, ids = (given_column(header, width, *pair) for pair in zip(given, options, strict=True))
    headed = [
        n for word in LABEL_HEADINGS for n, text in enumerate(header) if heading(text) == word and n not in (file, ids)
    ]
    headed = [column for column in headed if not classes.named(header[column])]
    if file is None:
        candidates = {n: values[n] for n in range(width) if n not in (label, *headed[:1])}
        file = _file_column(header, candidates, find)
        _check_is_no_row_number(header, candidates, file, find, has_labels=len(candidates) < width or width > 2)
    if label is None and headed:
        _check_labels_agree(header, values, [column for column in headed if column != file], classes)
    if label is None and headed and all(as_number(x) is not None or classes.is_blank(x) for x in values[headed[0]]):
        _check_names_agree(header, values, headed[0], file, classes)
    if label is not None or headed:
        return Columns(header, file, headed[0] if label is None else label, {}, ids)

    others = [n for n in range(width) if n not in (file, ids) and (any(values[n]) or cell(header, n))]
    others = [column for column in others if cell(header, column)] or others  # pandas leaves its index unnamed
    flags = {
        column: re.sub(r"(?i)^(label|class|category|target)_(?=.)", "", header[column])
        if not classes.knows(header[column]) else header[column]
        for column in others
        if cell(header, column) and _has_flags(values[column], classes.knows(header[column]))
    }  # fmt: skip
    if sum(map(classes.knows, flags.values())) > 1:
        return Columns(header, file, None, flags, ids)
    # Among several columns, numbers may be anything. Only class names tell which has the labels.
    named = others if len(others) == 1 else [column for column in others if _has_names(values[column], classes)]
    if not others and ids is not None:
        return Columns(header, file, None, {}, ids)
    if not others:
        raise UserError("it has no column of labels. It needs two columns: file and label.")
    if len(named) != 1:
        raise UserError(
            f"the labels could be in {listed(_title(header, column) for column in named or others)}. Name one in "
            "data.label_column, by its heading or its place from 1. A one-hot table needs class names as headings."
        )
    return Columns(header, file, named[0], {}, ids)


def _file_column(header: Cells, values: dict[int, list[str]], find: Find) -> int:
    found = {column: [find(text) for text in texts] for column, texts in values.items()}

    def merit(column: int) -> tuple[bool, bool, int, bool]:
        word, files = heading(cell(header, column)), {tuple(match) for match in found[column] if match}
        headed = bool(files) and word in FILE_HEADINGS and word != "id"
        spelled_out = any(
            match and is_file_name(text) for text, match in zip(values[column], found[column], strict=True)
        )
        rows = sum(len(match) == 1 for match in files) + len(files)
        return spelled_out or headed, headed, rows, word == "id"

    merits = {column: (*merit(column), bool(cell(header, column))) for column in values}
    greatest = max(merits.values(), default=None)
    best = [column for column in values if merits[column] == greatest]
    if not best or not any(found[best[0]]):
        raise UserError("no column names the images. Name one in data.file_column.")
    if any(found[column] != found[best[0]] for column in best):
        raise UserError(
            f"the files could be in {listed(_title(header, column) for column in best)}. "
            "Name one in data.file_column, by its heading or its place from 1."
        )
    return best[0]


def _check_is_no_row_number(
    header: Cells, values: dict[int, list[str]], file: int, find: Find, has_labels: bool
) -> None:
    """Numbers that fit the files may only count the rows, while another column tells of other files."""
    if any(text and as_number(text) is None for text in values[file]):
        return

    def is_headed(column: int) -> bool:
        return heading(cell(header, column)) in set(FILE_HEADINGS) - {"id"}

    for column in sorted(set(values) - {file}):
        paths = [text.partition("?")[0] for text in values[column]]
        numbers = ["".join(re.findall(r"\d+", Path(path).stem)[-1:]) for path in paths]
        names_others = has_labels and len(set(numbers)) == len(numbers) > 1 and all(map(find, numbers))
        is_rival = not is_headed(file) and (names_others or (is_headed(column) and "id" not in heading(header[column])))
        for own, text, path, number in zip(values[file], values[column], paths, numbers, strict=True):
            if (is_file_name(path) or (is_rival and text)) and number != own:
                raise UserError(
                    f"the files could be in {_title(header, file)} or {_title(header, column)}, which disagree "
                    f"({own!r} and {text!r}). Name one in data.file_column, by its heading or its place from 1."
                )


def _check_labels_agree(header: Cells, values: Sequence[Cells], headed: Sequence[int], classes: ClassIndex) -> None:
    """Several columns may be headed as labels. Names beat numbers, but two of one kind must say the same."""
    for column in headed[1:]:
        pairs = [
            pair for pair in zip(values[headed[0]], values[column], strict=True) if not any(map(classes.is_blank, pair))
        ]
        if all(classes.knows(two) and (as_number(one) is None) == (as_number(two) is None) for one, two in pairs):
            for one, two in pairs:
                if (classes.named(one), as_number(one)) != (classes.named(two), as_number(two)):
                    raise UserError(
                        f"the labels could be in {_title(header, headed[0])} or {_title(header, column)}, which "
                        f"disagree ({one!r} and {two!r}). Name one in data.label_column."
                    )


def _check_names_agree(header: Cells, values: Sequence[Cells], label: int, file: int, classes: ClassIndex) -> None:
    """A column of class names may stand beside the numbers, and show that they are not the model's."""
    if not all(map(classes.knows, labels := {text for text in values[label] if not classes.is_blank(text)})):
        return  # reading the column will say so
    reading = classes.read(dict.fromkeys(labels, _title(header, label))).classes
    for column, texts in enumerate(values):
        if column not in (label, file) and "pred" not in heading(cell(header, column)) and _has_names(texts, classes):
            pairs = ((name, reading.get(text, NO_LABEL)) for name, text in zip(texts, values[label], strict=True))
            classes.check_agreement(pairs, _title(header, column), "Name the column to use in data.label_column.")


def given_column(header: Cells, width: int, name: str, option: str) -> int | None:
    if not name:
        return None
    exact = [column for column, text in enumerate(header) if text == name]
    loose = [column for column, text in enumerate(header) if text and heading(text) == heading(name)]
    placed = [int(name) - 1] if name.isdecimal() and 1 <= int(name) <= width else []
    if not (found := exact or loose or placed):
        headings = f"one of its headings ({listed(header, 12)}), or " if header else ""
        raise UserError(f"it has no column {name!r}. Set {option} to {headings}a place from 1 to {width}.")
    return found[0]


def _flag(text: str) -> int | None:
    return _FLAGS[text.casefold()] if text.casefold() in _FLAGS else as_number(text)


def _has_flags(values: Cells, is_class: bool) -> bool:
    """A few other cells do not hide a class's column: reading it will name them."""
    others = sum(_flag(text) not in (0, 1) for text in values)
    return 2 * others < len(values) if is_class else not others


def _has_names(values: Cells, classes: ClassIndex) -> bool:
    labels = [_without_boxes(text, classes) for text in values if not classes.is_blank(text)]
    return 2 * sum(as_number(text) is None and bool(classes.named(text)) for text in labels) > len(labels)


def _without_boxes(text: str, classes: ClassIndex) -> str:
    found = _BOXES.fullmatch(text) if text.count(" ") > 3 and len(text) < 10_000 else None
    return found[1] if found and not classes.named(text) else text


def heading(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.casefold())


def _title(header: Cells, column: int) -> str:
    return f"column {header[column]!r}" if cell(header, column) else f"column {column + 1}"

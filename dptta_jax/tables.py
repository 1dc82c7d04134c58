"""CSV in, however a person or a spreadsheet saved it; and CSV out, with text that stays text."""

import csv
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import chardet

from dptta_jax.errors import UserError

Row = tuple[int, list[str]]  # its line number, and its cells
# Among all that the library knows, a short Western file is as likely to be taken for Central European.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "cp1251", "cp932"]
_MAX_BYTES = 2**29
_ROWS_SAMPLED = 200
UNCLOSED = "an unclosed quote"


def as_text(cell: str) -> str:
    """Guards a cell that a spreadsheet would run as a formula. Dropping one leading apostrophe undoes it."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@", "'")) or cell.startswith(("\t", "\r")) else cell


def column_name(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", cell.casefold()).strip("_")


def read_text(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            too_long = os.fstat(file.fileno()).st_size > _MAX_BYTES
            data = b"" if too_long else file.read(_MAX_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if too_long or len(data) > _MAX_BYTES:
        raise UserError(f"{path} is over the limit of {_MAX_BYTES >> 20} MB. Keep only the rows and columns in use.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise UserError(f"{path} is a workbook or a Parquet file, not text. Save it as CSV.")
    encoding = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=_MAX_BYTES)["encoding"]
    if encoding is None:
        raise UserError(f"{path} is not text in an encoding that is known here. Save it as UTF-8.")
    return data.decode(encoding, "replace").lstrip("\ufeff").rstrip("\x1a")


def read_rows(path: Path, makes_sense: Callable[[list[str]], bool]) -> list[Row]:
    text = read_text(path)
    return list(split_rows(text, find_separator(text, makes_sense)))


def find_separator(text: str, makes_sense: Callable[[list[str]], bool]) -> str:
    """The one under which most of the first rows make sense to the caller, or else have several cells."""

    def merit(separator: str) -> tuple[int, int]:
        rows = [cells for _, cells in itertools.islice(split_rows(text, separator), _ROWS_SAMPLED)]
        sensible = sum(map(makes_sense, rows))
        return sensible, 0 if sensible else sum(len(cells) > 1 for cells in rows)

    return max(",;\t| ", key=merit)


def split_lines(text: str) -> Iterator[str]:
    """One at a time, and only at line ends: `str.splitlines` knows others."""
    return (found[1] + "\n" for found in re.finditer(r"([^\r\n]*)(?:\r\n?|\n|\Z)", text))


def split_rows(text: str, separator: str) -> Iterator[Row]:
    """The rows that are not empty."""
    reader = csv.reader(split_lines(text), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield reader.line_num, cells
    except csv.Error:  # an unclosed quote swallowed the rest: keep it as a row, which the caller will refuse
        yield reader.line_num, [UNCLOSED, "?"]

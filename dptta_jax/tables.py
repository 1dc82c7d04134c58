"""CSV in, however a person or a spreadsheet saved it; and CSV out, with text that stays text."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from dptta_jax.errors import UserError

Row = tuple[int, list[str]]  # its line number, and its cells


def as_text(cell: str) -> str:
    """Guards a cell that a spreadsheet would run as a formula. Dropping one leading apostrophe undoes it."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@", "'")) or cell.startswith(("\t", "\r")) else cell


def column_name(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", cell.casefold()).strip("_")


def read_rows(path: Path, makes_sense: Callable[[list[str]], bool]) -> list[Row]:
    """The non-empty rows, split at the separator under which the most rows make sense to the caller."""
    text = _read_text(path)
    readings = [list(_rows(text, separator)) for separator in ",;\t| "]
    return max(readings, key=lambda rows: sum(makes_sense(cells) for _, cells in rows))


def _rows(text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error:  # an unclosed quote swallowed the rest: keep it as a row, which the caller will refuse
        yield reader.line_num, ["an unclosed quote", "?"]


def _read_text(path: Path) -> str:
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook, not text. Save it as CSV.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if b"\0" in data[:2]:
        return data.decode("utf-16-le" if data[0] else "utf-16-be", errors="replace")
    try:
        return data.decode("utf-8-sig").rstrip("\x1a")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")

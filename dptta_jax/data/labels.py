"""Labels for a user's files: from the names of their folders, or from a CSV of file and label."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from dptta_jax.data.catalog import NO_LABEL
from dptta_jax.data.classes import ClassIndex, validation_wordnet_ids
from dptta_jax.errors import UserError, listed
from dptta_jax.tables import Row, column_name, read_rows

_FILE_COLUMNS = ("file", "filename", "file_name", "path", "filepath", "file_path", "image", "image_id", "imageid")
_LABEL_COLUMNS = ("label", "labels", "class", "class_name", "class_id", "category", "target", "wnid")


def labels_from_folders(files: Sequence[str], classes: ClassIndex, required: bool, notes: list[str]) -> np.ndarray:
    """The class is the outermost folder or the innermost, whichever names more of the model's classes."""
    folders = [posixpath.dirname(file) for file in files]
    distinct = set(folders) - {""}
    if not distinct and classes.num_classes == 1000 and (wordnet := validation_wordnet_ids(files)):
        return np.array(classes.find_all(wordnet, "in ImageNet's validation labels"))
    levels = [{folder: folder.split("/")[level] for folder in distinct} for level in (0, -1)]
    # Distinct names count, or severity folders 1 to 5 would pass for class numbers.
    names = max(levels, key=lambda names: sum(classes.find(name) is not None for name in set(names.values())))
    if not required and all(classes.find(name) is None for name in names.values()):
        if names:
            notes.append(f"No folder ({listed(sorted(set(names.values())), 3)}) is a class of the model: not scored.")
        return np.full(len(files), NO_LABEL)
    if not names:
        raise UserError("data.labels=folders, but the images are not in class folders. Give a CSV, or use none.")
    ordered = sorted(names)
    found = classes.find_all([names[f] for f in ordered], "a folder's name", "Or set data.labels to a CSV or none.")
    if loose := folders.count(""):
        notes.append(f"{loose} images are in no class folder, and are not scored.")
    label_of = dict(zip(ordered, found, strict=True))
    return np.array([label_of.get(folder, NO_LABEL) for folder in folders])


def labels_from_csv(path: Path, root: Path, files: Sequence[str], classes: ClassIndex, notes: list[str]) -> np.ndarray:
    """`files` are relative to `root`. A row may give any part of a file's path that only it has."""
    matches = _matcher(root, files)
    rows = read_rows(path, lambda cells: len(cells) > 1 and any(map(matches, cells)))
    rows, file_column, label_column = _table(path, rows, matches)
    labels = np.full(len(files), NO_LABEL)
    for line, cells in rows:
        name, label = (cells[column] if column < len(cells) else "" for column in (file_column, label_column))
        if name.startswith("#") and not matches(name):
            continue
        where, found = f"{path}, line {line}", matches(name)
        if len(found) != 1:
            fault = f"could be {listed(files[index] for index in found)}" if found else f"is not an image in {root}"
            raise UserError(f"{where}: {name!r} {fault}. Give its path within that folder, or remove the row.")
        if label:
            [number] = classes.find_all([label], where)
            if labels[found[0]] not in (NO_LABEL, number):
                raise UserError(f"{where}: {name!r} already has another label. Keep one row for it.")
            labels[found[0]] = number
    if unlabelled := [file for file, label in zip(files, labels, strict=True) if label == NO_LABEL]:
        notes.append(f"{path.name} has no label for {listed(unlabelled, 3)}: not scored.")
    return labels


def _table(path: Path, rows: list[Row], matches: Callable[[str], list[int]]) -> tuple[list[Row], int, int]:
    """The rows of data, below any title and header, and the columns of the file and the label."""
    for position, (_, cells) in enumerate(rows):
        names = [column_name(cell) for cell in cells]
        columns = [[names.index(name) for name in known if name in names] for known in (_FILE_COLUMNS, _LABEL_COLUMNS)]
        if all(columns):
            return [row for row in rows[position + 1 :] if row[1] != cells], columns[0][0], columns[1][0]
        filled = [column for column, cell in enumerate(cells) if cell]
        if len(filled) > 1 and (files := [column for column in filled if matches(cells[column])]):
            if len(filled) > 2:
                raise UserError(f"{path} has more than two columns. Head the two to use with `file` and `label`.")
            # Above this row, only a title or a header may be passed over, not a file that is missing.
            missing = [row for row in rows[:position] if len(row[1]) == len(cells) and _has_extension(row[1][files[0]])]
            return missing + rows[position:], files[0], sum(filled) - files[0]
    raise UserError(f"No row of {path} names one of the images. It needs two columns: file and label.")


def _has_extension(name: str) -> bool:
    return posixpath.splitext(name)[1][1:].isalpha()


def _matcher(root: Path, files: Sequence[str]) -> Callable[[str], list[int]]:
    def loose(name: str) -> str:
        return unicodedata.normalize("NFC", name.replace("\\", "/")).casefold().removeprefix("./")

    exact, endings = {file: index for index, file in enumerate(files)}, defaultdict(list)
    for index, file in enumerate(files):
        parts = loose(f"{root.absolute()}/{file}").split("/")
        for start in range(len(parts)):
            for ending in {"/".join(parts[start:]), posixpath.splitext("/".join(parts[start:]))[0]}:
                endings[ending].append(index)

    def matches(name: str) -> list[int]:
        if name in exact:
            return [exact[name]]
        return endings.get(loose(name)) or endings.get(loose(name.removeprefix("'"))) or []

    return matches

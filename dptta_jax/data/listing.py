"""Finds the image files under a folder, and leaves out what systems and people leave beside them."""

import os
from collections.abc import Iterator
from pathlib import Path

from dptta_jax.data.decode import EXTENSIONS, open_image
from dptta_jax.errors import UserError, listed

_JUNK = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found", "thumbs.db", "desktop.ini"}


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _JUNK


def subfolders(folder: Path) -> dict[str, Path]:
    return {entry.name: Path(entry.path) for entry in _entries(folder) if entry.is_dir() and not is_junk(entry.name)}


def list_images(root: Path, notes: list[str]) -> tuple[list[str], list[int]]:
    """Paths relative to `root`, sorted, and their sizes in bytes."""
    sizes, skipped = {}, []
    for name, entry in _walk(root, "", frozenset()):
        if not is_junk(entry.name) and _is_image(entry):
            sizes[name] = entry.stat().st_size if entry.is_file() else 0
        elif not entry.name.startswith("._") and entry.name.casefold() not in _JUNK | {".ds_store"}:
            skipped.append(name)
    if not sizes:
        raise UserError(f"There are no images under {root}. Give a folder of image files; unpack any archives first.")
    if skipped:
        notes.append(f"Left out of {root.name}, as hidden or not images: {listed(skipped, 3)}.")
    files = sorted(sizes)
    return files, [sizes[name] for name in files]


def _walk(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    real = folder.resolve()
    if real in ancestors:  # a link back up the tree
        return
    for entry in _entries(folder):
        if not entry.is_dir():
            yield prefix + entry.name, entry
        elif not is_junk(entry.name):
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", ancestors | {real})


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from error


def _is_image(entry: os.DirEntry[str]) -> bool:
    """By its extension, so that a damaged image or a broken link keeps its slot; or else by its header."""
    if os.path.splitext(entry.name)[1].lower() in EXTENSIONS:
        return entry.is_file() or not os.path.exists(entry.path)
    if not entry.is_file():  # opening a pipe would hang
        return False
    try:
        with open_image(entry.path):
            return True
    except Exception:  # decoders raise all sorts on files that are not theirs
        return False

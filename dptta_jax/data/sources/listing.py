"""Finds the image files under a folder, each once, and leaves out what systems and people leave beside them."""

import collections
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dptta_jax.data.images.decode import EXTENSIONS, missing_extra, open_in_place
from dptta_jax.data.images.dicom import is_dicom
from dptta_jax.data.sources.disk import origin_of, reading
from dptta_jax.errors import BadImage, NoImages, UserError, listed

_JUNK = {
    "__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found", "thumbs.db", "desktop.ini",
    "dicomdir",
}  # fmt: skip
_LEADS_NOWHERE = (errno.ENOENT, errno.ELOOP, errno.ENOTDIR)


class Listing(NamedTuple):
    files: list[str]  # relative to the folder, sorted
    sizes: list[int]
    origins: np.ndarray
    broken: frozenset[str]  # links that lead nowhere. They keep their slots, and are never opened
    notes: list[str]


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _JUNK


def subfolders(folder: Path) -> dict[str, Path]:
    return {e.name: Path(e.path) for e in _entries(folder) if not is_junk(e.name) and _is_folder(e)}


def list_images(root: Path) -> Listing:
    files, sizes, origins = list[str](), list[int](), dict[int, None]()
    skipped, again, broken, forbidden = list[str](), list[str](), list[str](), list[str]()
    for name, path, status in walk(root, again):
        base = name.rpartition("/")[2]
        if is_junk(base) or not _is_image(path, status):
            if not base.startswith("._") and base.casefold() not in _JUNK | {".ds_store"}:
                skipped.append(name if status else f"{name} (a broken link)")
        elif (origin := origin_of(path, status or os.lstat(path))) in origins:
            again.append(name)
        else:
            files.append(name)
            sizes.append(status.st_size if status else 0)
            origins[origin] = None
            if status is None:
                broken.append(name)
            elif not status.st_mode & stat.S_IROTH and not os.access(path, os.R_OK):
                forbidden.append(name)
    if not files:
        raise NoImages(f"There are no images under {root}. Give a folder of image files; unpack any archives first.")
    if forbidden:
        raise UserError(f"No permission to read {listed(forbidden, 3)} in {root}. Allow it, or move them out.")
    if 2 * len(broken) > len(files):
        raise UserError(f"Most images in {root} are broken links ({listed(broken, 3)}). Mount what they point to.")
    remarks = (
        (skipped, f"Left out of {root.name}, as hidden or not images"),
        (again, f"Left out of {root.name}, as links to images that it has under another name"),
        (broken, f"Broken links in {root.name}, which count as unreadable images"),
    )
    notes = [f"{what}: {listed(names, 3)}." for names, what in remarks if names]
    order = sorted(range(len(files)), key=files.__getitem__)
    in_order = np.fromiter(origins, np.int64, len(origins))[order]
    return Listing([files[i] for i in order], [sizes[i] for i in order], in_order, frozenset(broken), notes)


def walk(root: Path, again: list[str]) -> Iterator[tuple[str, str, os.stat_result | None]]:
    """Each file's name, path and status (None for a broken link). Folders that are reached twice go in `again`.

    Symbolic links come last, so that a file is first met under its own name.
    """
    pending, entered = collections.deque([("", str(root))]), set()
    while pending:
        name, path = pending.popleft()
        status = _status(path)
        if status is None or not stat.S_ISDIR(status.st_mode):
            yield name, path, status
        elif is_junk(name.rpartition("/")[2]):
            continue
        elif (origin := origin_of(path, status)) in entered:
            again.append(f"{name}/")
        else:
            entered.add(origin)
            entries, prefix = _entries(path), name and f"{name}/"
            pending.extend((prefix + e.name, e.path) for e in entries if e.is_symlink())
            pending.extendleft((prefix + e.name, e.path) for e in reversed(entries) if not e.is_symlink())


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError as error:
        if error.errno in _LEADS_NOWHERE and os.path.islink(path):
            return None
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()  # `is_dir` raises on a link to itself


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from error


def _is_image(path: str, status: os.stat_result | None) -> bool:
    """By its extension, so that a damaged image or a broken link keeps its slot; or else by its header."""
    if status and not stat.S_ISREG(status.st_mode):  # opening a pipe would hang
        return False
    extension = os.path.splitext(path)[1].lower()
    if extension not in EXTENSIONS:
        if status is None or (extension and not os.access(path, os.R_OK)):
            return False
        with reading(path), open(path, "rb") as file:
            head = file.read(1024)
        extension = ".dcm" if is_dicom(head) and (head[128:132] == b"DICM" or b"1.2.840.10008" in head) else ""
        if not extension:
            return _has_image_header(path)
    if extra := missing_extra(extension):
        raise UserError(f"{path} needs the {extra} extra. In the checkout, run pip install '.[{extra}]'.")
    return True


def _has_image_header(path: str) -> bool:
    try:
        open_in_place(path).close()
    except BadImage:
        return False
    return True

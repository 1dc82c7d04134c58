"""Folders of image files: an ImageNet-C tree, or a user's own images."""

import functools
import re
from pathlib import Path

import numpy as np

from dptta_jax.data.catalog import (
    CLEAN,
    CORRUPTIONS,
    NO_LABEL,
    TUNING_CORRUPTIONS,
    Catalog,
    Domain,
    default_corruptions,
)
from dptta_jax.data.classes import IMAGENET_R, ClassIndex
from dptta_jax.data.decode import open_image
from dptta_jax.data.labels import labels_from_csv, labels_from_folders
from dptta_jax.data.listing import list_images, subfolders
from dptta_jax.errors import UserError, listed

_ARCHIVES = ("noise", "blur", "weather", "digital", "extra")  # ImageNet-C's five downloads, if unpacked apart


def corruption_folders(root: Path) -> dict[str, Path]:
    folders = {name.casefold(): path for name, path in subfolders(root).items()}
    for archive in set(_ARCHIVES) & set(folders):
        folders |= {name.casefold(): path for name, path in subfolders(folders[archive]).items()}
    found = {name: folders[name] for name in (*CORRUPTIONS, *TUNING_CORRUPTIONS, CLEAN) if name in folders}
    # A class may be called snow or fog. Only severity folders tell that this is a tree of corruptions.
    return found if any(_severities(path) for name, path in found.items() if name != CLEAN) else {}


def tree_catalog(root: Path, classes: ClassIndex, labels: str) -> Catalog:
    """root/CORRUPTION/SEVERITY/CLASS/image, and optionally root/clean/CLASS/image."""
    folders, notes = corruption_folders(root), list[str]()
    read = _Reader(root, classes, labels, notes)

    def domain(name: str, severity: int) -> Domain:
        if name == CLEAN:
            return read(folders[name])
        if str(severity) not in (found := _severities(folders[name])):
            raise UserError(
                f"There is no folder {folders[name] / str(severity)}. "
                + (f"Set data.severity to one that it has: {listed(found)}." if found else "Unpack it again.")
            )
        return read(folders[name] / str(severity))

    default, description = default_corruptions(list(folders), notes), f"the ImageNet-C tree at {root}"
    return Catalog("imagenet_c", description, default, tuple(folders), domain, has_severities=True, notes=notes)


def folder_catalog(root: Path, classes: ClassIndex, labels: str, split_into_domains: bool) -> Catalog:
    """One domain of everything under `root`, or one for each of its subfolders."""
    own_name, notes = root.absolute().name, list[str]()
    folders = subfolders(root) if split_into_domains else {own_name: root}
    if not folders:
        raise UserError(f"{root} has no subfolders to use as domains. Leave data.domains unset.")
    if not split_into_domains and any("_" in name and name in CORRUPTIONS for name in subfolders(root)):
        notes.append("Its corruption folders have no severity folders, so all is one domain. Try data.domains=all.")
    read = _Reader(root, classes, labels, notes)
    mask = IMAGENET_R if re.fullmatch(r"imagenet[-_ ]?r", own_name.casefold()) else None
    names = tuple(folders)
    return Catalog(
        "folder", f"the images in {root}", names, names, lambda name, _: read(folders[name]), classes=mask, notes=notes
    )


def _severities(folder: Path) -> list[str]:
    return [name for name in subfolders(folder) if name in ("1", "2", "3", "4", "5")]


class _Reader:
    """Makes a labelled domain of any folder under `root`."""

    def __init__(self, root: Path, classes: ClassIndex, labels: str, notes: list[str]) -> None:
        self.root, self.classes, self.labels, self.notes = root, classes, labels, notes

    def __call__(self, folder: Path) -> Domain:
        files, sizes = list_images(folder, self.notes)
        if self.labels == "none":
            labels = np.full(len(files), NO_LABEL)
        elif self.labels in ("auto", "folders"):
            labels = labels_from_folders(files, self.classes, self.labels == "folders", self.notes)
        else:
            inside = folder.relative_to(self.root)
            labels = np.array([self._from_csv.get((inside / file).as_posix(), NO_LABEL) for file in files])
        return Domain(
            files,
            labels,
            lambda i: open_image(f"{folder}/{files[i]}"),
            lambda i: (folder / files[i]).read_bytes(),
            sizes,
        )

    @functools.cached_property
    def _from_csv(self) -> dict[str, int]:
        files, _ = list_images(self.root, [])
        labels = labels_from_csv(Path(self.labels), self.root, files, self.classes, self.notes)
        return dict(zip(files, labels.tolist(), strict=True))

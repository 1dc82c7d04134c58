"""Folders of image files: an ImageNet-C tree, or a user's own images."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from dptta_jax.data.catalog import (
    CLEAN,
    CORRUPTIONS,
    TUNING_CORRUPTIONS,
    Catalog,
    Domain,
    Labelling,
    Request,
    default_corruptions,
)
from dptta_jax.data.images.decode import open_file
from dptta_jax.data.labels.classes import NO_LABEL, SORTED, ClassIndex
from dptta_jax.data.labels.file_finder import FileFinder
from dptta_jax.data.labels.folder_labels import labels_from_folders
from dptta_jax.data.labels.imagenet import subset_ids, subset_named
from dptta_jax.data.labels.label_file import LabelOptions, labels_from_file
from dptta_jax.data.sources.disk import read_file
from dptta_jax.data.sources.listing import Listing, list_images, subfolders
from dptta_jax.errors import BadImage, UserError, listed

_ARCHIVES = ("noise", "blur", "weather", "digital", "extra")  # ImageNet-C's five downloads, if unpacked apart
_SPLITS = ("images", "val", "validation", "test")


def corruption_folders(root: Path) -> dict[str, Path]:
    folders = {name.casefold(): path for name, path in subfolders(root).items()}
    for archive in set(_ARCHIVES) & set(folders):
        folders |= {name.casefold(): path for name, path in subfolders(folders[archive]).items()}
    found = {name: folders[name] for name in (*CORRUPTIONS, *TUNING_CORRUPTIONS, CLEAN) if name in folders}
    # A class may be called snow or fog. Only severity folders tell that this is a tree of corruptions.
    return found if any(_severities(path) for name, path in found.items() if name != CLEAN) else {}


def tree_catalog(root: Path, classes: ClassIndex, options: LabelOptions) -> Catalog:
    """root/CORRUPTION/SEVERITY/CLASS/image, and optionally root/clean/CLASS/image."""
    folders, reader = corruption_folders(root), _Reader(root, options, Labelling(classes), [])

    def folder(name: str, severity: int) -> Path:
        if name == CLEAN:
            return folders[name]
        if str(severity) not in (found := _severities(folders[name])):
            raise UserError(
                f"There is no folder {folders[name] / str(severity)}. "
                + (f"Set data.severity to one that it has: {listed(found)}." if found else "Unpack it again.")
            )
        return folders[name] / str(severity)

    return Catalog(
        "imagenet_c",
        f"the ImageNet-C tree at {root}",
        default_corruptions(list(folders), reader.notes),
        tuple(folders),
        lambda requests: reader.domains([folder(*request) for request in requests]),
        reader.labelling,
        has_severities=True,
        notes=reader.notes,
    )


def folder_catalog(root: Path, classes: ClassIndex, options: LabelOptions, split_into_domains: bool) -> Catalog:
    """One domain of everything under `root`, or one for each of its subfolders."""
    reader, inside = _Reader(root, options, Labelling(classes), []), subfolders(root)
    folders = inside if split_into_domains else {root.absolute().name: root}
    if not folders:
        raise UserError(f"{root} has no subfolders to use as domains. Leave data.domains unset.")
    if not split_into_domains and any("_" in name and name in CORRUPTIONS for name in inside):
        reader.notes.append(
            "Its corruption folders have no severity folders, so all is one domain. Try data.domains=all."
        )

    def domains(requests: Sequence[Request]) -> list[Domain]:
        chosen = [folders[name] for name, _ in requests]
        found = reader.domains(chosen)
        reader.choose_mask(chosen if split_into_domains else list(inside.values()))
        return found

    names = tuple(folders)
    return Catalog("folder", f"the images in {root}", names, names, domains, reader.labelling, notes=reader.notes)


def _severities(folder: Path) -> list[str]:
    return [name for name in subfolders(folder) if name in ("1", "2", "3", "4", "5")]


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Makes labelled domains of folders under `root`."""

    root: Path
    options: LabelOptions
    labelling: Labelling
    notes: list[str]

    def domains(self, folders: Sequence[Path]) -> list[Domain]:
        listings = {folder: list_images(folder, self.notes) for folder in dict.fromkeys(folders)}
        labels = dict(zip(listings, self._labels(listings), strict=True))
        return [_domain(folder, listings[folder], labels[folder]) for folder in folders]

    def choose_mask(self, parts: Sequence[Path]) -> None:
        """By the name of the source, or of all its `parts` in use, if the model has those classes."""
        root = Path(os.path.abspath(self.root))
        own = subset_named(root.parent.name if root.name in _SPLITS else root.name) or subset_named(root.resolve().name)
        masks = {own} if own else {subset_named(part.name) for part in parts}
        known = sorted(m for m in masks if m and all(map(self.labelling.classes.named, subset_ids(m))))
        if known and len(masks) == 1:
            self.labelling.mask = known[0]
        elif known:
            self.notes.append(
                f"{known[0]} is defined over 200 classes, but a run has one set of classes for all its images. "
                "For the usual score, run its folder alone."
            )

    def _labels(self, listings: Mapping[Path, Listing]) -> list[np.ndarray]:
        options, files = self.options, [listing.files for listing in listings.values()]
        if options.labels == "none":
            return [np.full(len(names), NO_LABEL) for names in files]
        if options.labels in ("auto", "folders"):
            required, sort = options.labels == "folders", options.class_names == SORTED
            return labels_from_folders(files, self.labelling, self.notes, required, sort)
        return labels_from_file(options, FileFinder(self.root, listings), self.labelling, self.notes)


def _domain(folder: Path, listing: Listing, labels: np.ndarray) -> Domain:
    files, sizes, origins, broken = listing

    def open_image(index: int) -> Image.Image | np.ndarray:
        if files[index] in broken:
            raise BadImage("a link that leads nowhere")
        return open_file(f"{folder}/{files[index]}", sizes[index])

    def stored(index: int, length: int = -1) -> bytes:
        return b"" if files[index] in broken else read_file(f"{folder}/{files[index]}", length)

    return Domain(files, labels, open_image, stored, origins, sizes, head=stored)

"""Folders of image files: an ImageNet-C tree, or a user's own images."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dptta_jax.data.catalog import (
    CLEAN,
    CORRUPTIONS,
    TUNING_CORRUPTIONS,
    Catalog,
    Domain,
    Labelling,
    Labels,
    Request,
    default_corruptions,
)
from dptta_jax.data.images.decode import OpenImage, open_file
from dptta_jax.data.labels.classes import NO_LABEL, ClassIndex
from dptta_jax.data.labels.file_finder import FileFinder
from dptta_jax.data.labels.folder_labels import ids_from_folders, labels_from_folders
from dptta_jax.data.labels.imagenet import subset_ids, subset_named
from dptta_jax.data.labels.label_file import FOLDER, LabelOptions, labels_from_file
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
    folders = corruption_folders(root)

    def folder(name: str, severity: int) -> Path:
        if name == CLEAN:
            return folders[name]
        if str(severity) not in (found := _severities(folders[name])):
            raise UserError(
                f"There is no folder {folders[name] / str(severity)}. "
                + (f"Set data.severity to one that it has: {listed(found)}." if found else "Unpack it again.")
            )
        return folders[name] / str(severity)

    def domains(requests: Sequence[Request]) -> list[Domain]:
        return _domains(root, [folder(*request) for request in requests], classes, options)

    default, notes = default_corruptions(list(folders))
    description = f"the ImageNet-C tree at {root}"
    return Catalog("imagenet_c", description, default, tuple(folders), domains, has_severities=True, notes=notes)


def folder_catalog(root: Path, classes: ClassIndex, options: LabelOptions, split_into_domains: bool) -> Catalog:
    """One domain of everything under `root`, or one for each of its subfolders."""
    inside, notes = subfolders(root), []
    folders = inside if split_into_domains else {root.absolute().name: root}
    if not folders:
        raise UserError(f"{root} has no subfolders to use as domains. Leave data.domains unset.")
    if not split_into_domains and any("_" in name and name in CORRUPTIONS for name in inside):
        notes.append("Its corruption folders have no severity folders, so all is one domain. Try data.domains=all.")

    def domains(requests: Sequence[Request]) -> list[Domain]:
        chosen = [folders[name] for name, _ in requests]
        found = _domains(root, chosen, classes, options)
        return _masked(found, root, chosen if split_into_domains else list(inside.values()))

    return Catalog("folder", f"the images in {root}", tuple(folders), tuple(folders), domains, notes=notes)


def _severities(folder: Path) -> list[str]:
    return [name for name in subfolders(folder) if name in ("1", "2", "3", "4", "5")]


def _masked(domains: list[Domain], root: Path, parts: Sequence[Path]) -> list[Domain]:
    """By the name of the source, or of all its `parts` in use, if the model has those classes."""
    root, labelling, notes = Path(os.path.abspath(root)), domains[0].labelling, []
    own = subset_named(root.parent.name if root.name in _SPLITS else root.name) or subset_named(root.resolve().name)
    masks = {own} if own else {subset_named(part.name) for part in parts}
    known = sorted(mask for mask in masks if mask and all(map(labelling.classes.named, subset_ids(mask))))
    if known and len(masks) == 1:
        labelling = labelling._replace(mask=known[0])
    elif known:
        notes.append(
            f"{known[0]} is defined over 200 classes, but a run has one set of classes for all its images. "
            "For the usual score, run its folder alone."
        )
    return [dataclasses.replace(domain, labelling=labelling, notes=(*domain.notes, *notes)) for domain in domains]


def _domains(root: Path, folders: Sequence[Path], classes: ClassIndex, options: LabelOptions) -> list[Domain]:
    listings = {folder: list_images(folder) for folder in dict.fromkeys(folders)}
    files = [listing.files for listing in listings.values()]
    if options.has_file:
        labels = labels_from_file(options, FileFinder(root, listings), classes)
    elif options.labels == "none":
        labels = Labels([np.full(len(names), NO_LABEL) for names in files], Labelling(classes))
    else:
        labels = labels_from_folders(files, classes, options.labels == "folders", options.sorting)
    if options.ids == FOLDER:
        ids = ids_from_folders(files, labels.labelling.classes)
        labels = labels._replace(ids=ids, notes=[*labels.notes, f"The ids are folders, such as {ids[0][0]}."])
    return [_domain(folder, listings[folder], labels, list(listings).index(folder)) for folder in folders]


def _domain(folder: Path, listing: Listing, labels: Labels, number: int) -> Domain:
    files, sizes, origins, broken, notes = listing

    def path(index: int) -> str:
        return f"{folder}/{files[index]}"

    def open_image(index: int) -> OpenImage:
        if files[index] in broken:
            raise BadImage("a link that leads nowhere")
        return open_file(path(index), sizes[index])

    def stored(index: int) -> bytes:
        return b"" if files[index] in broken else read_file(path(index))

    own, ids, notes = labels.per_domain[number], labels.ids[number] if labels.ids else None, [*notes, *labels.notes]
    return Domain(files, own, labels.labelling, open_image, stored, origins, sizes, path, ids=ids, notes=notes)

"""From `data.source` and its options to the domains that a run visits."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dptta_jax.data.catalog import CLEAN, TUNING_CORRUPTIONS, Catalog, Domain, Request
from dptta_jax.data.images.preview import pixel_notes
from dptta_jax.data.labels.classes import NO_LABEL, ClassIndex
from dptta_jax.data.labels.label_file import FOLDER, LabelOptions
from dptta_jax.data.sources.cifar import cifar_catalog, corruption_arrays
from dptta_jax.data.sources.demo import demo_catalog, is_demo
from dptta_jax.data.sources.folders import corruption_folders, folder_catalog, tree_catalog
from dptta_jax.data.sources.generated import generated_catalog
from dptta_jax.data.sources.npz import npz_catalog
from dptta_jax.data.sources.parquet import parquet_catalog, parquet_files
from dptta_jax.data.sources.tfds import tfds_catalog
from dptta_jax.errors import UserError, suggestion


class Visit(NamedTuple):
    """One pass over a domain. Two visits to the same `Domain` object are repeats of its images."""

    name: str
    domain: Domain


def check_exists(source: str) -> None:
    root = Path(source).expanduser()
    is_archive = root.suffix.lower() in (".npz", ".parquet") and root.is_file()
    if not (is_demo(source) or source.startswith("tfds:") or root.is_dir() or is_archive):
        fault = "is a file" if root.exists() else "does not exist"
        raise UserError(
            f"The data source {source!r} {fault}. Give a local folder of images, a .parquet or .npz file, demo, "
            "or tfds:NAME."
        )


def open_catalog(
    source: str,
    classes: ClassIndex,
    *,
    labels: str = "auto",
    split_into_domains: bool = False,
    generate: bool = False,
    tfds_dir: str | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    class_names: str | None = None,
    allow_absent: bool = False,
    white_level: int | None = None,
    ids: str | None = None,
) -> Catalog:
    check_exists(source)
    root = Path(source).expanduser()
    options = LabelOptions(labels, file_column, label_column, class_names, allow_absent, ids)
    if class_names and not options.sorting:
        classes = classes.with_names(class_names)
    if is_demo(source):
        catalog = demo_catalog(source.partition(":")[2] or "test", classes)
    elif source.startswith("tfds:"):
        catalog = tfds_catalog(source.removeprefix("tfds:"), tfds_dir, classes)
    elif parquet_files(root):
        catalog = parquet_catalog(root, classes, options, split_into_domains)
    elif root.is_file():
        catalog = npz_catalog(root, classes, labels != "none", split_into_domains)
    elif corruption_arrays(root):
        catalog = cifar_catalog(root, classes)
    elif corruption_folders(root) and not split_into_domains:
        catalog = tree_catalog(root, classes, options)
    else:
        catalog = folder_catalog(root, classes, options, split_into_domains)
    _check_options(catalog, options)
    catalog = _finished(catalog, options, white_level)
    return generated_catalog(catalog) if generate else catalog


def with_clean_domain(catalog: Catalog, clean: Catalog) -> Catalog:
    def domains(requests: Sequence[Request]) -> list[Domain]:
        own = [request for request in requests if request[0] != CLEAN]
        found = dict(zip(own, catalog.domains(own) if own else [], strict=True))
        labelling = found[own[0]].labelling if own else None
        for name, severity in set(requests) - set(own):
            [domain] = clean.domains([(clean.default[0], severity)])
            notes = [f"data.clean: {note}" for note in (*clean.notes, *domain.notes)]
            found[name, severity] = dataclasses.replace(domain, notes=notes)
            labelling = labelling and labelling._replace(how=f"{labelling.how}; for {CLEAN}, {domain.labelling.how}")
        return [dataclasses.replace(found[r], labelling=labelling or found[r].labelling) for r in requests]

    return dataclasses.replace(catalog, available=(*catalog.available, CLEAN), domains=domains)


def choose_visits(catalog: Catalog, names: str, severity: int, gradual: bool = False, rounds: int = 1) -> list[Visit]:
    """`names` is all, tuning, or a comma-separated list. `gradual` goes up to `severity` and down again in each."""
    listed_names = [name.strip() for name in names.split(",") if name.strip()]
    chosen = {"all": catalog.default, "tuning": TUNING_CORRUPTIONS}.get(names, listed_names)
    if not chosen:
        raise UserError("The list of corruptions or domains is empty. Name some, or use all.")
    for name in chosen:
        if name not in catalog.available:
            raise UserError(f"There is no {name} in {catalog.description}. {_mend(catalog, name)}")
    if gradual and not catalog.has_severities:
        raise UserError(f"data.order=gradual needs severities, which {catalog.description} lacks. Use another order.")
    ramp = [*range(1, severity), *range(severity, 0, -1)] if gradual else [severity]
    route = [(name, level) for name in chosen for level in ([severity] if name == CLEAN else ramp)]
    requests = list(dict.fromkeys(route))
    domains, seen, visits = dict(zip(requests, catalog.domains(requests), strict=True)), Counter[str](), []
    for name, level in route * rounds:
        title = f"{name}/{level}" if gradual and name != CLEAN else name
        seen[title] += 1
        visits.append(Visit(title if seen[title] == 1 else f"{title}#{seen[title]}", domains[name, level]))
    return visits


def _mend(catalog: Catalog, name: str) -> str:
    if name == CLEAN:
        return "Name the clean images with data.clean."
    if catalog.kind == "folder" and len(catalog.available) == 1:
        return "Set data.generate=True to corrupt clean images, or data.domains to use subfolders."
    return suggestion(name, catalog.available)


def _check_options(catalog: Catalog, options: LabelOptions) -> None:
    if catalog.kind not in ("folder", "imagenet_c"):
        if options.labels not in ("auto", "none"):
            raise UserError(f"data.labels is for folders of images; {catalog.description} has its own. Leave it unset.")
        if options.sorting:
            raise UserError("data.class_names=sorted is for folders of images. Give a file of names, or unset it.")
        if options.ids and catalog.kind != "parquet":
            raise UserError(f"data.ids is for folders and Parquet files, not {catalog.description}. Leave it unset.")
    elif options.ids not in (None, FOLDER) and not options.has_file:
        raise UserError(
            f"data.ids={options.ids} is a column, but data.labels names no file. Give one, or use {FOLDER}."
        )
    if options.sorting and options.labels == "none":
        raise UserError("data.class_names=sorted takes the names from the labels. Leave data.labels unset.")


def _finished(catalog: Catalog, options: LabelOptions, white_level: int | None) -> Catalog:
    """Applies the options that mean the same for every kind of source."""

    def finished(domain: Domain) -> Domain:
        if options.labels == "none":
            labels, labelling = np.full_like(domain.labels, NO_LABEL), domain.labelling._replace(how="none")
            domain = dataclasses.replace(domain, labels=labels, labelling=labelling)
        return dataclasses.replace(domain, white_level=white_level)

    def domains(requests: Sequence[Request]) -> list[Domain]:
        found = list(map(finished, catalog.domains(requests)))
        previews = (pixel_notes(name, domain) for (name, _), domain in zip(requests, found, strict=True))
        notes = [] if is_demo(catalog.kind) else next(filter(None, previews), [])  # one domain's stand for all
        return [dataclasses.replace(domain, notes=(*domain.notes, *notes)) for domain in found]

    columns = () if catalog.kind == "parquet" else ("file_column", "label_column")
    idle = [name for name in (*columns, "allow_absent") if getattr(options, name) and not options.has_file]
    notes = [f"data.{name} does nothing here: data.labels names no file." for name in idle]
    return dataclasses.replace(catalog, domains=domains, notes=(*catalog.notes, *notes))

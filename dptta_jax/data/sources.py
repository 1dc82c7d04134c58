"""From `data.source` and its options to the domains that a run visits."""

import dataclasses
import functools
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dptta_jax.data.catalog import CLEAN, NO_LABEL, TUNING_CORRUPTIONS, Catalog, Domain
from dptta_jax.data.cifar import cifar_catalog, corruption_arrays
from dptta_jax.data.classes import ClassIndex
from dptta_jax.data.demo import demo_catalog, is_demo
from dptta_jax.data.folders import corruption_folders, folder_catalog, tree_catalog
from dptta_jax.data.generated import generated_catalog
from dptta_jax.data.tfds import tfds_catalog
from dptta_jax.errors import UserError, suggestion


class Visit(NamedTuple):
    """One pass over a domain. Two visits to the same `Domain` object are repeats of its images."""

    name: str
    domain: Domain


def check_exists(source: str) -> None:
    root = Path(source).expanduser()
    if not is_demo(source) and not source.startswith("tfds:") and not root.is_dir():
        fault = "is a file" if root.exists() else "does not exist"
        raise UserError(f"The data source {source!r} {fault}. Give a local folder of images, demo, or tfds:NAME.")


def open_catalog(
    source: str,
    classes: ClassIndex,
    *,
    labels: str = "auto",
    split_into_domains: bool = False,
    generate: bool = False,
    tfds_dir: str | None = None,
) -> Catalog:
    check_exists(source)
    root = Path(source).expanduser()
    if is_demo(source):
        catalog = demo_catalog(source.partition(":")[2] or "test", classes)
    elif source.startswith("tfds:"):
        catalog = tfds_catalog(source.removeprefix("tfds:"), tfds_dir, classes)
    elif corruption_arrays(root):
        catalog = cifar_catalog(root, classes)
    elif corruption_folders(root) and not split_into_domains:
        catalog = tree_catalog(root, classes, labels)
    else:
        catalog = folder_catalog(root, classes, labels, split_into_domains)
    if catalog.kind not in ("folder", "imagenet_c") and labels != "auto":
        if labels != "none":
            raise UserError(f"data.labels is for folders of images; {catalog.description} has its own. Leave it unset.")
        catalog = _unlabelled(catalog)
    return generated_catalog(catalog) if generate else catalog


def with_clean_domain(catalog: Catalog, clean: Catalog) -> Catalog:
    def domain(name: str, severity: int) -> Domain:
        return clean.domain(clean.default[0], severity) if name == CLEAN else catalog.domain(name, severity)

    return dataclasses.replace(catalog, available=(*catalog.available, CLEAN), domain=domain)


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
    load, seen, visits = functools.cache(catalog.domain), Counter[str](), []
    for name in list(chosen) * rounds:
        for level in [severity] if name == CLEAN else ramp:
            title = f"{name}/{level}" if gradual and name != CLEAN else name
            seen[title] += 1
            visits.append(Visit(title if seen[title] == 1 else f"{title}#{seen[title]}", load(name, level)))
    return visits


def _mend(catalog: Catalog, name: str) -> str:
    if name == CLEAN:
        return "Name the clean images with data.clean."
    if catalog.kind == "folder" and len(catalog.available) == 1:
        return "Set data.generate=True to corrupt clean images, or data.domains to use subfolders."
    return suggestion(name, catalog.available)


def _unlabelled(catalog: Catalog) -> Catalog:
    def domain(name: str, severity: int) -> Domain:
        labelled = catalog.domain(name, severity)
        return dataclasses.replace(labelled, labels=np.full_like(labelled.labels, NO_LABEL))

    return dataclasses.replace(catalog, domain=domain)

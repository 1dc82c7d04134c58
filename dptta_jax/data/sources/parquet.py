"""Parquet files that hold encoded images, as Hugging Face's `datasets` writes them."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dptta_jax.data.catalog import Catalog, Domain
from dptta_jax.data.images.decode import open_bytes
from dptta_jax.data.labels.classes import ClassIndex
from dptta_jax.data.labels.label_columns import FILE_HEADINGS, LABEL_HEADINGS, given_column, heading
from dptta_jax.data.labels.label_file import LabelOptions
from dptta_jax.data.sources.disk import origins_within
from dptta_jax.data.sources.listing import is_junk
from dptta_jax.data.sources.splits import Unpacked, read_labels, split_catalog
from dptta_jax.errors import UserError, first_line, listed

_SPLIT = re.compile(r"(.+)-\d{5}-of-\d{5}.*|(train|test|validation|valid|val)(?:[-_.].*)?")


def parquet_files(root: Path) -> list[Path]:
    """The file itself, or those in a folder and its subfolders that hold images, and not only labels."""
    if root.is_file():
        return [root] * (root.suffix.lower() == ".parquet")
    found = [path for pattern in ("*.parquet", "*/*.parquet") for path in sorted(root.glob(pattern))]
    found = [path for path in found if path.stem != "metadata" and not any(map(is_junk, path.relative_to(root).parts))]
    return [path for path in found if _image_columns(path)]


def parquet_catalog(root: Path, classes: ClassIndex, options: LabelOptions, all_splits: bool) -> Catalog:
    splits = defaultdict(list)
    for path in parquet_files(root):
        found = _SPLIT.fullmatch(path.stem)
        by_folder = path.stem.isdigit() or path.parent.name in ("train", "test", "validation")  # as test/0000.parquet
        otherwise = path.absolute().parent.name if by_folder else root.absolute().stem
        splits[(found[1] or found[2]) if found else otherwise].append(path)
    for name, paths in splits.items():
        if len(folders := {path.parent for path in paths}) > 1 and len({path.name for path in paths}) < len(paths):
            raise UserError(f"{listed(sorted(folders), 3)} each have a split {name}. Set data.source to one of them.")

    def read(names: list[str]) -> list[Domain]:
        first = splits[names[0]][0]
        image, label, class_names, owner = _columns(first, options)
        columns = [_values(splits[name], label) for name in names]
        labels = read_labels(columns, class_names, classes, f"column {label!r} of {first.name}")

        def domain(name: str, own_labels: np.ndarray) -> Domain:
            paths, counts, size = splits[name], [], 0
            for path in paths:
                with _opened(path) as file:
                    counts.append(file.metadata.num_rows)
                    size += sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups))
            if not sum(counts):
                raise UserError(f"{paths[0]} has no rows. Give a file of images.")
            # With a dot, the rest of a name would pass for an extension, and all rows for versions of one photo.
            titles = [f"{name}/{path.stem}".replace(".", "_") for path in paths]
            files = [f"{title}/{row:07d}" for title, n in zip(titles, counts, strict=True) for row in range(n)]
            ids = ["" if value is None else str(value).strip() for value in _values(paths, owner)] if owner else None
            if unowned := [name for name, text in zip(files, ids or (), strict=False) if classes.is_blank(text)]:
                raise UserError(f"There is no id for {listed(unowned, 3)}. data.ids needs one for every image.")
            origins = np.concatenate([origins_within(path, range(n)) for path, n in zip(paths, counts, strict=True)])
            stored = Unpacked(paths[0], size, (data for path in paths for data in _images(path, image)))
            return Domain(
                files, own_labels, labels.labelling, lambda i: open_bytes(stored(i)), stored, origins, ids=ids
            )

        return [domain(name, own) for name, own in zip(names, labels.per_domain, strict=True)]

    return split_catalog("parquet", root, splits, read, all_splits)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (OSError, KeyError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Copy or download it again.") from error


def _image_columns(path: Path) -> list[str]:
    """Those of bytes, or of records with a field of bytes."""
    with _opened(path) as file:
        types = {field.name: str(field.type) for field in file.schema_arrow}
    return [name for name, kind in types.items() if re.match(r"(struct<(.*, )?bytes: )?(large_)?binary", kind)]


def _columns(path: Path, options: LabelOptions) -> tuple[str, str | None, Sequence[str], str | None]:
    """The column of images, the column of labels with its class names, and the column of ids."""
    with _opened(path) as file:
        header, metadata = file.schema_arrow.names, (file.schema_arrow.metadata or {}).get(b"huggingface", b"{}")
    try:
        features = json.loads(metadata).get("info", {}).get("features", {})
        class_names = {name: list(map(str, x["names"])) for name, x in features.items() if "names" in x}
    except (ValueError, AttributeError, TypeError) as error:
        raise UserError(f"The list of features in {path} is damaged. Copy or download it again.") from error

    def chosen(given: str | None, option: str, candidates: Sequence[str], usual: Sequence[str] = ()) -> str | None:
        if (place := given_column(header, len(header), given or "", option)) is not None:
            return header[place]
        likely = [name for word in usual for name in candidates if heading(name) == word][:1] or candidates
        if len(likely) > 1:
            raise UserError(f"{option} could be {listed(likely)}. Set it to one of them.")
        return next(iter(likely), None)

    try:
        image = chosen(options.file_column, "data.file_column", images := _image_columns(path), FILE_HEADINGS)
        if image not in images:
            raise UserError(f"it needs a column of image files' bytes, and has {listed(header)}. See data.file_column.")
        labels = [name for name in header if name in class_names or heading(name) in LABEL_HEADINGS]
        unlabelled = options.labels == "none"
        label = None if unlabelled else chosen(options.label_column, "data.label_column", labels, LABEL_HEADINGS)
        return str(image), label, class_names.get(label, ()), chosen(options.ids, "data.ids", [])
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _values(paths: Sequence[Path], column: str | None) -> list[Any]:
    values: list[Any] = []
    for path in paths:
        with _opened(path) as file:
            values += file.read([column])[column].to_pylist() if column else [None] * file.metadata.num_rows
    return values


def _images(path: Path, column: str) -> Iterator[bytes]:
    with _opened(path) as file:
        for batch in file.iter_batches(32, columns=[column]):
            for cell in batch[column].to_pylist():
                if isinstance(cell, dict) and cell["bytes"] is None and cell.get("path"):
                    raise UserError(f"{path} only names its images ({cell['path']}). Give their folder instead.")
                yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""

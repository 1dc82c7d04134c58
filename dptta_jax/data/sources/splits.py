"""What Parquet and .npz sources share: each split is a domain, and its images are unpacked for random access."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from dptta_jax.data.catalog import Catalog, Domain, Labelling, Labels, Request
from dptta_jax.data.labels.classes import NO_LABEL, ClassIndex
from dptta_jax.data.sources.disk import reading
from dptta_jax.errors import UserError, listed

_HELD_OUT = ("test", "validation", "valid", "val")


class Unpacked:
    """Records in a temporary file that has no name. A shuffled read of compressed data would unpack much for each."""

    def __init__(self, source: Path, size: int, records: Iterable[bytes]) -> None:
        folder, self._lock, self._starts = tempfile.gettempdir(), threading.Lock(), [0]
        if size > shutil.disk_usage(folder).free:
            raise UserError(f"{source} unpacks to {size / 1e9:,.1f} GB, more than is free in {folder}. Set TMPDIR.")
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for record in records:
            self._starts.append(self._starts[-1] + self._file.write(record))

    def __call__(self, index: int) -> bytes:
        with self._lock, reading(tempfile.gettempdir()):
            self._file.seek(self._starts[index])
            return self._file.read(self._starts[index + 1] - self._starts[index])


def split_catalog(
    kind: str, path: Path, splits: Collection[str], read: Callable[[list[str]], list[Domain]], all_splits: bool
) -> Catalog:
    """Unless `data.domains` chooses, a run takes the test split, or else the validation split, or else the first."""
    names = tuple(sorted(splits))
    usual = next((name for wanted in _HELD_OUT for name in names if name.casefold() == wanted), names[0])
    note = f"Of the splits {listed(names)}, only {usual} is read. data.domains chooses others."

    def domains(requests: Sequence[Request]) -> list[Domain]:
        return read([name for name, _ in requests])

    notes = [note] * (len(names) > 1 and not all_splits)
    return Catalog(kind, f"the images in {path}", names if all_splits else (usual,), names, domains, notes=notes)


def read_labels(columns: Sequence[Sequence[object]], names: Sequence[str], classes: ClassIndex, where: str) -> Labels:
    """`columns` has each split's labels: places in the data set's own `names` if it has any, else names or numbers."""
    texts = [["" if value is None else str(value).strip() for value in column] for column in columns]
    distinct = dict.fromkeys((text for column in texts for text in column), where)
    if not names:
        class_of, how = classes.read(distinct, "Or set data.labels=none.")
        how = f"{where}, {how}"
    elif fit := classes.for_data_set(names):
        class_of, how = {str(number): found for number, found in enumerate(fit[0])}, fit[1]
    else:
        raise UserError(
            f"{where} has {len(names)} classes ({listed(names, 3)}) that are not the model's {classes.num_classes}. "
            "Give the model's in data.class_names, or set data.labels=none."
        )
    labels = [np.array([class_of.get(text, NO_LABEL) for text in column]) for column in texts]
    return Labels(labels, Labelling(classes, how if any(distinct) else "none"))

"""CIFAR-10-C and CIFAR-100-C as they are published: one .npy for each corruption, holding five severities in turn."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from dptta_jax.data.catalog import (
    CORRUPTIONS,
    TUNING_CORRUPTIONS,
    Catalog,
    Domain,
    Labelling,
    default_corruptions,
    one_by_one,
)
from dptta_jax.data.labels.classes import ClassIndex
from dptta_jax.data.sources.disk import origins_within, read_span
from dptta_jax.errors import UserError, first_line

_CIFAR_10 = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def corruption_arrays(root: Path) -> list[str]:
    return [name for name in (*CORRUPTIONS, *TUNING_CORRUPTIONS) if (root / f"{name}.npy").is_file()]


def cifar_catalog(root: Path, classes: ClassIndex) -> Catalog:
    labels = np.array(_load(root / "labels.npy"))
    if labels.ndim != 1 or labels.dtype.kind not in "iu" or not len(labels) or labels.min() < 0 or labels.max() > 99:
        raise UserError(f"{root / 'labels.npy'} is not a list of CIFAR class numbers. Download it again.")
    count = 10 if labels.max() < 10 else 100
    fit = classes.for_data_set(_CIFAR_10 if count == 10 else [str(number) for number in range(100)])
    if fit is None:
        raise UserError(f"CIFAR-{count}-C has {count} classes and the model {classes.num_classes}. Use a CIFAR model.")
    numbering, how = fit

    def domain(name: str, severity: int) -> Domain:
        images = _load(path := root / f"{name}.npy")
        if images.dtype != np.uint8 or images.shape[3:] != (3,) or len(images) % 5 or not len(images):
            raise UserError(f"{name}.npy is {images.dtype}{list(images.shape)}, not uint8[5·N, height, width, 3].")
        size = len(images) // 5
        if len(labels) not in (size, len(images)):
            raise UserError(
                f"{name}.npy has {len(images)} images but labels.npy has {len(labels)}. Download both again."
            )
        first = (severity - 1) * size
        start, stored = first % len(labels), _reader(path, images, first, size)
        files = [f"{index:05d}" for index in range(size)]
        own_labels = np.array(numbering)[labels[start : start + size]]
        origins = origins_within(path, range(first, first + size))

        def open_image(index: int) -> np.ndarray:
            return np.frombuffer(stored(index), np.uint8).reshape(images.shape[1:])

        return Domain(files, own_labels, Labelling(classes, how), open_image, stored, origins)

    default, notes = default_corruptions(names := tuple(corruption_arrays(root)))
    kind, description = f"cifar{count}_c", f"CIFAR-{count}-C at {root}"
    return Catalog(kind, description, default, names, one_by_one(domain), has_severities=True, notes=notes)


def _reader(path: Path, images: np.memmap, first: int, count: int) -> Callable[[int], bytes]:
    if not images.flags.c_contiguous:  # an image is then spread all over the file
        own = np.ascontiguousarray(images[first : first + count])
        return lambda index: own[index].tobytes()
    length = images[0].nbytes
    start = images.offset + first * length
    return lambda index: read_span(path, start + index * length, length)


def _load(path: Path) -> np.memmap:
    try:
        return np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Unpack the whole data set there.") from error

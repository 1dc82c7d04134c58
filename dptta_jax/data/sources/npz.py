"""NumPy archives of images and labels, such as MedMNIST's and Keras's."""

import contextlib
import math
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from dptta_jax.data.catalog import Catalog, Domain
from dptta_jax.data.images.decode import MAX_BYTES, OpenImage
from dptta_jax.data.images.depth import DeepImage
from dptta_jax.data.labels.classes import ClassIndex
from dptta_jax.data.sources.disk import origins_within
from dptta_jax.data.sources.splits import Unpacked, read_labels, split_catalog
from dptta_jax.errors import UserError, first_line, listed

_KEY = re.compile(r"(?i)(?:(.+)_)?(?:(images?|imgs?|data|x|arr_0)|labels?|targets?|y|arr_1)(?:_(.+))?\.npy")
_MAX_IMAGES = 20_000_000


def npz_catalog(path: Path, classes: ClassIndex, labelled: bool, all_splits: bool) -> Catalog:
    arrays = defaultdict[str, dict[str, str]](dict)
    with _reading(path), zipfile.ZipFile(path) as archive:
        keys = archive.namelist()
    for found in filter(None, map(_KEY.fullmatch, keys)):
        arrays[found[1] or found[3] or path.stem]["images" if found[2] else "labels"] = found.string
    if not (splits := [name for name, parts in arrays.items() if "images" in parts]):
        raise UserError(
            f"{path} has {listed(keys)}. Name its arrays images and labels, or test_images and test_labels."
        )

    def read(names: list[str]) -> list[Domain]:
        columns = [_labels(path, arrays[name], labelled) for name in names]
        labels = read_labels(columns, (), classes, f"the labels in {path.name}")

        def domain(key: str, own_labels: np.ndarray) -> Domain:
            stored, shape, dtype = _unpacked(path, key)

            def open_image(index: int) -> OpenImage:
                pixels = np.frombuffer(stored(index), dtype).reshape(shape)
                pixels = pixels if len(shape) == 2 or shape[2] <= 4 else np.moveaxis(pixels, 0, 2)
                return pixels if dtype == np.uint8 else DeepImage.of(pixels)

            files = [f"{key.partition('.')[0]}/{index:07d}" for index in range(len(own_labels))]
            origins = origins_within(path, keys.index(key) * _MAX_IMAGES + np.arange(len(files)))
            return Domain(files, own_labels, labels.labelling, open_image, stored, origins)

        return [domain(arrays[name]["images"], own) for name, own in zip(names, labels.per_domain, strict=True)]

    return split_catalog("npz", path, splits, read, all_splits)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Save it again with numpy.savez.") from error


@contextlib.contextmanager
def _array(path: Path, key: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], np.dtype]]:
    """An array's file, open where its values start, with their shape and type."""
    with _reading(path), zipfile.ZipFile(path) as archive, archive.open(key) as file:
        first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = read_header(file)
        if dtype.hasobject or (by_columns and len(shape) > 2):
            kind = "holds Python objects" if dtype.hasobject else "is in Fortran order"
            raise UserError(f"{key} in {path} {kind}. Save one array of numbers, by numpy.ascontiguousarray.")
        yield file, shape, dtype


def _unpacked(path: Path, key: str) -> tuple[Unpacked, tuple[int, ...], np.dtype]:
    with _array(path, key) as (file, (count, *shape), dtype):
        length = math.prod(shape) * dtype.itemsize

        def records() -> Iterator[bytes]:
            for _ in range(count):
                if len(record := file.read(length)) < length:
                    raise EOFError(f"{key} is cut short")
                yield record

        return Unpacked(path, count * length, records()), tuple(shape), dtype


def _labels(path: Path, keys: dict[str, str], labelled: bool) -> list[Any]:
    """One for each image, once the images' shape has been checked."""
    with _array(path, keys["images"]) as (_, shape, dtype):
        has_channels = len(shape) == 4 and (shape[3] <= 4 or shape[1] in (1, 3))
        if not (len(shape) == 3 or has_channels) or dtype.kind not in "uifb":
            raise UserError(
                f"{keys['images']} in {path} is {dtype}{list(shape)}, not [images, height, width, channels]."
            )
        if not 0 < shape[0] <= _MAX_IMAGES or not 0 < math.prod(shape[1:]) * dtype.itemsize <= MAX_BYTES:
            raise UserError(
                f"{path} has images of shape {list(shape)}. Give 1 to {_MAX_IMAGES:,}, of up to 800 MB each."
            )
    if not labelled or "labels" not in keys:
        return [None] * shape[0]
    with _array(path, keys["labels"]) as (file, own_shape, dtype):
        if own_shape[:1] != shape[:1] or math.prod(own_shape) * dtype.itemsize > MAX_BYTES:
            raise UserError(f"{path} has {shape[0]} images and labels of shape {list(own_shape)}. Give one for each.")
        file.seek(0)
        labels = np.lib.format.read_array(file).reshape(shape[0], -1)
    if labels.shape[1] == 1:
        return labels[:, 0].astype(int if dtype.kind == "b" else str).tolist()
    if not np.isin(labels, (0, 1)).all() or labels.sum(1).max() > 1:
        raise UserError(f"{path} has several labels for an image, and a run scores one. Set data.labels=none.")
    return np.where(labels.any(1), labels.argmax(1), -1).tolist()

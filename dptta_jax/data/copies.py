"""Finds the stored images that have the same bytes. That is content, so it is as secret as the images."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dptta_jax.data.catalog import Domain
from dptta_jax.data.loader import core_count
from dptta_jax.data.order import PADDING, Stream
from dptta_jax.data.sources.disk import reading

File = tuple[Domain, int]
_FIRST_BLOCK = 2**16  # bytes
_FILES_A_TASK = 64


def copy_counts(stream: Stream) -> np.ndarray:
    """For each slot, how many of the stream's stored images have its bytes and its variant, as [steps, batch].

    Links and repeated visits lead to one stored image. Padding and empty files get 1.
    """
    return _copies(stream)[0]


def copies_note(stream: Stream) -> str | None:
    return _copies(stream)[1]


def distinct_files(stream: Stream) -> tuple[list[File], np.ndarray]:
    """Each stored image that the stream uses, in order of first use, and which of them each real slot shows."""
    real = stream.visit != PADDING
    origins = stream.per_slot([visit.domain.origins for visit in stream.visits])[real]
    first, numbers = np.unique(first_of(origins), return_inverse=True)
    slots = zip(stream.visit[real][first].tolist(), stream.item[real][first].tolist(), strict=True)
    return [(stream.visits[visit].domain, item) for visit, item in slots], numbers


def possible_copies(files: list[File], of: Sequence[File]) -> list[File]:
    """Without those whose size shows that they are no copy of any, so that they need not be read."""
    if not all(domain.sizes for domain, _ in of):
        return files
    sizes = {domain.sizes[index] for domain, index in of}
    return [(domain, index) for domain, index in files if not domain.sizes or domain.sizes[index] in sizes]


def first_copies(files: Sequence[File]) -> np.ndarray:
    """For each file, the place of the first that has the same bytes. A file is read only as far as that needs."""
    keys = np.zeros(len(files), [("size", np.int64), ("head", "V32"), ("whole", "V32")])
    keys["size"] = [domain.sizes[index] if domain.sizes else -1 for domain, index in files]
    records = keys["size"] < 0  # images within a larger file, whose size is known only by reading them

    def read_record(place: int) -> None:
        data = files[place][0].stored(files[place][1])
        whole = hashlib.sha256(data).digest() if len(data) > _FIRST_BLOCK else bytes(32)
        keys[place] = len(data), hashlib.sha256(data[:_FIRST_BLOCK]).digest(), whole

    def read_file(place: int, part: str) -> None:
        domain, index = files[place]
        assert domain.path is not None
        with reading(path := domain.path(index)), open(path, "rb") as file:
            found = hashlib.sha256(file.read(_FIRST_BLOCK)) if part == "head" else hashlib.file_digest(file, "sha256")
        keys[part][place] = found.digest()

    _on_threads(read_record, records)
    _on_threads(lambda place: read_file(place, "head"), ~records & _repeated(keys["size"]) & (keys["size"] > 0))
    alike = _repeated(np.stack([keys["size"], first_of(keys["head"])], 1))
    _on_threads(lambda place: read_file(place, "whole"), ~records & alike & (keys["size"] > _FIRST_BLOCK))
    return np.where(keys["size"] > 0, first_of(keys.view(f"V{keys.itemsize}")), np.arange(len(files)))


def first_of(keys: np.ndarray) -> np.ndarray:
    """For each key, the place at which it first occurs."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]


@functools.lru_cache(maxsize=16)
def _copies(stream: Stream) -> tuple[np.ndarray, str | None]:
    real, (files, file_of) = stream.visit != PADDING, distinct_files(stream)
    originals = first_copies(files)
    variants = first_of(np.array([visit.domain.variant for visit in stream.visits]))[stream.visit[real]]
    images, image_of = np.unique(variants * len(files) + file_of, return_inverse=True)
    pictures = first_of(images - images % len(files) + originals[images % len(files)])
    counts = np.ones(stream.visit.shape, np.int32)
    counts[real] = np.bincount(pictures)[pictures][image_of]
    counts.flags.writeable = False
    copies = np.flatnonzero(pictures != np.arange(len(images)))
    if not len(copies):
        return counts, None
    titles = {visit.domain: f"{visit.name}/" * (len(stream.visits) > 1) for visit in reversed(stream.visits)}
    pair = (files[images[place] % len(files)] for place in (copies[0], pictures[copies[0]]))
    copy, original = (titles[domain] + domain.files[index] for domain, index in pair)
    return counts, f"Copies count as one picture ({len(copies)} found, such as {copy} of {original})."


def _repeated(keys: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    return counts[inverse] > 1


def _on_threads(work: Callable[[int], None], chosen: np.ndarray) -> None:
    places = np.flatnonzero(chosen).tolist()
    tasks = (places[start : start + _FILES_A_TASK] for start in range(0, len(places), _FILES_A_TASK))
    with ThreadPoolExecutor(min(core_count(), 8)) as pool:
        list(pool.map(lambda task: list(map(work, task)), tasks))

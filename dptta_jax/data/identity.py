"""Which images are the same: within a stream, between two streams, and between two runs."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from dptta_jax.data.catalog import Domain
from dptta_jax.data.order import PADDING, Stream

_FILES_HASHED, _BYTES_HASHED = 4096, 256 * 2**20


def _domains(stream: Stream) -> list[Domain]:
    return list(dict.fromkeys(visit.domain for visit in stream.visits))


def image_numbers(stream: Stream) -> np.ndarray:
    """A number for each slot, equal where the very same image is shown again; -1 for padding."""
    domains = _domains(stream)
    offsets = dict(zip(domains, np.cumsum([0, *(len(domain.files) for domain in domains)]), strict=False))
    return stream.per_slot([offsets[domain] + np.arange(len(domain.files)) for _, domain in stream.visits])


def photo_numbers(stream: Stream) -> np.ndarray:
    """As `image_numbers`, but equal for all versions of one photo, which are known by their names."""
    numbers: dict[str, int] = {}
    per_domain = {
        domain: np.array([numbers.setdefault(domain.photo(index), len(numbers)) for index in range(len(domain.files))])
        for domain in _domains(stream)
    }
    return stream.per_slot([per_domain[domain] for _, domain in stream.visits])


def shared_photo(public: Stream, private: Stream) -> str | None:
    """A file of `public` that is also in `private`, or is the clean original of one there."""
    wanted = defaultdict(list)
    for domain, index in _used(public):
        wanted[domain.photo(index).rpartition("/")[2]].append((domain, index))
    for domain, index in _used(private):
        name = domain.photo(index).rpartition("/")[2]
        for other, other_index in wanted.get(name, ()):
            # Unrelated folders share names such as 001.jpg, so a name is proof only for ImageNet's own.
            if name.startswith("ILSVRC2012_") or _same_content(domain, index, other, other_index):
                return other.files[other_index]
    return None


def fingerprint(stream: Stream) -> str:
    """A hash of all names, labels and sizes, and of the content of all images, or of an even sample of many."""
    digest, domains = hashlib.sha256(), _domains(stream)
    for domain in domains:
        digest.update("\0".join(domain.files).encode(errors="backslashreplace"))
        digest.update(np.asarray(domain.labels, np.int64).tobytes() + np.asarray(domain.sizes, np.int64).tobytes())
    count, size = sum(len(domain.files) for domain in domains), sum(sum(domain.sizes) for domain in domains)
    stride = max(1, -(-count // _FILES_HASHED), -(-size // _BYTES_HASHED))
    for domain in domains:
        for index in range(0, len(domain.files), stride):
            if not domain.sizes or domain.sizes[index] <= _BYTES_HASHED:
                digest.update(_stored(domain, index))
    return digest.hexdigest()


def _used(stream: Stream) -> Iterator[tuple[Domain, int]]:
    for visit, item in zip(stream.visit.flat, stream.item.flat, strict=True):
        if visit != PADDING:
            yield stream.visits[visit].domain, int(item)


def _same_content(one: Domain, index: int, other: Domain, other_index: int) -> bool:
    if one.sizes and other.sizes and one.sizes[index] != other.sizes[other_index]:
        return False
    return _stored(one, index) == _stored(other, other_index) != b""


def _stored(domain: Domain, index: int) -> bytes:
    try:
        return domain.stored(index)
    except OSError:
        return b""

"""Which images are the same: within a stream, between two streams, and between two runs."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from dptta_jax.data.catalog import Domain
from dptta_jax.data.copies import digests
from dptta_jax.data.order import PADDING, Stream

_FILES_HASHED, _BYTES_HASHED = 4096, 256 * 2**20


def _domains(stream: Stream) -> list[Domain]:
    return list(dict.fromkeys(visit.domain for visit in stream.visits))


def image_numbers(stream: Stream) -> np.ndarray:
    """A number for each slot, equal where the very same image is shown again, under any name; -1 for padding."""
    keys = [domain.origins ^ hash(domain.variant) for domain in _domains(stream)]
    return _per_slot(stream, _first_of(np.concatenate(keys)))


def photo_numbers(stream: Stream) -> np.ndarray:
    """As `image_numbers`, but equal for all versions of one photo, which are known by their names or their origin."""
    domains, names = _domains(stream), dict[str, int]()
    by_name = np.array([names.setdefault(d.photo(i), len(names)) for d in domains for i in range(len(d.files))])
    by_origin = by_name[_first_of(np.concatenate([domain.origins for domain in domains]))]
    if (by_origin != by_name).any():
        from scipy import sparse

        links = sparse.coo_array((np.ones(len(by_name), bool), (by_name, by_origin)), shape=(len(names),) * 2)
        by_name = sparse.csgraph.connected_components(links, directed=False)[1][by_name]
    return _per_slot(stream, by_name)


def shared_photo(public: Stream, private: Stream) -> str | None:
    """A file of `public` that is also in `private`, by a link or as a copy, or is the clean original of one there."""
    by_origin, by_name, by_size = {}, defaultdict(list), defaultdict(list)
    for domain, index in _used(public):
        by_origin[domain.origins[index]] = domain.files[index]
        by_name[_base_name(domain, index)].append((domain, index))
        by_size[_size(domain, index)].append((domain, index))
    same_size = []
    for domain, index in _used(private):
        if domain.origins[index] in by_origin:
            return by_origin[domain.origins[index]]
        name = _base_name(domain, index)
        for other, other_index in by_name.get(name, ()):
            # Unrelated folders share names such as 001.jpg, so a name is proof only for ImageNet's own.
            if name.startswith("ILSVRC2012_") or _same_content(domain, index, other, other_index):
                return other.files[other_index]
        if (size := _size(domain, index)) and size in by_size:
            same_size.append((domain, index))
    suspects = dict(digests(same_size))
    originals = (image for size in {_size(*image) for image in suspects.values()} for image in by_size[size])
    return next((domain.files[index] for digest, (domain, index) in digests(originals) if digest in suspects), None)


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
                digest.update(domain.stored(index))
    return digest.hexdigest()


def _used(stream: Stream) -> Iterator[tuple[Domain, int]]:
    for visit, item in zip(stream.visit.flat, stream.item.flat, strict=True):
        if visit != PADDING:
            yield stream.visits[visit].domain, int(item)


def _first_of(keys: np.ndarray) -> np.ndarray:
    """For each key, the position at which it first occurs."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]


def _per_slot(stream: Stream, numbers: np.ndarray) -> np.ndarray:
    """`numbers` has one for each image of each domain in turn."""
    domains = _domains(stream)
    parts = np.split(numbers, np.cumsum([len(domain.files) for domain in domains[:-1]], dtype=int))
    return stream.per_slot([parts[domains.index(visit.domain)] for visit in stream.visits])


def _base_name(domain: Domain, index: int) -> str:
    return domain.photo(index).rpartition("/")[2]


def _size(domain: Domain, index: int) -> int:
    return domain.sizes[index] if domain.sizes else 0


def _same_content(one: Domain, index: int, other: Domain, other_index: int) -> bool:
    if one.sizes and other.sizes and one.sizes[index] != other.sizes[other_index]:
        return False
    return one.stored(index) == other.stored(other_index) != b""

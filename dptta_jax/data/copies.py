"""Finds files with the same bytes. That is content, so it may warn the data's owner but never change a run."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from dptta_jax.data.catalog import Domain
from dptta_jax.data.order import Stream

_FILES_READ, _BYTES_READ = 20_000, 512 * 2**20
File = tuple[Domain, int]


def copies_warning(stream: Stream) -> str | None:
    """Compares files of one size, those of one name first, as far as a few seconds of reading go."""
    titles = {visit.domain: f"{visit.name}/" * (len(stream.visits) > 1) for visit in reversed(stream.visits)}
    first, copies = dict[bytes, File](), []
    for digest, file in digests(_suspects(stream)):
        if first.setdefault(digest, file) != file:
            copies.append((first[digest], file))
    if not copies:
        return None
    one, other = (titles[domain] + domain.files[index] for domain, index in copies[0])
    return (
        f"Some files are byte for byte copies of others ({len(copies)} found, such as {other} of {one}). ε is for one "
        "file, so a picture in several has less protection. Remove the copies, or count them in max_appearances."
    )


def digests(files: Iterable[File]) -> Iterator[tuple[bytes, File]]:
    """The hashes of the first files, up to a limit on reading."""
    left = _BYTES_READ
    for _, (domain, index) in zip(range(_FILES_READ), files, strict=False):
        if domain.sizes[index] <= left:
            left -= domain.sizes[index]
            yield hashlib.sha256(domain.stored(index)).digest(), (domain, index)


def _suspects(stream: Stream) -> Iterator[File]:
    """The files in use that share their size with another. A link is no copy."""
    visits = [visit.domain for visit in stream.visits]
    sizes = stream.per_slot([np.array(d.sizes) if d.sizes else np.zeros(len(d.files), int) for d in visits]).ravel()
    _, slots = np.unique(stream.per_slot([domain.origins for domain in visits]), return_index=True)
    slots = np.sort(slots[sizes[slots] > 0])
    _, group, counts = np.unique(sizes[slots], return_inverse=True, return_counts=True)
    slots = slots[counts[group] > 1]
    numbers, items = stream.visit.ravel()[slots].tolist(), stream.item.ravel()[slots].tolist()
    names = [hash(visits[n].files[item].rpartition("/")[2]) for n, item in zip(numbers, items, strict=True)]
    twins = np.array(names, np.int64) ^ sizes[slots]
    repeats = Counter(twins.tolist())
    alone = np.array([repeats[twin] == 1 for twin in twins.tolist()], bool)
    return ((visits[numbers[i]], items[i]) for i in np.lexsort((sizes[slots], alone)))

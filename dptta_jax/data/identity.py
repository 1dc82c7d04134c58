"""Which images are the same: within a stream, between two streams, and between two runs."""

import functools
import hashlib

import numpy as np

from dptta_jax.data.catalog import Domain
from dptta_jax.data.copies import distinct_files, first_copies, first_of, possible_copies
from dptta_jax.data.labels.classes import as_number
from dptta_jax.data.order import PADDING, Stream
from dptta_jax.errors import UserError

_FILES_HASHED, _BYTES_HASHED = 4096, 256 * 2**20


def _domains(stream: Stream) -> list[Domain]:
    return list(dict.fromkeys(visit.domain for visit in stream.visits))


def image_numbers(stream: Stream) -> np.ndarray:
    """A number for each slot, equal where the very same image is shown again, under any name; -1 for padding."""
    keys = [domain.origins ^ hash(domain.variant) for domain in _domains(stream)]
    return _per_slot(stream, first_of(np.concatenate(keys)))


def photo_numbers(stream: Stream) -> np.ndarray:
    """As `image_numbers`, but equal for all versions of one photo, which are known by their names or their origin."""
    domains, names = _domains(stream), dict[str, int]()
    by_name = np.array([names.setdefault(d.photo(i), len(names)) for d in domains for i in range(len(d.files))])
    by_origin = by_name[first_of(np.concatenate([domain.origins for domain in domains]))]
    if (by_origin != by_name).any():
        from scipy import sparse

        links = sparse.coo_array((np.ones(len(by_name), bool), (by_name, by_origin)), shape=(len(names),) * 2)
        by_name = sparse.csgraph.connected_components(links, directed=False)[1][by_name]
    return _per_slot(stream, by_name)


def owner_key(name: str) -> str:
    """The same for one id however it is written: P1 is p1, and 7.0 is 007."""
    return name.casefold() if (number := as_number(name)) is None else str(number)


def most_images_of_one_id(stream: Stream) -> tuple[int, str] | None:
    """The most images that one id has in the stream, and that id; None without `data.ids`."""
    ids, counts = _images_by_id(stream)
    return (int(counts.max()), ids[counts.argmax()]) if ids else None


@functools.lru_cache(maxsize=16)  # a sweep asks once for each trial
def counts(stream: Stream) -> tuple[int, int | None]:
    """How many images there are, and how many ids if `data.ids` gives them. Both are public."""
    ids, by_id = _images_by_id(stream)
    return int((np.unique(image_numbers(stream)) >= 0).sum()), int((by_id > 0).sum()) if ids else None


def _images_by_id(stream: Stream) -> tuple[list[str], np.ndarray]:
    """An image that is shown again counts once, since repeats are paid for apart."""
    if not (ids := [name for domain in _domains(stream) for name in domain.ids or ()]):
        return [], np.zeros(0, int)
    first, real = dict[str, int](), stream.visit != PADDING
    owners = _per_slot(stream, np.array([first.setdefault(owner_key(name), place) for place, name in enumerate(ids)]))
    return ids, np.bincount(np.unique(np.stack([owners[real], image_numbers(stream)[real]], 1), axis=0)[:, 0])


def check_appearances(stream: Stream, max_appearances: int) -> None:
    count, name = most_images_of_one_id(stream) or (0, "")
    if count > max_appearances:
        raise UserError(
            f"The id {name!r} has {count} images, and ε is for at most max_appearances={max_appearances} of one id. "
            f"Set max_appearances={count}, which raises the noise, or keep fewer images of each id."
        )


def shared_photo(public: Stream, private: Stream, by_content: bool = True) -> str | None:
    """A file of `public` that is also in `private`, by a link or as a copy, or is the clean original of one there.

    Without `by_content`, copies are not looked for, so the answer follows from public names and links alone.
    """
    own, theirs = distinct_files(public)[0], distinct_files(private)[0]
    origins = {domain.origins[index] for domain, index in theirs}
    # Unrelated folders share names such as 001.jpg, so a name is proof only for ImageNet's own.
    names = {name for domain, index in theirs if (name := domain.photo(index)).startswith("ILSVRC2012_")}
    for domain, index in own:
        if domain.origins[index] in origins or domain.photo(index) in names:
            return domain.files[index]
    if not by_content:
        return None
    originals = first_copies(own + possible_copies(theirs, own))[len(own) :].tolist()
    return next((own[place][0].files[own[place][1]] for place in originals if place < len(own)), None)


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


def _per_slot(stream: Stream, numbers: np.ndarray) -> np.ndarray:
    """`numbers` has one for each image of each domain in turn."""
    domains = _domains(stream)
    parts = np.split(numbers, np.cumsum([len(domain.files) for domain in domains[:-1]], dtype=int))
    return stream.per_slot([parts[domains.index(visit.domain)] for visit in stream.visits])

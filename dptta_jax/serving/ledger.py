"""How often each record has been learnt from, by a salted hash of its id or of its pixels."""

import hashlib
import numbers
import os
import unicodedata
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dptta_jax.errors import UserError

ARRAYS = ("salt", "hashes", "counts")
_FEWEST_MERGED = 4096


class Ledger:
    """Twelve bytes a record. No id can be read from it, but whoever holds it can test a guess. Not thread-safe."""

    def __init__(self, arrays: Mapping[str, np.ndarray] | None = None) -> None:
        """`arrays` are an earlier ledger's."""
        self._salt = arrays["salt"].tobytes() if arrays else os.urandom(32)
        self._sorted = (
            (arrays["hashes"], arrays["counts"]) if arrays else (np.zeros(0, np.uint64), np.zeros(0, np.uint32))
        )
        self._recent: dict[int, int] = {}

    def hashes(self, ids: Any, images: int) -> list[int]:
        ids = [ids] if isinstance(ids, str | bytes | os.PathLike) or not isinstance(ids, Iterable) else list(ids)
        if len(ids) != images:
            raise UserError(f"There are {len(ids)} ids for {images} images. Give one each. None of this call was used.")
        digests = (hashlib.blake2b(_spelling(one), digest_size=8, key=self._salt).digest() for one in ids)
        return [int.from_bytes(digest) for digest in digests]

    def count(self, hashed: int) -> int:
        if hashed in self._recent:
            return self._recent[hashed]
        hashes, counts = self._sorted
        place = hashes.searchsorted(np.uint64(hashed))
        return int(counts[place]) if place < len(hashes) and int(hashes[place]) == hashed else 0

    def seen(self, keys: Sequence[str]) -> list[bool]:
        return [self.count(hashed) > 0 for hashed in self.hashes(keys, len(keys))]

    def mark(self, keys: Sequence[str]) -> None:
        self.set_counts(dict.fromkeys(self.hashes(keys, len(keys)), 1))

    def admits(self, owner: str, key: str, limit: int) -> bool:
        """Whether `key` is new to this owner, and is among its first `limit`. If so, it is counted."""
        pair, record = self.hashes([f"{owner}\0{key}", owner], 2)
        if admitted := not self.count(pair) and self.count(record) < limit:
            self.set_counts({pair: 1, record: self.count(record) + 1})
        return admitted

    def set_counts(self, counts: Mapping[int, int]) -> None:
        """It may be interrupted and done again."""
        self._recent.update(counts)
        if len(self._recent) > max(_FEWEST_MERGED, len(self._sorted[0]) // 16):
            self._merge()

    def arrays(self, instead: Mapping[int, int] | None = None) -> dict[str, np.ndarray]:
        """With the counts `instead` in place of its own. Empty if no id is counted."""
        self._merge()
        hashes, counts = self._sorted[0], self._sorted[1].copy()
        for hashed, count in (instead or {}).items():
            counts[hashes.searchsorted(np.uint64(hashed))] = count
        hashes, counts = hashes[counts > 0], counts[counts > 0]
        return {"salt": np.frombuffer(self._salt, np.uint8), "hashes": hashes, "counts": counts} if len(hashes) else {}

    def _merge(self) -> None:
        hashes = np.concatenate([np.fromiter(self._recent, np.uint64), self._sorted[0]])
        counts = np.concatenate([np.fromiter(self._recent.values(), np.uint32), self._sorted[1]])
        hashes, first = np.unique(hashes, return_index=True)
        self._sorted = (hashes, counts[first])
        self._recent = {}


def digest(pixels: np.ndarray) -> bytes:
    return hashlib.sha256(pixels.tobytes()).digest()


def picture_key(pixels: np.ndarray) -> str:
    """Unlike an id, it is as secret as the picture, and so is whether it is in the ledger."""
    return f"pixels\0{digest(pixels).hex()}"


def _spelling(record: Any) -> bytes:
    """The same for 7 and "7", for a path and its text, and for either Unicode form of a name."""
    record = record.item() if getattr(record, "shape", None) == () else record
    if isinstance(record, str | bytes | os.PathLike):
        text = os.fsdecode(record)
    elif isinstance(record, numbers.Integral | uuid.UUID):
        text = str(record)
    else:
        raise UserError(
            f"An id must be text, a path, a whole number or a UUID, not {record!r}. None of this call was used."
        )
    return unicodedata.normalize("NFC", text).encode(errors="surrogatepass")

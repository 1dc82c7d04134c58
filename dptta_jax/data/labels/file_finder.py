"""Finds the images that a row of a labels file means, from any ending of their path."""

import bisect
import functools
import itertools
import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dptta_jax.data.images.decode import is_file_name
from dptta_jax.data.sources.disk import origin_of
from dptta_jax.data.sources.listing import Listing, walk


class Endings:
    """Paths, spelled backwards and sorted, so that all with one ending lie together. It takes one string a path."""

    def __init__(self, root: Path, paths: Sequence[str]) -> None:
        self._root, self._paths = _loose(os.path.abspath(root)), paths
        self._tables: dict[bool, tuple[list[str], np.ndarray]] = {}

    def find(self, name: str) -> list[int]:
        """With its extension or without, in any letter case."""
        if not name:
            return []
        key = f"/{_loose(name).lstrip('/')}"[::-1]
        for stems in (False, True):
            keys, order = self._table(stems)
            start = bisect.bisect_left(keys, key)
            if start < len(keys) and keys[start].startswith(key):
                return order[start : bisect.bisect_left(keys, key[:-1] + "0", start)].tolist()  # 0 follows /
        return []

    def nearest(self, name: str) -> int:
        key, (keys, order) = _loose(name)[::-1], self._table(False)
        after = bisect.bisect_left(keys, key)
        around = range(max(after - 1, 0), min(after + 1, len(keys)))
        return int(order[max(around, key=lambda place: [a == b for a, b in zip(key, keys[place], strict=False)])])

    def _table(self, stems: bool) -> tuple[list[str], np.ndarray]:
        if stems not in self._tables:
            paths = (posixpath.splitext(path)[0] for path in self._paths) if stems else self._paths
            keys = [f"/{self._root}/{_loose(path)}"[::-1] for path in paths]
            order = np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int32)
            self._tables[stems] = sorted(keys), order
        return self._tables[stems]


class FileFinder:
    """Numbers the files of some domains in turn. `domains` has each one's folder, which is `root` or under it."""

    def __init__(self, root: Path, domains: Mapping[Path, Listing]) -> None:
        self.root, self._domains = root, domains
        self.files = [file for listing in domains.values() for file in listing.files]
        self._starts = np.cumsum([0, *(len(listing.files) for listing in domains.values())]).tolist()
        self.paths = self.files
        if list(domains) != [root]:
            inside = {folder.relative_to(root).as_posix(): listing for folder, listing in domains.items()}
            self.paths = [f"{folder}/{file}" for folder, listing in inside.items() for file in listing.files]
        self._endings = Endings(root, self.paths)

    def find(self, name: str) -> list[int]:
        """The closest matches. `as_text`'s apostrophe, from our own predictions, is allowed for."""
        found = self._endings.find(name)
        if not found and name.startswith("'"):
            found = self._endings.find(name := name[1:])
        if len(found) < 2:
            return found
        name = _slashed(name)
        for paths in (self.paths, self.files):
            if exact := [i for i in found if name in (paths[i], posixpath.splitext(paths[i])[0])]:
                return exact
        return [i for i in found if f"/{self.paths[i]}".endswith(f"/{name}")] or found

    def example(self, name: str) -> str:
        """The path of an image, to show beside a name that finds none: the one whose ending is most like it."""
        by_stem = self._endings.find(posixpath.splitext(name)[0])
        return self.paths[by_stem[0] if by_stem else self._endings.nearest(name)]

    def is_one_photo(self, found: Sequence[int]) -> bool:
        """These have one path within their domains, and are each in another."""
        photos = {posixpath.splitext(self.files[index])[0] for index in found}
        return len(photos) == 1 and len({bisect.bisect(self._starts, index) for index in found}) == len(found)

    def find_by_link(self, name: str) -> list[int] | None:
        """For a name that no listed path ends in: the images that it is a link to.

        Empty for a file of the source that is in none of these domains, and None if there is no such file.
        """
        paths = [os.path.join(folder, _slashed(name)) for folder in dict.fromkeys([self.root, *self._domains])]
        others = [f"{self.root}/{self._other_files[index]}" for index in self._other_endings.find(name)]
        origins = [origin_of(path, os.stat(path)) for path in paths + others if os.path.isfile(path)]
        found = [index for origin in dict.fromkeys(origins) for index in self._by_origin.get(origin, ())]
        return found if found or others else None

    def split(self, values: Any) -> list[Any]:
        """A value for each path, in a part for each domain."""
        return [values[start:end] for start, end in itertools.pairwise(self._starts)]

    @functools.cached_property
    def _by_origin(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for index, origin in enumerate(o for listing in self._domains.values() for o in listing.origins.tolist()):
            found[origin].append(index)
        return found

    @functools.cached_property
    def _other_files(self) -> list[str]:
        listed = set(self.paths)
        names = (name for name, _, _ in walk(self.root, []) if name not in listed)
        return [name for name in names if is_file_name(name) or not posixpath.splitext(name)[1][1:].isalpha()]

    @functools.cached_property
    def _other_endings(self) -> Endings:
        return Endings(self.root, self._other_files)


def _slashed(name: str) -> str:
    return name.replace("\\", "/").removeprefix("./")


def _loose(name: str) -> str:
    return unicodedata.normalize("NFC", _slashed(name)).casefold()

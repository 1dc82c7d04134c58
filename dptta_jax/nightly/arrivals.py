"""Which of tonight's files have been touched since the last night, by names and times. Those are public."""

import contextlib
import hashlib
import os
import posixpath
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from dptta_jax.data.catalog import Domain
from dptta_jax.data.identity import owner_key
from dptta_jax.data.loader import core_count, read_image
from dptta_jax.data.order import PADDING
from dptta_jax.nightly.backlog import Picture
from dptta_jax.running.trial import Trial
from dptta_jax.serving.ledger import Ledger


class Arrival(NamedTuple):
    domain: Domain
    item: int
    marks: tuple[str, str, str]  # that change with any write or move; that outlast a move; that outlast a copy
    unseen: list[bool]  # whether each mark is, before tonight

    @property
    def owner(self) -> str | None:
        return owner_key(self.domain.ids[self.item]) if self.domain.ids else None


def arrivals_in(trial: Trial, ledger: Ledger) -> list[Arrival]:
    data, found = trial.config.data, []
    source, stream = Path(data.source).expanduser(), trial.stream
    is_of_files = all(visit.domain.path for visit in stream.visits)
    files = () if is_of_files else [source, *source.rglob("*")]  # that hold many images each
    changed = max((_times(file) for file in files), default=(0, 0))
    for (name, domain), item in stream.items_at(stream.visit != PADDING):
        path = os.path.abspath(domain.path(item)) if domain.path else f"{data.source}/{name}/{domain.files[item]}"
        version = f"{name} {data.severity} " * trial.catalog.has_severities
        base, (touched, written) = posixpath.basename(path), _times(path) if domain.path else changed
        marks = (
            f"file\0{version}{path} {touched} {written}",
            f"move\0{version}{base} {written}",
            f"copy\0{version}{base}",
        )
        if not (seen := ledger.seen(marks))[0]:
            found.append(Arrival(domain, item, marks, [not flag for flag in seen]))
    return found


def tallied(arrivals: Sequence[Arrival], ledger: Ledger, limit: int) -> list[int]:
    """Marks them as seen. Gives how many have each kind of mark for the first time, within their owners' limit."""
    counts = [len(arrivals), 0, 0]
    for one in arrivals:
        for kind in (1, 2):
            if one.unseen[kind]:
                counts[kind] += not one.owner or ledger.admits(f"{kind}\0{one.owner}", one.marks[0], limit)
        ledger.mark(one.marks)
    return counts


def pictures_of(trial: Trial, files: Sequence[tuple[Domain, int, str | None]]) -> Iterator[Picture | None]:
    """For each domain, item and owner. None where the file cannot be read."""

    def read(domain: Domain, item: int, owner: str | None) -> Picture | None:
        pixels = read_image(domain, item, trial.model.layout.inputs, trial.config.data.preprocess)
        if isinstance(pixels, str):
            return None
        return Picture(pixels, domain.variant + hashlib.sha256(domain.stored(item)).hexdigest(), owner)

    with ThreadPoolExecutor(min(core_count(), 32)) as pool:
        yield from pool.map(lambda file: read(*file), files)


def _times(path: str | Path) -> tuple[int, int]:
    """No program can set the first, so a file that is written under an old name and date is still noticed."""
    with contextlib.suppress(OSError):  # a broken link, or a source with no files; reading it will say which
        return (status := os.stat(path)).st_ctime_ns, status.st_mtime_ns
    return 0, 0

"""Reads stored bytes, apart from decoding them, so that a failing disk is never taken for a bad picture."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from dptta_jax.errors import SourceLost, first_line


def lost(path: Any, cause: BaseException | str) -> SourceLost:
    reason = cause if isinstance(cause, str) else getattr(cause, "strerror", None) or first_line(cause)
    mend = "Allow reading it" if isinstance(cause, PermissionError) else "Put it back as it was, or mount its disk"
    return SourceLost(f"Cannot read {path}: {reason}. {mend}, and run the same command again.")


@contextlib.contextmanager
def reading(path: Any) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise lost(path, error) from error


def read_file(path: str) -> bytes:
    with reading(path), open(path, "rb", buffering=0) as file:
        return file.read()


def read_span(path: Any, offset: int, length: int) -> bytes:
    """Not through a memory map, which kills the process when its file goes."""
    with reading(path), path.open("rb") as file:
        file.seek(offset)
        data = file.read(length)
    if len(data) < length:
        raise lost(path, "it has been cut short")
    return data


def origin_of(path: Any, status: os.stat_result) -> int:
    """A number that is the same for a file however links lead to it. Some file systems have no inodes."""
    return hash((status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path))


def origins_within(path: Any, positions: Any) -> np.ndarray:
    """The origins of the images at these positions of a file that holds many."""
    origin = origin_of(path, os.stat(path)) if os.path.exists(path) else hash(str(path))
    return origin ^ np.asarray(positions, np.int64)

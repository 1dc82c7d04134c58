"""Several processes acting as one. Only the first touches the workdir, so hosts need no shared disk."""

import pickle
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from dptta_jax.errors import UserError

T = TypeVar("T")


def is_leader() -> bool:
    return jax.process_index() == 0


def from_leader(function: Callable[[], T]) -> T:
    """Calls `function` on the first host. Every host gets its result, or raises its error."""
    if jax.process_count() == 1:
        return function()
    payload = b""
    if is_leader():
        try:
            payload = pickle.dumps((function(), None))
        except (UserError, OSError) as error:
            payload = pickle.dumps((None, error))
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(payload))))
    # Padded to a power of two, so that few sizes of broadcast are ever compiled.
    padded = np.frombuffer(payload.ljust(max(1024, 1 << length.bit_length()), b"\0"), np.uint8)
    result, failure = pickle.loads(np.asarray(multihost_utils.broadcast_one_to_all(padded), np.uint8).tobytes())
    if failure is not None:
        raise failure
    return result


def largest(*values: int) -> list[int]:
    """The largest of each value on any host."""
    if jax.process_count() == 1:
        return list(values)
    return np.max(multihost_utils.process_allgather(np.array(values, np.int32)), axis=0).tolist()

"""Reads where the time went out of a trace of JAX's profiler."""

import re
from collections.abc import Iterator
from typing import Any

_CONTAINERS = ("while", "call", "conditional", "cond")  # their time is that of the kernels inside them


def totals(profile: Any) -> dict[str, tuple[float, int]]:
    """Ms and calls. Kernels that differ only in their number, such as dot.3 and dot.4, are one kind."""
    found: dict[str, tuple[float, int]] = {}
    for event in _kernels(profile):
        kind = re.sub(r"([._]\d+|\.clone)+$", "", event.name.lstrip("%").partition(" = ")[0])
        if kind not in _CONTAINERS:
            ms, calls = found.get(kind, (0.0, 0))
            found[kind] = (ms + event.duration_ns / 1e6, calls + 1)
    return found


def _kernels(profile: Any) -> Iterator[Any]:
    """Those on a GPU's streams or a TPU's line of operations; with neither, the host's events that are XLA's."""
    devices = [plane for plane in profile.planes if re.match("/device:[GT]PU", plane.name)]
    for plane in devices or profile.planes:
        for line in plane.lines:
            if not devices:
                yield from (event for event in line.events if "hlo_op" in dict(event.stats))
            elif line.name.startswith("Stream" if "GPU" in plane.name else "XLA Ops"):
                yield from line.events

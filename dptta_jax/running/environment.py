"""The software and hardware that a run is on."""

import functools
import importlib.metadata
import json
import platform
import resource
import sys
from typing import Any

import jax
from jax.sharding import Mesh

from dptta_jax import __version__


@functools.cache
def versions() -> dict[str, str]:
    names = ("jax", "jaxlib", "flax", "optax", "jax-privacy", "dp-accounting", "numpy", "pillow")
    ours = {"dptta_jax": __version__, "python": platform.python_version()}
    return ours | {name: importlib.metadata.version(name) for name in names}


def devices() -> dict[str, Any]:
    first = jax.devices()[0]
    return {
        "platform": first.platform,
        "kind": first.device_kind,
        "count": jax.device_count(),
        "hosts": jax.process_count(),
    }


def platform_of(mesh: Mesh, microbatch: int | None) -> str:
    """All that may change a step's rounding."""
    return json.dumps([versions(), devices(), platform.machine(), mesh.devices.shape, microbatch])


def peak_memory_mb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10)

"""The operating system's random bits, inside a compiled program.

`jax.experimental.io_callback` would not do. It needs a CPU backend, which `JAX_PLATFORMS=tpu` leaves out; it puts
`jit` on its slow path; and it gives all lanes of a `vmap` one result unless an input differs between them.
"""

import math
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from dptta_jax.privacy import keys

_entropy = Primitive("os_entropy")


def fresh_key() -> jax.Array:
    """A new secret key each time that the program runs, for each lane of a `vmap` and each device of a `shard_map`."""
    return _entropy.bind(lanes=())


def _draw(lanes: tuple[int, ...]) -> np.ndarray:
    return np.array([keys.secret_key() for _ in range(math.prod(lanes))], np.uint32).reshape(*lanes, keys.WORDS)


def _lower(context: Any, lanes: tuple[int, ...]) -> Any:
    from jax._src.callback import _callback_op_sharding  # outside `shard_map`, it picks the program's first device

    sharding = _callback_op_sharding(context.module_context.axis_context, None, context.avals_out)
    options: dict[str, Any] = {"has_side_effect": True, "returns_token": False, "sharding": sharding}
    return mlir.emit_python_callback(context, lambda: (_draw(lanes),), None, [], [], context.avals_out, **options)[0]


_entropy.def_impl(lambda lanes: jax.numpy.asarray(_draw(lanes)))
_entropy.def_abstract_eval(lambda lanes: jax.core.ShapedArray((*lanes, keys.WORDS), np.uint32))
mlir.register_lowering(_entropy, _lower, cacheable=False)
batching.fancy_primitive_batchers[_entropy] = lambda axis, *_, lanes: (_entropy.bind(lanes=(axis.size, *lanes)), 0)

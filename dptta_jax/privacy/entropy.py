"""The operating system's random bits, inside a compiled program.

`jax.experimental.io_callback` would not do. It needs a CPU backend, which `JAX_PLATFORMS=tpu` leaves out; it puts
`jit` on its slow path; and it gives all lanes of a `vmap` one result unless an input differs between them.
"""

import logging
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, partial_eval

from dptta_jax.privacy.misuse import NAN_CAUSES

_through_host = Primitive("key_through_host")


def through_host(key: jax.Array, fresh: bool, is_nan: jax.Array) -> jax.Array:
    """`key` as the program's first device holds it. Under `shard_map` each device has its own.

    If `fresh`, new secret bits are mixed in each time that the program runs, and for each lane of a `vmap`.
    `is_nan` has the host say why the update is NaN. It must be computed from all that goes into the release: `jax.grad`
    lifts whatever does not depend on a loop's variables out of the loop, and then different releases would share a key.
    """
    # The two flips cancel. The first puts the key on the current mesh, and the second takes it off the one device.
    words = jnp.pad(key, (0, 1)) | (is_nan & (np.arange(len(key) + 1) == len(key)))  # a sharded vmap cannot append
    ones = ~jnp.zeros(words.shape, words.dtype)
    return (ones ^ _through_host.bind(ones ^ words, fresh=fresh))[:-1]


def _on_host(key: Any, fresh: bool) -> np.ndarray:
    key = np.asarray(key)
    if (~key[..., -1]).any():  # raising here would leave the other devices waiting
        logging.getLogger("dptta_jax").error(NAN_CAUSES)
    return key ^ np.frombuffer(os.urandom(key.nbytes), key.dtype).reshape(key.shape) if fresh else key


def _lower(context: Any, key: Any, fresh: bool) -> Any:
    from jax._src.callback import _callback_op_sharding  # outside `shard_map`, it picks the program's first device

    sharding = _callback_op_sharding(context.module_context.axis_context, None, context.avals_out)
    options: dict[str, Any] = {"has_side_effect": True, "returns_token": False, "sharding": sharding}
    return mlir.emit_python_callback(
        context, lambda key: (_on_host(key, fresh),), None, [key], context.avals_in, context.avals_out, **options
    )[0]


def _batch(axis: Any, keys: Any, places: Any, fresh: bool) -> tuple[jax.Array, int]:
    lanes = batching.bdim_at_front(keys[0], places[0], axis.size, axis.explicit_mesh_axis)
    return _through_host.bind(lanes, fresh=fresh), 0


_through_host.def_impl(lambda key, fresh: jnp.asarray(_on_host(key, fresh)))
_through_host.def_abstract_eval(lambda key, fresh: key)
mlir.register_lowering(_through_host, _lower, cacheable=False)
batching.fancy_primitive_batchers[_through_host] = _batch
# Under `jax.checkpoint` the key is saved. Drawn again for the backward pass, it would make a second release.
partial_eval.partial_eval_jaxpr_custom_rules[_through_host] = lambda *given: (given[-1], None, [False], [False], [])

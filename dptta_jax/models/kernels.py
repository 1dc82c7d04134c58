"""Products and broadcasts, in the forms that each backend runs and differentiates fastest."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

_FEW_ROWS, _LARGE_WEIGHT = 64, 2**19  # a product of these spends much of its time reading the weight


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def precision_for(dtype: Any) -> jax.lax.Precision | None:
    """Accelerators round float32 matmuls to fewer bits unless told not to."""
    return jax.lax.Precision.HIGHEST if jnp.dtype(dtype) == jnp.float32 else None


def matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    """[..., inputs] times an [outputs, inputs] weight, computed in the weight's type."""
    if on_cpu() and (weight.dtype == jnp.bfloat16 or _is_small_beside(x, weight)):
        return _matmul_on_cpu(x.astype(jnp.float32), weight)
    return jnp.einsum("...i,oi->...o", x.astype(weight.dtype), weight, precision=precision_for(weight.dtype))


def _is_small_beside(x: jax.Array, weight: jax.Array) -> bool:
    return weight.dtype == jnp.float32 and x.size <= _FEW_ROWS * x.shape[-1] and weight.size >= _LARGE_WEIGHT


def _into_float32(subscripts: str, dtype: Any, *operands: jax.Array) -> jax.Array:
    """XLA uses a CPU's bfloat16 instructions only where both operands are bfloat16 and the result is float32."""
    operands = tuple(x.astype(dtype) for x in operands)
    return jnp.einsum(subscripts, *operands, precision=precision_for(dtype), preferred_element_type=jnp.float32)


@jax.custom_batching.custom_vmap
def _as_one_matrix(x: jax.Array, weight: jax.Array) -> jax.Array:
    """If x has more than two axes, even from vmap, XLA transposes a bfloat16 weight at every call."""
    rows = x.reshape(-1, x.shape[-1])
    if _is_small_beside(x, weight):  # the second operand is copied into tiles at every call
        return _into_float32("oi,pi->op", weight.dtype, weight, rows).T.reshape(*x.shape[:-1], -1)
    return _into_float32("pi,oi->po", weight.dtype, rows, weight).reshape(*x.shape[:-1], -1)


@_as_one_matrix.def_vmap
def _as_more_rows(size: int, batched: list[bool], x: jax.Array, weight: jax.Array) -> tuple[jax.Array, bool]:
    if batched[1]:
        return _into_float32(f"{'b' * batched[0]}...i,boi->b...o", weight.dtype, x, weight), True
    return _as_one_matrix(x, weight), True


@jax.custom_vjp
def _matmul_on_cpu(x: jax.Array, weight: jax.Array) -> jax.Array:
    return _as_one_matrix(x.astype(weight.dtype), weight)


def _matmul_backward(inputs: tuple[jax.Array, jax.Array], slope: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weight = inputs
    of_weight = _into_float32("...o,...i->oi", weight.dtype, slope, x).astype(weight.dtype)
    return _into_float32("...o,oi->...i", weight.dtype, slope, weight), of_weight


_matmul_on_cpu.defvjp(lambda *inputs: (_matmul_on_cpu(*inputs), inputs), _matmul_backward)


def computed_once(function: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
    """On a CPU, XLA copies a chain of cheap operations into each reader, even across a barrier. A branch stops it."""
    result = jax.eval_shape(function, *operands)
    return jax.lax.cond(jax.lax.optimization_barrier(True), function, lambda *_: jnp.zeros_like(result), *operands)


def spatial_mean(x: jax.Array) -> jax.Array:
    """[batch, channels] from [batch, height, width, channels]."""
    x = x.astype(jnp.float32)
    return jax.vmap(_sum_by_matmul)(x) / (x.shape[1] * x.shape[2]) if on_cpu() else x.mean((1, 2))


def broadcast(values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A value for each channel, ready to combine with an array of this shape."""
    return _broadcast_on_cpu(values, shape) if on_cpu() else values


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _broadcast_on_cpu(values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(values, shape)


def _sum_by_matmul(x: jax.Array) -> jax.Array:
    """Over all but the channels. A CPU computes it many times as fast as a reduction."""
    rows = x.reshape(-1, x.shape[-1])
    # Tied to the rows, so that vmap batches both and transposes neither.
    return jax.lax.optimization_barrier(jnp.where(False, rows[:, 0], 1.0)) @ rows


_broadcast_on_cpu.defvjp(
    lambda values, shape: (_broadcast_on_cpu(values, shape), None), lambda shape, _, slope: (_sum_by_matmul(slope),)
)

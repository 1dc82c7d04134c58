"""A linear layer whose backward pass spends its matmul on the tokens that matter most. Its forward pass is exact."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

Product = Callable[[jax.Array, jax.Array], jax.Array]  # of [batch, tokens, inputs] and a weight, linear in each


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def with_rough_gradient(product: Product, share: float, x: jax.Array, weight: jax.Array) -> jax.Array:
    """Each image keeps the `share` of its own tokens whose gradients are longest, so none depends on another."""
    return product(x, weight)


def _forward(
    product: Product, share: float, x: jax.Array, weight: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    return product(x, weight), (x, weight)


def _backward(product: Product, share: float, inputs: tuple[jax.Array, ...], slope: jax.Array) -> tuple[jax.Array, ...]:
    lengths = jnp.square(slope.astype(jnp.float32)).sum(-1)
    kept = jnp.arange(len(slope))[:, None], jax.lax.top_k(lengths, math.ceil(share * slope.shape[1]))[1]
    return jax.vjp(lambda x, weight: product(x[kept], weight), *inputs)[1](slope[kept])


with_rough_gradient.defvjp(_forward, _backward)

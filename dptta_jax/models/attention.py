"""Multi-head self-attention, fused where the backend has a kernel for it."""

import functools
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from dptta_jax.models.kernels import on_cpu, precision_for
from dptta_jax.models.layers import Linear


def attend(query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """Attention over [batch, tokens, heads, features], with a float32 softmax. `bias` is added to the scores."""
    precision = precision_for(query.dtype)
    query = query * query.shape[-1] ** -0.5
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, precision=precision, preferred_element_type=jnp.float32)
    scores = scores if bias is None else scores + bias
    if not on_cpu() or query.shape[1] <= 2 * value.shape[-1]:
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(value.dtype), value, precision=precision)
    # With many tokens it is cheaper to divide the result than the weights. A column of ones gives their sums.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = weights @ jnp.pad(value.swapaxes(1, 2), [(0, 0)] * 3 + [(0, 1)], constant_values=1)
    return (mixed[..., :-1] / mixed[..., -1:]).swapaxes(1, 2)


def attend_fused(
    query: jax.Array, key: jax.Array, value: jax.Array, implementation: Literal["cudnn", "xla"] = "cudnn"
) -> jax.Array:
    """`attend` by cuDNN's kernel. JAX differentiates it only for an even count of tokens, so a masked one is added."""
    tokens = query.shape[1]
    if tokens % 2 == 0:
        return jax.nn.dot_product_attention(query, key, value, implementation=implementation)

    def lengths(count: int) -> jax.Array:  # a constant, tied to the query because some JAX versions must vmap it too
        return jnp.where(query[:, 0, 0, 0] > 0, count, count).astype(jnp.int32)

    return jax.nn.dot_product_attention(
        *(jnp.pad(x, ((0, 0), (0, 1), (0, 0), (0, 0))) for x in (query, key, value)),
        query_seq_lengths=lengths(tokens + 1),
        key_value_seq_lengths=lengths(tokens),
        implementation=implementation,
    )[:, :tokens]


def fused_attention_works(tokens: int, heads: int, features: int, dtype: str) -> bool:
    """Whether cuDNN's kernel gives the right per-image gradients here. Support varies with card, version and shape."""
    if jax.default_backend() != "gpu" or dtype != "bfloat16":
        return False
    x = jax.random.normal(jax.random.key(0), (2, 1, tokens, heads, features), dtype)

    def gradients(kernel: Any) -> jax.Array:
        per_image = jax.vmap(jax.grad(lambda x: kernel(x, x, x).astype(jnp.float32).sum()))
        return jax.jit(per_image)(x).astype(jnp.float32)

    try:
        fused, plain = gradients(attend_fused), gradients(attend)
    except (NotImplementedError, RuntimeError, ValueError, TypeError):
        return False
    return bool(jnp.linalg.norm(fused - plain) < 0.05 * jnp.linalg.norm(plain))


class Attention(nn.Module):
    heads: int
    qkv_bias: bool
    dtype: Any
    fused: bool
    backward_tokens: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array, queries: int, bias: jax.Array | None = None) -> jax.Array:
        """The outputs of the first `queries` tokens, each attending to all tokens."""
        batch, tokens, width = x.shape
        linear = functools.partial(Linear, dtype=self.dtype, backward_tokens=self.backward_tokens)
        qkv = linear(3 * width, use_bias=self.qkv_bias, name="qkv")(x)
        query, key, value = (part.reshape(batch, tokens, self.heads, -1) for part in jnp.split(qkv, 3, axis=-1))
        if self.fused and queries == tokens and bias is None:
            mixed = attend_fused(query, key, value)
        else:
            mixed = attend(query[:, :queries], key, value, bias)
        return linear(width, name="proj")(mixed.reshape(batch, queries, width))

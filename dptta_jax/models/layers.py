"""Layers whose parameters have PyTorch's names and shapes, so that checkpoints need no conversion.

`dtype` is the type of the matmuls. Norms and the residual stream are always float32.
"""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

weight_init = nn.initializers.truncated_normal(0.02)


def precision_for(dtype: Any) -> jax.lax.Precision | None:
    """Accelerators round float32 matmuls to fewer bits unless told not to."""
    return jax.lax.Precision.HIGHEST if jnp.dtype(dtype) == jnp.float32 else None


def gelu(x: jax.Array) -> jax.Array:
    """The exact GELU, through `erf`: `jax.nn.gelu` goes through `erfc`, which costs a CPU far more."""
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": gelu,
    "gelu_tanh": jax.nn.gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


class Linear(nn.Module):
    features: int
    dtype: Any = jnp.float32
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param("weight", weight_init, (self.features, x.shape[-1])).astype(self.dtype)
        y = jnp.einsum("...i,oi->...o", x.astype(self.dtype), weight, precision=precision_for(self.dtype))
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(self.dtype)
        return y


class LayerNorm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param("weight", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        x = x.astype(jnp.float32)
        centred = x - x.mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + self.eps) * weight + bias


class Mlp(nn.Module):
    hidden: int
    activation: str
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = Linear(self.hidden, self.dtype, name="fc1")(x)
        hidden = ACTIVATIONS[self.activation](hidden.astype(jnp.float32))
        return Linear(x.shape[-1], self.dtype, name="fc2")(hidden)


class PatchConv(nn.Module):
    """A convolution whose stride is its size, as the matmul that it is. A leftover border is dropped."""

    features: int
    size: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, height, width, channels = x.shape
        size, rows, columns = self.size, height // self.size, width // self.size
        weight = self.param("weight", weight_init, (self.features, channels, size, size)).astype(self.dtype)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        tiles = x[:, : rows * size, : columns * size].reshape(batch, rows, size, columns, size, channels)
        tiles = tiles.transpose(0, 1, 3, 5, 2, 4).reshape(batch, rows, columns, -1).astype(self.dtype)
        weight = weight.reshape(self.features, -1)
        return jnp.einsum("...i,oi->...o", tiles, weight, precision=precision_for(self.dtype)) + bias

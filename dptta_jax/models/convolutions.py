"""Convolutions over [batch, height, width, channels], with PyTorch's [out, in, height, width] weights."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from dptta_jax.models.layers import precision_for, weight_init


def convolve(x: jax.Array, weight: jax.Array, stride: int) -> jax.Array:
    return jax.lax.conv_general_dilated(
        x,
        weight,
        window_strides=(stride, stride),
        padding=[(weight.shape[-1] // 2,) * 2] * 2,
        dimension_numbers=("NHWC", "OIHW", "NHWC"),
        feature_group_count=x.shape[-1] // weight.shape[1],
        precision=precision_for(x.dtype),
    )


def convolve_by_matmul(x: jax.Array, weight: jax.Array, stride: int) -> jax.Array:
    """`convolve`, over shifted copies of the image. On a CPU, XLA's own gradient takes many times as long."""
    (batch, height, width, channels), (features, inner, size, _) = x.shape, weight.shape
    x = jnp.pad(x, ((0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)))
    # Columns, then rows: 2 × size slices compile faster than size².
    x = jnp.concatenate([jax.lax.slice_in_dim(x, at, at + width, stride, axis=2) for at in range(size)], axis=-1)
    x = jnp.concatenate([jax.lax.slice_in_dim(x, at, at + height, stride, axis=1) for at in range(size)], axis=-1)
    weight, precision = weight.transpose(0, 2, 3, 1), precision_for(x.dtype)
    if inner == channels:
        return jnp.einsum("...i,oi->...o", x, weight.reshape(features, -1), precision=precision)
    groups = channels // inner
    tiles, weight = x.reshape(-1, size**2, groups, inner), weight.reshape(groups, -1, size**2, inner)
    return jnp.einsum("ptgi,goti->pgo", tiles, weight, precision=precision).reshape(batch, *x.shape[1:3], features)


class Conv(nn.Module):
    """A convolution of odd size, padded with zeros by half of it."""

    features: int
    size: int
    dtype: Any
    stride: int = 1
    groups: int = 1
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param("weight", weight_init, (self.features, x.shape[-1] // self.groups, self.size, self.size))
        is_depthwise = self.groups == self.features
        kernel = convolve_by_matmul if jax.default_backend() == "cpu" and not is_depthwise else convolve
        y = kernel(x.astype(self.dtype), weight.astype(self.dtype), self.stride)
        return y + self.param("bias", nn.initializers.zeros, (self.features,)) if self.use_bias else y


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

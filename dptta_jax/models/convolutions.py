"""Convolutions over [batch, height, width, channels], with PyTorch's [out, in, height, width] weights."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from dptta_jax.models.kernels import computed_once, matmul, on_cpu, precision_for
from dptta_jax.models.layers import parameter
from dptta_jax.models.windows import Padding, windows

Kernel = Callable[[jax.Array, jax.Array, int, Padding], jax.Array]


def convolve(x: jax.Array, weight: jax.Array, stride: int, padding: Padding) -> jax.Array:
    """XLA's own, which is the fastest on an accelerator."""
    return jax.lax.conv_general_dilated(
        x.astype(weight.dtype),
        weight.transpose(2, 3, 1, 0),  # inside a loop, a CPU takes a slow path for any other order
        window_strides=(stride, stride),
        padding=padding,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // weight.shape[1],
        precision=precision_for(weight.dtype),
    )


def convolve_on_cpu(x: jax.Array, weight: jax.Array, stride: int, padding: Padding) -> jax.Array:
    """`convolve`, by the kernel that suits its shape. On a CPU, XLA's own gradients take many times as long."""
    features, inner, size, _ = weight.shape
    x = x.astype(jnp.float32)
    if inner == 1 and features == x.shape[-1]:
        return _with_fast_gradient(_depthwise, x, weight.astype(jnp.float32), stride, padding)
    if size > 1 and stride == 1 and inner == x.shape[-1] and not _is_mostly_weights(x, weight):
        # Faster in float32 than a matmul is in bfloat16.
        return _with_fast_gradient(convolve, x, weight.astype(jnp.float32), stride, padding)
    return _by_matmul(x, weight, stride, padding)


def _is_mostly_weights(pixels: jax.Array, weight: jax.Array) -> bool:
    """In the last stages, reordering the weights at each call takes longer than the convolution."""
    return len(weight) >= 4 * pixels.shape[1] * pixels.shape[2]


def _shifts(x: jax.Array, size: int, stride: int, axis: int) -> Iterator[jax.Array]:
    """What each of a window's places sees along one axis."""
    return (jax.lax.slice_in_dim(x, at, x.shape[axis] - size + at + 1, stride, axis) for at in range(size))


def _by_matmul(x: jax.Array, weight: jax.Array, stride: int, padding: Padding) -> jax.Array:
    channels, (features, inner, size, _) = x.shape[-1], weight.shape
    x = windows(x, size, stride, padding)
    if inner == channels and _is_mostly_weights(x, weight):
        return matmul(x.swapaxes(3, 4).reshape(*x.shape[:3], -1), weight.reshape(features, -1))
    weight = weight.transpose(0, 2, 3, 1)
    if inner == channels:
        return matmul(x.reshape(*x.shape[:3], -1), weight.reshape(features, -1))
    groups = channels // inner
    tiles, weight = x.reshape(-1, size**2, groups, inner), weight.reshape(groups, -1, size**2, inner)
    return jnp.einsum("ptgi,goti->pgo", tiles, weight).reshape(*x.shape[:3], features)


def _depthwise(x: jax.Array, weight: jax.Array, stride: int, padding: Padding) -> jax.Array:
    size = weight.shape[-1]

    def by_taps(x: jax.Array, taps: jax.Array) -> jax.Array:
        return functools.reduce(jnp.add, map(jnp.multiply, _views(x, size, stride), taps))

    return computed_once(by_taps, jnp.pad(x, ((0, 0), *padding, (0, 0))), weight.reshape(len(weight), -1).T)


def _depthwise_backward(slope: jax.Array, weight: jax.Array, stride: int, padding: Padding, shape: Any) -> jax.Array:
    """Each of the stride² places in a cell of the input meets only its own share of the taps."""
    size, (top, left) = -(-weight.shape[-1] // stride), (before for before, _ in padding)
    taps = jnp.pad(weight[:, 0].transpose(1, 2, 0), [(0, size * stride - weight.shape[-1])] * 2 + [(0, 0)])
    taps = taps.reshape(size, stride, size, stride, -1)[::-1, :, ::-1].swapaxes(1, 2)
    margins = [
        (size - 1 - before // stride, -(-(shape[axis] + before) // stride) - slope.shape[axis])
        for axis, before in enumerate((top, left), 1)
    ]

    def by_taps(slope: jax.Array, taps: jax.Array) -> jax.Array:
        views = (view[:, :, None, :, None] for view in _views(slope, size, 1))
        return functools.reduce(jnp.add, map(jnp.multiply, views, taps))

    padded = jnp.pad(slope, ((0, 0), *margins, (0, 0)))
    cells = computed_once(by_taps, padded, taps.reshape(size**2, stride, 1, stride, -1))
    whole = cells.reshape(len(slope), cells.shape[1] * stride, -1, shape[-1])
    return whole[:, top % stride :, left % stride :][:, : shape[1], : shape[2]]


def _views(x: jax.Array, size: int, stride: int) -> Iterator[jax.Array]:
    return (view for rows in _shifts(x, size, stride, 1) for view in _shifts(rows, size, stride, 2))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 3, 4))
def _with_fast_gradient(kernel: Kernel, x: jax.Array, weight: jax.Array, stride: int, padding: Padding) -> jax.Array:
    return kernel(x, weight, stride, padding)


def _forward(kernel: Kernel, x: jax.Array, weight: jax.Array, stride: int, padding: Padding) -> tuple[jax.Array, Any]:
    return kernel(x, weight, stride, padding), (x, weight)


def _backward(kernel: Kernel, stride: int, padding: Padding, inputs: Any, slope: jax.Array) -> tuple[jax.Array, ...]:
    """The input's gradient is a forward convolution too, by the mirrored weight."""
    x, weight = inputs
    plain = convolve if kernel is _depthwise else _by_matmul
    (of_weight,) = jax.vjp(lambda weight: plain(x, weight, stride, padding), weight)[1](slope)
    if kernel is _depthwise:
        return _depthwise_backward(slope, weight, stride, padding, x.shape), of_weight
    margins = tuple((weight.shape[-1] - 1 - before, weight.shape[-1] - 1 - after) for before, after in padding)
    return kernel(slope, weight.swapaxes(0, 1)[..., ::-1, ::-1], 1, margins), of_weight


_with_fast_gradient.defvjp(_forward, _backward)


def max_pool(x: jax.Array) -> jax.Array:
    """Over windows of 3 × 3, with a stride of 2. A CPU differentiates slices five times as fast as a window."""
    if not on_cpu():
        return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=-jnp.inf)
    for axis in (1, 2):
        x = functools.reduce(jnp.maximum, _shifts(x, 3, 2, axis))
    return x


class Conv(nn.Module):
    """A convolution of odd size, padded with zeros by half of it."""

    features: int
    size: int
    dtype: Any
    stride: int = 1
    groups: int = 1
    use_bias: bool = False
    same_padding: bool = False  # as TensorFlow pads: no more than the stride needs, and more after than before

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = parameter(self, "weight", (self.features, x.shape[-1] // self.groups, self.size, self.size))
        padding = [(self.size // 2,) * 2] * 2
        if self.same_padding:
            padding = jax.lax.padtype_to_pads(x.shape[1:3], (self.size,) * 2, (self.stride,) * 2, "SAME")
        kernel = convolve_on_cpu if on_cpu() and not self.is_initializing() else convolve  # which is quicker to trace
        y = kernel(x, weight.astype(self.dtype), self.stride, tuple(padding))
        return y + parameter(self, "bias", (self.features,)) if self.use_bias else y


class PatchConv(nn.Module):
    """A convolution whose stride is its size, as the matmul that it is. A leftover border is dropped."""

    features: int
    size: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, height, width, channels = x.shape
        size, rows, columns = self.size, height // self.size, width // self.size
        weight = parameter(self, "weight", (self.features, channels, size, size)).astype(self.dtype)
        bias = parameter(self, "bias", (self.features,))
        tiles = x[:, : rows * size, : columns * size].reshape(batch, rows, size, columns, size, channels)
        tiles = tiles.transpose(0, 1, 3, 5, 2, 4).reshape(batch, rows, columns, -1)
        return matmul(tiles, weight.reshape(self.features, -1)) + bias

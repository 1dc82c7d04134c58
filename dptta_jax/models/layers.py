"""Layers whose parameters have PyTorch's names and shapes, so that checkpoints need no conversion.

`dtype` is the type of the matmuls. Norms and the residual stream are always float32.
"""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import flax.struct
import flax.traverse_util
import jax
import jax.numpy as jnp

from dptta_jax.models.kernels import broadcast, matmul
from dptta_jax.models.rough import with_rough_gradient
from dptta_jax.models.settings import one_of

FROZEN_STATISTICS = ("running_mean", "running_var")
_RECORDS = "intermediates"  # the one collection that Flax leaves out of `init`


def parameter(module: nn.Module, name: str, shape: tuple[int, ...], start: float = 0.0) -> jax.Array:
    """`module.param`, which is slow to trace since it checks the shape at each use. Loading has done that."""
    if module.is_initializing():
        module.put_variable("params", name, jnp.full(shape, start, jnp.float32))
    return module.get_variable("params", name)


def gelu(x: jax.Array) -> jax.Array:
    """The exact GELU, through `erf`: `jax.nn.gelu` goes through `erfc`, which costs a CPU far more."""
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


def _swiglu(x: jax.Array) -> jax.Array:
    gate, value = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * value


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": gelu,
    **dict.fromkeys(("gelu_tanh", "gelu_new", "gelu_pytorch_tanh", "gelu_fast"), jax.nn.gelu),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    **dict.fromkeys(("silu", "swish"), jax.nn.silu),
    "relu6": jax.nn.relu6,
    "hard_swish": jax.nn.hard_swish,
}
ACTIVATION = one_of(ACTIVATIONS)
ACTIVATIONS |= {"swiglu": _swiglu, "sigmoid": jax.nn.sigmoid, "hard_sigmoid": jax.nn.hard_sigmoid}  # in no config


@flax.struct.dataclass
class NormInput:
    value: jax.Array
    batch_norm_eps: float | None = flax.struct.field(pytree_node=False)


def record_input(norm: nn.Module, x: jax.Array, batch_norm_eps: float | None = None) -> None:
    """Does nothing, except under `apply_recording`."""
    if norm.is_mutable_collection(_RECORDS):
        norm.put_variable(_RECORDS, "input", NormInput(x.astype(jnp.float32), batch_norm_eps))


def apply_recording(module: nn.Module, params: Any, x: jax.Array) -> tuple[Any, dict[str, NormInput]]:
    """The module's output, and each norm's input by the norm's name, in the order in which they run."""
    y, variables = module.apply({"params": params}, x, mutable=_RECORDS)
    records = flax.traverse_util.flatten_dict(variables.get(_RECORDS, {}))
    return y, collections.OrderedDict((".".join(path[:-1]), each) for path, each in records.items())  # jit sorts a dict


def call_block(parent: nn.Module, name: str, block: nn.Module, x: jax.Array) -> jax.Array:
    """`block(x)` as the child `name`, for a block made with `parent=None`.

    Equal blocks share one jitted function, so they are traced and differentiated once. XLA inlines the calls.
    """
    if parent.is_initializing():
        y, variables = _init_block(block, parent.make_rng("params"), x)
        parent.put_variable("params", name, variables["params"])
        return y
    params: Any = parent.get_variable("params", name)
    if not parent.is_mutable_collection(_RECORDS):
        return _apply_block(block, params, x)
    y, records = _record_block(block, params, x)
    parent.put_variable(_RECORDS, name, {norm: {"input": each} for norm, each in records.items()})
    return y


@jax.jit(static_argnums=0)
def _init_block(block: nn.Module, key: jax.Array, x: jax.Array) -> Any:
    return block.init_with_output(key, x)


@jax.jit(static_argnums=0)
def _apply_block(block: nn.Module, params: Any, x: jax.Array) -> Any:
    return block.apply({"params": params}, x)


_record_block = jax.jit(apply_recording, static_argnums=0)


class Linear(nn.Module):
    features: int
    dtype: Any = jnp.float32
    use_bias: bool = True
    kernel: tuple[int, ...] = ()  # (1, 1) if it is stored as a convolution
    backward_tokens: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = parameter(self, "weight", (self.features, x.shape[-1], *self.kernel))
        weight = weight.reshape(self.features, -1).astype(self.dtype)
        is_rough = self.backward_tokens < 1
        y = with_rough_gradient(matmul, self.backward_tokens, x, weight) if is_rough else matmul(x, weight)
        if self.use_bias:
            y += parameter(self, "bias", (self.features,)).astype(y.dtype)
        return y


class LayerNorm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        record_input(self, x)
        weight, bias = _scale_and_bias(self, x)
        return _affine(_standardised(x, (-1,), self.eps), weight, bias)


class GroupNorm(nn.Module):
    groups: int
    eps: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        record_input(self, x)
        weight, bias = _scale_and_bias(self, x)
        grouped = x.reshape(len(x), -1, self.groups, x.shape[-1] // self.groups)
        return _affine(_standardised(grouped, (1, 3), self.eps).reshape(x.shape), weight, bias)


class FrozenBatchNorm(nn.Module):
    """BatchNorm with the checkpoint's statistics. It never reads the batch's, so no image affects another."""

    eps: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        record_input(self, x, self.eps)
        weight, bias = _scale_and_bias(self, x)
        mean, variance = (parameter(self, name, x.shape[-1:], 1.0) for name in FROZEN_STATISTICS)
        return _affine(x.astype(jnp.float32) - mean, jax.lax.rsqrt(variance + self.eps) * weight, bias)


def _scale_and_bias(norm: nn.Module, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    shape = x.shape[-1:]
    return parameter(norm, "weight", shape, 1.0), parameter(norm, "bias", shape)


@jax.jit  # so that it is traced and differentiated once for each shape
def _affine(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    return x * broadcast(scale, x.shape) + broadcast(bias, x.shape)


def _standardised(x: jax.Array, axes: tuple[int, ...], eps: float) -> jax.Array:
    x = x.astype(jnp.float32)
    centred = x - x.mean(axes, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + eps)


class Mlp(nn.Module):
    hidden: int
    activation: str
    dtype: Any
    backward_tokens: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        linear = functools.partial(Linear, dtype=self.dtype, backward_tokens=self.backward_tokens)
        hidden = linear(self.hidden, name="fc1")(x)
        hidden = ACTIVATIONS[self.activation](hidden.astype(jnp.float32))
        return linear(x.shape[-1], name="fc2")(hidden)

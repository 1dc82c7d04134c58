"""BatchNorm's statistics on the stream, a layer a round. Each is measured behind the layers that are already adapted.

Measured all at once, every layer would correct the same shift again, which takes a model to chance.

An image gives three things, relative to the present estimate: how far its channels' means are off, its variance over
all channels, and how that variance is spread over them. In those units they have about the same size in every layer
of every model, so their clip norms are constants.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.methods.inputs import Anatomy, Context, Observation, Release, Tensors
from dptta_jax.methods.phases import Query
from dptta_jax.methods.queries.common import clipped, james_stein, shrunk

# The source keeps this share of each statistic. Without it, a channel that the stream seldom fires is amplified
# without bound, and ruins the few images that do fire it.
_SOURCE_SHARE = 0.3
_LEAST_RATIO = 0.1  # of an estimated variance to the source's
_CLIP_MEANS, _CLIP_SPREAD, _CLIP_COMMON, _USUAL_COMMON = 0.35, 0.55, 2.0, 0.3  # the first two for one channel
_FIRST_REACH = 3.0  # the model's first layer takes most of a shift, so its first round has wider clip norms
_WEIGHTS = np.sqrt([0.5, 0.4, 0.1])  # of the means, the spread and the common variance


class Layer(NamedTuple):
    """As it is now estimated. In the state, it is padded to the width of the widest."""

    mean: np.ndarray
    variance: np.ndarray
    eps: Any
    weights: np.ndarray  # near 0 for a channel that weight decay has left with no variance


class Statistics(NamedTuple):
    tensors: dict[str, np.ndarray]
    round: int
    number: int  # of the layer that this round measures
    reach: float  # a factor on its clip norms
    layer: Layer


def batch_norm_statistics(anatomy: Anatomy, layers: Sequence[str]) -> tuple[Query, int]:
    """For these layers, in the order in which they run; and the rounds that it takes. They share one program."""
    is_first = layers[0] == next(iter(anatomy.batch_norms()))
    turns = [(0, _FIRST_REACH)] * is_first + [(number, 1.0) for number in range(len(layers))]
    width = max(len(anatomy.tensors[f"{layer}.running_mean"]) for layer in layers)

    def at_round(tensors: dict[str, np.ndarray], count: int) -> Statistics:
        number, reach = turns[min(count, len(turns) - 1)]
        layer = _estimate(anatomy, tensors, layers[number])
        padded = (np.pad(part, (0, width - len(part))) if np.ndim(part) else part for part in layer)
        return Statistics(tensors, count, number, reach, Layer(*padded))

    def init(context: Context) -> Statistics:
        return at_round({n: np.asarray(context.candidate[n], np.float32) for layer in layers for n in _names(layer)}, 0)

    def update(state: Statistics, release: Release, context: Context) -> Statistics:
        name = layers[int(state.number)]
        layer = _corrected(_estimate(anatomy, state.tensors, name), release, float(state.reach))
        return at_round(state.tensors | _blended(anatomy, layer, name), int(state.round) + 1)

    return Query(_measure_of(tuple(layers)), update, init, lambda state, context: state.tensors), len(turns)


@functools.cache
def _measure_of(layers: tuple[str, ...]) -> Callable[[Statistics, Observation], Any]:
    def measure(state: Statistics, observation: Observation) -> tuple[jax.Array, ...]:
        inputs, (mean, variance, eps, weights) = observation.norm_inputs(state.tensors), state.layer

        def moments(name: str) -> jax.Array:
            values = inputs[name].reshape(-1, inputs[name].shape[-1])
            values -= mean[: values.shape[1]]
            # On a CPU, XLA sums over a leading axis many times more slowly than it multiplies.
            found = jnp.stack([jnp.full(len(values), 1 / len(values)) @ power for power in (values, values * values)])
            return jnp.pad(found, ((0, 0), (0, len(mean) - values.shape[1])))

        first, second = jax.lax.switch(state.number, [functools.partial(moments, name) for name in layers])
        shifts, ratios = first * jax.lax.rsqrt(variance + eps), (second + eps) / (variance + eps)
        common, size = ratios @ weights / weights.sum(), jnp.linalg.norm(weights)
        parts = (
            clipped(weights * shifts, _CLIP_MEANS * size * state.reach),
            clipped(weights * (ratios / common - 1), _CLIP_SPREAD * size * jnp.sqrt(state.reach)),
            jnp.minimum((common - 1) / _CLIP_COMMON, 1),
        )
        return tuple(weight * part * ~observation.is_blank for weight, part in zip(_WEIGHTS, parts, strict=True))

    return measure


def _corrected(layer: Layer, release: Release, reach: float) -> Layer:
    weights, noises = layer.weights, release.noise / _WEIGHTS
    size, unweighted = np.linalg.norm(weights), weights / (np.square(weights) + 0.01)

    def vector(part: int, clip_norm: float) -> np.ndarray:
        mean = release.mean[part][: len(weights)] / _WEIGHTS[part]
        return james_stein(mean, len(mean) * noises[part] ** 2 + 1 / release.images) * clip_norm * size * unweighted

    shifts, spread = vector(0, _CLIP_MEANS * reach), vector(1, _CLIP_SPREAD * math.sqrt(reach))
    common = shrunk(release.mean[2] / _WEIGHTS[2] * _CLIP_COMMON, noises[2] * _CLIP_COMMON, _USUAL_COMMON * reach)
    ratios = np.maximum((1 + common) * (1 + spread) - np.square(shifts), _LEAST_RATIO)
    mean = layer.mean + shifts * np.sqrt(layer.variance + layer.eps)
    return layer._replace(mean=mean, variance=layer.variance * ratios**weights)


def _names(layer: str) -> tuple[str, str]:
    return f"{layer}.running_mean", f"{layer}.running_var"


def _estimate(anatomy: Anatomy, tensors: Tensors, layer: str) -> Layer:
    """What the tensors were blended from."""
    source, now = (
        np.array([these[name] for name in _names(layer)], np.float32) for these in (anatomy.tensors, tensors)
    )
    (mean, variance), eps = source + (now - source) / (1 - _SOURCE_SHARE), anatomy.batch_norms()[layer]
    return Layer(mean, np.maximum(variance, _LEAST_RATIO * source[1]), eps, source[1] / (source[1] + 10 * eps))


def _blended(anatomy: Anatomy, estimate: Layer, layer: str) -> dict[str, np.ndarray]:
    source = np.array([anatomy.tensors[name] for name in _names(layer)], np.float32)
    blended = source + (1 - _SOURCE_SHARE) * (np.array([estimate.mean, estimate.variance], np.float32) - source)
    return dict(zip(_names(layer), blended, strict=True))

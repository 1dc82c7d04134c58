"""The gradient phase: entropy, learnt from coarse to fine, with a pull and a guard.

Noise harms in every direction that it is added in, and a short stream can pay for few. So the first steps move one
number, a factor on all the early norms' scales; later ones a factor for each norm; and the last every value.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dptta_jax.methods.entropies import LEAST_MARGIN_SCALE, entropy, margin
from dptta_jax.methods.inputs import FEW, Example, Public, is_blank
from dptta_jax.methods.records import Method, Objective, Preconditioner, early_norms
from dptta_jax.output import Output

Tensors = dict[str, jax.Array]

_PULL, _NO_MOMENTUM = 0.001, optax.identity()
_SURE = 0.5  # a prediction less confident than this counts in proportion
MANY_CLASSES = 100  # with fewer, the spread of the logits is itself a measure of confidence, and a blank favours some
_SPREAD = 1.5  # the standard deviation that the logits are scaled to
_AVERSION = 0.12  # the weight of the blank, for a prediction with no confidence
_TO_LAYERS, _TO_VALUES = 150.0, 1000.0  # the distances travelled at which the finer tiers take half
_STRAIGHT = 40.0  # and the one at which a `straight` phase has half left the coarse tiers behind


class Tiers(NamedTuple):
    common: jax.Array
    layers: jax.Array
    values: jax.Array


class Calibration(NamedTuple):
    scales: Tensors  # at their source values
    margin_scales: Tiers  # the length of the margin's gradient in each tier's own terms


def coarse_to_fine(straight: bool = False) -> Method:
    """`straight` goes over to each value's own moves as soon as the noise allows. Among many classes, the coarse tiers
    raise confidence and mend few answers.
    """
    objective = Objective(
        adapts=early_norms,
        example_loss=_loss,
        optimizer=_NO_MOMENTUM,
        prepare=_calibrate,
        pull=_PULL,
        needs_public_data=False,
        preconditioner=_PRECONDITIONERS[straight],
        guard=True,
    )
    return Method(objective)


def _loss(example: Example) -> jax.Array:
    logits = example.output.logits
    if example.blank is not None:  # the pixels go from 0 to 255
        logits = jnp.where(is_blank(example.image), jax.lax.stop_gradient(logits), logits)
    if len(logits) < MANY_CLASSES:
        return entropy(logits)
    # Its value is the entropy, for the diagnostics. Its gradient is the slope.
    held = jax.lax.stop_gradient(logits)
    return entropy(held) + slope(held, example.blank) @ (logits - held)


def slope(logits: jax.Array, blank: jax.Array | None) -> jax.Array:
    """Uphill in the logits: toward more entropy at a fixed spread, and toward the answer for an image of nothing."""
    sure, unsure = _weights(logits)
    vaguer = sure * _unit(jax.grad(lambda z: entropy(_SPREAD * jax.nn.standardize(z)))(logits))
    if blank is None:
        return vaguer
    return vaguer + unsure * _unit(jax.grad(lambda z: jax.nn.standardize(z) @ jax.nn.standardize(blank))(logits))


def _weights(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    confidence = jax.nn.softmax(logits).max()
    return jnp.minimum(confidence / _SURE, 1), _AVERSION * (1 - confidence) * (len(logits) >= MANY_CLASSES)


def _unit(vector: jax.Array) -> jax.Array:
    return vector / (jnp.linalg.norm(vector) + 1e-20)


def _calibrate(public: Public) -> Calibration:
    scales = {name: x for name, x in public.adapted.items() if x.ndim == 1 and name.endswith(("weight", "scale"))}

    def margin_scales(model: Callable[..., Output], image: jax.Array) -> Tiers:
        gradient = jax.grad(lambda adapted: margin(model(image, adapted).logits))(public.adapted)
        factors = jnp.array([(gradient[name] * scale).sum() for name, scale in scales.items()])
        return Tiers(jnp.abs(factors.sum()), jnp.linalg.norm(factors), optax.tree.norm(gradient))

    return Calibration(scales, Tiers(*np.float32(public.mean(margin_scales, FEW)).clip(LEAST_MARGIN_SCALE)))


def shares(travelled: jax.Array, straight: bool = False) -> Tiers:
    """Of the clipping norm's square, and so of the noise's harm."""
    common = 1 / (1 + jnp.square(travelled / _TO_LAYERS))
    layers = (1 - common) / (1 + travelled / _TO_VALUES)
    values = (1 - common) * travelled / (_TO_VALUES + travelled)
    left = 1 / (1 + (travelled / _STRAIGHT) ** 4) if straight else 1
    return Tiers(left * common, left * layers, left * values + (1 - left))


def _precondition(straight: bool, tensors: Tensors, calibration: Calibration, travelled: jax.Array) -> Tensors:
    scales, margin_scales = calibration
    if not scales:
        return optax.tree.scale(1 / margin_scales.values, tensors)
    weights = Tiers(*(jnp.sqrt(share) / s for share, s in zip(shares(travelled, straight), margin_scales, strict=True)))
    factors = {name: (tensors[name] * scale).sum() for name, scale in scales.items()}
    common = weights.common * sum(factors.values()) / (optax.tree.norm(scales) + 1e-12)
    preconditioned = optax.tree.scale(weights.values, tensors)
    for name, scale in scales.items():
        preconditioned[name] += scale * (common + weights.layers * factors[name] / (jnp.linalg.norm(scale) + 1e-12))
    return preconditioned


def _length(logits: jax.Array) -> jax.Array:
    return jnp.minimum(jnp.hypot(*_weights(logits)), 1)


# Made once, so that equal methods share a compiled step.
_PRECONDITIONERS = [Preconditioner(functools.partial(_precondition, straight), _length) for straight in (False, True)]

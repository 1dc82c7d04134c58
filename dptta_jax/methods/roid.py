"""ROID (Marsden et al., 2024): a likelihood-ratio loss, consistency with a jittered view, and a pull to the source.

Its correction of the prior is left out: it mixes the predictions of different images.
"""

import math

import jax
import jax.numpy as jnp
import optax
from jax.scipy.ndimage import map_coordinates

from dptta_jax.methods.entropies import entropy
from dptta_jax.methods.inputs import Example
from dptta_jax.methods.records import MOMENTUM, Method, Objective, Selection

_NESTEROV = optax.trace(MOMENTUM, nesterov=True)


def roid(num_classes: int) -> Method:
    def loss(example: Example) -> jax.Array:
        log_p = jax.nn.log_softmax(example.output.logits)
        log_q = jax.nn.log_softmax(example.model(_jittered(example.image, example.key)).logits)
        capped = jnp.minimum(jnp.exp(log_p), 0.99)
        likelihood_ratio = -(capped * jnp.log(capped / (1 - capped) + 1e-5)).sum()
        return likelihood_ratio - (jnp.exp(log_p) * log_q + jnp.exp(log_q) * log_p).sum() / 2

    def weigh(usual: jax.Array, logits: jax.Array, kept: jax.Array) -> jax.Array:
        """Favours predictions that are confident, and unlike the usual one."""
        diversity = _rescaled(optax.cosine_distance(jax.nn.softmax(logits), usual), kept)
        certainty = _rescaled(-entropy(logits), kept)
        return jnp.where(diversity < diversity.mean(where=kept), 0, jnp.exp(3 * diversity * certainty))

    return Method(
        Objective(example_loss=loss, optimizer=_NESTEROV, pull=0.01),
        Selection(
            init=lambda: jnp.full(num_classes, 1 / num_classes, jnp.float32),
            observe=jax.nn.softmax,
            update=lambda usual, mean: 0.9 * usual + 0.1 * mean,
            weigh=weigh,
        ),
    )


def _rescaled(values: jax.Array, kept: jax.Array) -> jax.Array:
    low, high = values.min(where=kept, initial=jnp.inf), values.max(where=kept, initial=-jnp.inf)
    return jnp.where(kept & (high > low), (values - low) / (high - low), 0)


def _jittered(image: jax.Array, key: jax.Array) -> jax.Array:
    """Another brightness, contrast and saturation; turned by up to 15°, scaled, shifted and perhaps mirrored."""
    brightness, contrast, saturation, angle, zoom, down, right, mirror = jax.random.uniform(key, (8,), minval=-1)
    x = image * (1 + 0.4 * brightness)
    x += 0.3 * contrast * (x - x.mean())
    x = (x + 0.5 * saturation * (x - x.mean(-1, keepdims=True))).clip(0, 255)

    height, width = image.shape[:2]
    centre = complex(width - 1, height - 1) / 2
    grid = jnp.arange(width) + 1j * jnp.arange(height)[:, None] - centre
    grid = jnp.where(mirror < 0, -grid.conj(), grid) * jnp.exp(1j * math.radians(15) * angle) * (1 + 0.1 * zoom)
    grid += centre + (right * width + 1j * down * height) / 16
    return jax.vmap(lambda plane: map_coordinates(plane, [grid.imag, grid.real], 1, "nearest"), 2, 2)(x)

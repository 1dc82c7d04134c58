"""What leaves the device for each image: a few numbers in one array, not the logits."""

import jax
import jax.numpy as jnp

from dptta_jax.adapt.state import Info
from dptta_jax.devices.programs import Batch
from dptta_jax.methods.entropies import entropy

READ, CONFIDENCE, ENTROPY, TOP = 0, 1, 2, slice(3, 8)
KEPT, CLIPPED, LOSS, GRADIENT_NORM = 8, 9, 10, 11


def summarise(info: Info, batch: Batch) -> jax.Array:
    """[images, 8]: whether the image was read, the confidence, the entropy, and the five likeliest classes."""
    count = min(5, info.logits.shape[-1])
    top = jnp.pad(jax.lax.top_k(info.logits, count)[1], [(0, 0), (0, 5 - count)], mode="edge")
    scalars = [batch.real, jax.nn.softmax(info.logits).max(-1), entropy(info.logits)]
    return jnp.concatenate([jnp.stack(scalars, axis=-1), top], axis=-1, dtype=jnp.float32)


def summarise_with_diagnostics(info: Info, batch: Batch) -> jax.Array:
    more = jnp.stack([info.kept, info.clipped, info.loss, info.gradient_norm], axis=-1, dtype=jnp.float32)
    return jnp.concatenate([summarise(info, batch), more], axis=-1)

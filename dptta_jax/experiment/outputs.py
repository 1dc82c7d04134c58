"""What leaves the device for each image: a few numbers in one array, not the logits."""

import jax
import jax.numpy as jnp

from dptta_jax.adapt.state import Batch, Info
from dptta_jax.methods.entropies import entropy

READ, CONFIDENCE, ENTROPY, TOP = 0, 1, 2, slice(3, None)


def summarise(info: Info, batch: Batch) -> jax.Array:
    """[images, 3 + top 5]: whether the image was read, the confidence, the entropy, and the likeliest classes."""
    _, top = jax.lax.top_k(info.logits, min(5, info.logits.shape[-1]))
    scalars = [batch.real, jax.nn.softmax(info.logits).max(-1), entropy(info.logits)]
    return jnp.concatenate([jnp.stack(scalars, axis=-1), top], axis=-1, dtype=jnp.float32)

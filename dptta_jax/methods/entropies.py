"""Measures of one prediction's uncertainty."""

import math

import jax
import jax.numpy as jnp

# A margin scale is the length of the margin's gradient, which holds for small moves only. However calm a model is at
# its source, it is treated as one in which noise of 0.03 in each value moves the margin by a nat.
LEAST_MARGIN_SCALE = 30.0


def entropy(logits: jax.Array) -> jax.Array:
    """Shannon's entropy of softmax(logits), in nats."""
    log_p = jax.nn.log_softmax(logits)
    return -(jnp.exp(log_p) * log_p).sum(-1)


def opinion_entropy(logits: jax.Array) -> jax.Array:
    """COME's entropy, over the K classes and a mass for "unknown". Its gradient cannot grow the logits' norm."""
    norm = jnp.linalg.norm(logits)
    evidence = logits / norm * jax.lax.stop_gradient(norm)
    masses = jax.nn.softmax(jnp.append(evidence, math.log(len(logits)))) + 1e-7
    return -(masses * jnp.log(masses)).sum()


def confidence_weight(uncertainty: jax.Array, num_classes: int) -> jax.Array:
    """EATA's and DeYO's weight, which favours confident images."""
    return jax.lax.stop_gradient(jnp.exp(0.4 * math.log(num_classes) - uncertainty))


def margin(logits: jax.Array) -> jax.Array:
    """The lead of the likeliest class over the next, in nats. Its gradient does not vanish as the model grows sure."""
    first, second = jax.lax.top_k(logits, 2)[0]
    return first - second

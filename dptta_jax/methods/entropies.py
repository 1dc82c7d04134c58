"""Measures of one prediction's uncertainty."""

import math

import jax
import jax.numpy as jnp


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

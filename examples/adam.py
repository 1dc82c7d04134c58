"""Tent under Adam, on the norms' scales alone. Adam's steps are about η long whatever C is, so try η = 0.001."""

import jax
import optax

from dptta_jax import Method, Objective


def adam(num_classes: int) -> Method:
    def entropy(logits: jax.Array) -> jax.Array:
        return -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum()

    return Method(Objective(entropy, optimizer=optax.scale_by_adam(), tensors="scales"))

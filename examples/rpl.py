"""Robust pseudo-labelling (Rusak et al., 2022): learn the predicted class, by a loss that forgives wrong ones."""

import jax

from dptta_jax import Method, Objective, Selection


def rpl(num_classes: int, q: float = 0.8, min_confidence: float = 0.0) -> Method:
    def confidence(logits: jax.Array) -> jax.Array:
        return jax.nn.softmax(logits).max()

    def loss(logits: jax.Array) -> jax.Array:
        return (1 - confidence(logits) ** q) / q

    return Method(Objective(loss), Selection(keep=lambda memory, logits: confidence(logits) > min_confidence))

"""DeYO (Lee et al., 2024): trust a prediction that rests on shape. DeYO-COME adds COME (Zhang et al., 2025)."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from dptta_jax.methods.augmentations import AUGMENTATIONS
from dptta_jax.methods.entropies import confidence_weight, entropy, opinion_entropy
from dptta_jax.methods.records import Method, Objective, Predict, Selection, early_norms


def deyo(num_classes: int, plpd_threshold: float = 0.3, augmentation: str = "patch") -> Method:
    return _deyo(entropy, num_classes, plpd_threshold, augmentation)


def deyo_come(num_classes: int, plpd_threshold: float = 0.3, augmentation: str = "patch") -> Method:
    return _deyo(opinion_entropy, num_classes, plpd_threshold, augmentation)


def _deyo(
    uncertainty: Callable[[jax.Array], jax.Array], num_classes: int, plpd_threshold: float, augmentation: str
) -> Method:
    destroy_shape = AUGMENTATIONS[augmentation]

    def probability_drop(predict: Predict, image: jax.Array, logits: jax.Array, key: jax.Array) -> jax.Array:
        """PLPD: how much less likely the predicted class is without the image's shape."""
        destroyed = predict(destroy_shape(image.astype(jnp.float32), key))
        return (jax.nn.softmax(logits) - jax.nn.softmax(destroyed))[logits.argmax()]

    def loss(logits: jax.Array, plpd: jax.Array) -> jax.Array:
        value = uncertainty(logits)
        return value * (confidence_weight(value, num_classes) + jnp.exp(plpd))

    return Method(
        Objective(loss, adapts=early_norms, probe=probability_drop),
        Selection(
            keep=lambda _, logits: uncertainty(logits) < 0.5 * math.log(num_classes),
            keep_probed=lambda plpd: plpd > plpd_threshold,
        ),
    )

"""What a model returns: written by `models`, read by `methods`."""

from typing import NamedTuple

import jax


class Output(NamedTuple):
    """A classifier's answer. A `predict` of your own may return logits alone, which then stand for its features too.

    Attributes:
        logits: over the classes in play.
        features: what the model's head reads.
    """

    logits: jax.Array
    features: jax.Array

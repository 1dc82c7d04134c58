"""FixMatch-style consistency (Sohn et al., 2020): a noisy view learns the class that the image is confident of."""

import jax
import jax.numpy as jnp

from dptta_jax import Example, Method, Objective


def fixmatch(num_classes: int, threshold: float = 0.7) -> Method:
    def loss(example: Example) -> jax.Array:
        p = jax.nn.softmax(example.output.logits)
        view = (example.image + 25 * jax.random.normal(example.key, example.image.shape)).clip(0, 255)
        return jnp.where(p.max() > threshold, -jax.nn.log_softmax(example.model(view).logits)[p.argmax()], 0)

    return Method(Objective(example_loss=loss))

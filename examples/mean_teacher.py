"""A mean teacher (Tarvainen and Valpola, 2017): a moving average of the model labels the mirrored image."""

import jax
import optax

from dptta_jax import Example, Method, Objective


def mean_teacher(num_classes: int, decay: float = 0.99) -> Method:
    def loss(example: Example) -> jax.Array:
        target = jax.nn.softmax(example.teacher(example.image[:, ::-1]).logits)
        return optax.softmax_cross_entropy(example.output.logits, target)

    return Method(Objective(example_loss=loss, teacher=decay))

"""SPA (Niu et al., 2025): teach two damaged views of an image the prediction for the image itself."""

import jax
import jax.numpy as jnp
import optax

from dptta_jax.methods.inputs import Example
from dptta_jax.methods.records import Method, Objective

_LOWEST = 0.2  # the share of frequencies, along each side, that may be dropped


def spa(num_classes: int, drop_rate: float = 0.2, noise_level: float = 0.4) -> Method:
    def without_low_frequencies(x: jax.Array, key: jax.Array) -> jax.Array:
        rows, columns = (jnp.abs(jnp.fft.fftfreq(side)) <= _LOWEST / 2 for side in x.shape[:2])
        dropped = rows[:, None] & columns & jax.random.bernoulli(key, drop_rate, x.shape[:2])
        return jnp.fft.ifft2(jnp.fft.fft2(x, axes=(0, 1)) * ~dropped[..., None], axes=(0, 1)).real

    def with_noise(x: jax.Array, key: jax.Array) -> jax.Array:
        return ((1 - noise_level) * x + noise_level * jax.random.normal(key, x.shape)).clip(-1, 1)

    def loss(example: Example) -> jax.Array:
        p, x = jax.lax.stop_gradient(jax.nn.softmax(example.output.logits)), example.image / 127.5 - 1
        keys = jax.random.split(example.key)
        views = jnp.stack([without_low_frequencies(x, keys[0]), with_noise(x, keys[1])])
        log_q = jax.nn.log_softmax(jax.vmap(example.model)((views + 1) * 127.5).logits)
        # A view learns only from an image that is more confident than it is.
        return jnp.where(p.max() > jnp.exp(log_q.max(-1)), optax.losses.kl_divergence(log_q, p), 0).sum()

    return Method(Objective(example_loss=loss))

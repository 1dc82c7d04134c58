"""Trains a Flax NNX model on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) by DP-SGD with Poisson sampling.

apt-get install dataset-fashion-mnist
python examples/private_training.py /usr/share/datasets/fashion-mnist --epochs=5 --epsilon=3
"""

import argparse
import gzip
import math
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import dptta_jax

DELTA, BATCH_SIZE, CLIP_NORM, LEARNING_RATE, MOMENTUM = 1e-5, 256, 1.0, 0.05, 0.9


class Conv(nnx.Module):
    """A convolution of stride 2 on one image, as a matmul. On a CPU its gradient is far faster than nnx.Conv's."""

    def __init__(self, features: int, out_features: int, size: int, padding: int, rngs: nnx.Rngs) -> None:
        self.size, self.padding = size, padding
        self.linear = nnx.Linear(size * size * features, out_features, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(self.padding, self.padding)] * 2 + [(0, 0)])
        windows = np.arange(0, len(x) - self.size + 1, 2)[:, None] + np.arange(self.size)
        patches = x[windows][:, :, windows].swapaxes(1, 2)
        return self.linear(jax.lax.collapse(patches, 2))


class ConvNet(nnx.Module):
    """A small tanh network of 26,010 parameters. It sees one image, so it cannot mix the examples of a batch."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first, self.second = Conv(1, 16, 8, 3, rngs), Conv(16, 32, 4, 0, rngs)
        self.hidden, self.head = nnx.Linear(512, 32, rngs=rngs), nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, image: jax.Array) -> jax.Array:
        x = image / 127.5 - 1  # not the data's own mean and spread, which are private
        for conv in (self.first, self.second):
            x = jnp.tanh(conv(x))
            x = jnp.maximum(x[1:], x[:-1])  # 2 × 2 max pooling, of stride 1
            x = jnp.maximum(x[:, 1:], x[:, :-1])
        return self.head(jnp.tanh(self.hidden(x.ravel())))


def read(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    with gzip.open(folder / f"{split}-images-idx3-ubyte.gz") as file:
        images = np.frombuffer(file.read(), np.uint8, offset=16).reshape(-1, 28, 28, 1)
    with gzip.open(folder / f"{split}-labels-idx1-ubyte.gz") as file:
        return images, np.frombuffer(file.read(), np.uint8, offset=8)


def train(model: ConvNet, images: np.ndarray, labels: np.ndarray, epochs: int, epsilon: float) -> Iterator[int]:
    """Updates `model` in place, and yields after each epoch."""
    rate, steps_an_epoch = BATCH_SIZE / len(images), round(len(images) / BATCH_SIZE)
    steps = epochs * steps_an_epoch
    sigma = dptta_jax.noise_multiplier_for(epsilon, DELTA, sampling_rate=rate, steps=steps)
    optimizer = optax.sgd(LEARNING_RATE, MOMENTUM)
    tx = dptta_jax.private_optimizer(optimizer, CLIP_NORM, sigma, expected_batch_size=BATCH_SIZE, axis_name="data")
    graph, params = nnx.split(model)
    mesh = Mesh(jax.devices(), "data")

    def loss(params: nnx.State, image: jax.Array, label: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(nnx.merge(graph, params)(image), label)

    # One image at a time stays in a core's cache. An accelerator takes its whole share.
    clipped_grad = tx.clipped_grad(loss, microbatch_size=1 if jax.default_backend() == "cpu" else None)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())
    def step(params: nnx.State, state: optax.OptState, batch: tuple) -> tuple[nnx.State, optax.OptState]:
        x, y, mask = batch
        updates, state = tx.update(clipped_grad(params, x, y, mask=mask), state, params)
        return optax.apply_updates(params, updates), state

    params, state = jax.device_put((params, tx.init(params)), NamedSharding(mesh, P()))
    batches = dptta_jax.poisson_batches(len(images), rate, steps, multiple=mesh.size * math.ceil(32 / mesh.size))
    for done, (indices, mask) in enumerate(batches, 1):
        params, state = step(params, state, (images[indices], labels[indices], mask))
        jax.block_until_ready(params)  # CPU devices that run many steps apart can stall each other
        if done % steps_an_epoch == 0:
            nnx.update(model, params)
            yield done // steps_an_epoch


@nnx.jit
def accuracy(model: ConvNet, images: jax.Array, labels: jax.Array) -> jax.Array:
    return 100 * (jax.vmap(model)(images).argmax(-1) == labels).mean()


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds Fashion-MNIST's four .gz files")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--epsilon", type=float, default=3.0)
    flags = parser.parse_args(words)
    model = ConvNet(nnx.Rngs(0))
    try:
        training, test = read(flags.folder, "train"), read(flags.folder, "t10k")
        for epoch in train(model, *training, flags.epochs, flags.epsilon):
            print(f"Epoch {epoch}: {accuracy(model, *test):.1f} % of the test images", flush=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"The model is ({flags.epsilon:g}, {DELTA:g})-DP for adding or removing one training image.")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", os.cpu_count())
    main()

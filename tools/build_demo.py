"""Builds the files of the built-in demo from Fashion-MNIST: its images, and a small ViT trained on them.

    apt-get install dataset-fashion-mnist
    python tools/build_demo.py /usr/share/datasets/fashion-mnist

The last 6,000 training images are never trained on: 5,000 tune the presets, and 1,000 are EATA's public data.
"""

import argparse
import gzip
import io
import json
import lzma
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from safetensors.numpy import save_file

from dptta_jax.data.sources.demo import CLASSES
from dptta_jax.models.architectures.vit import ViTSpec
from dptta_jax.trees import PyTree, named_leaves

PACKAGE = Path(__file__).parent.parent / "dptta_jax"
SPEC = ViTSpec(outputs=10, patch_size=7, width=64, depth=4, heads=4, hidden=128)
MEAN, STD = 0.5, 0.5
TRAINING, TUNING = 54_000, 5_000
EPOCHS, BATCH = 14, 128


def read_split(folder: Path, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    images = gzip.decompress((folder / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28, 1), np.frombuffer(labels, np.uint8, offset=8)


def write_split(name: str, images: np.ndarray, labels: np.ndarray) -> None:
    packed = io.BytesIO()
    np.savez(packed, images=images, labels=labels)
    (PACKAGE / "data/sources/demo_files" / f"{name}.npz.xz").write_bytes(lzma.compress(packed.getvalue()))


def predict(params: PyTree, images: jax.Array) -> jax.Array:
    return SPEC.build(jnp.float32).apply({"params": params}, (images / 255 - MEAN) / STD).logits


def train(images: np.ndarray, labels: np.ndarray) -> PyTree:
    steps = len(images) // BATCH
    schedule = optax.warmup_cosine_decay_schedule(0.0, 3e-3, steps, EPOCHS * steps)
    decayed = optax.adamw(schedule, weight_decay=0.05, mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), decayed)

    def loss(params: PyTree, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy(predict(params, x), optax.smooth_labels(jax.nn.one_hot(y, 10), 0.1)).mean()

    @jax.jit
    def step(params: PyTree, state: PyTree, x: jax.Array, y: jax.Array) -> tuple[PyTree, PyTree, jax.Array]:
        value, grads = jax.value_and_grad(loss)(params, x, y)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    params = SPEC.build(jnp.float32).init(jax.random.key(0), jnp.zeros((1, 28, 28, 1)))["params"]
    state, rng = optimizer.init(params), np.random.default_rng(0)
    params = jax.tree.map(lambda x: 0.02 * rng.standard_normal(x.shape, np.float32) if x.ndim > 1 else x, params)
    for epoch in range(EPOCHS):
        for batch in rng.permutation(len(images))[: steps * BATCH].reshape(steps, BATCH):
            mirrored = rng.random((BATCH, 1, 1, 1)) < 0.5
            x = np.where(mirrored, images[batch, :, ::-1], images[batch])
            params, state, value = step(params, state, x, labels[batch])
        print(f"epoch {epoch + 1}: loss {value:.3f}", flush=True)
    return params


def write_model(params: PyTree) -> None:
    folder = PACKAGE / "models/demo_vit"
    folder.mkdir(exist_ok=True)
    config = {
        "architecture": "vit_tiny_patch16_224",
        "num_classes": len(CLASSES),
        "label_names": CLASSES,
        "model_args": {
            "img_size": 28,
            "in_chans": 1,
            "patch_size": SPEC.patch_size,
            "embed_dim": SPEC.width,
            "depth": SPEC.depth,
            "num_heads": SPEC.heads,
            "mlp_ratio": SPEC.hidden / SPEC.width,
        },
        "pretrained_cfg": {
            "input_size": [1, 28, 28],
            "fixed_input_size": True,
            "interpolation": "bicubic",
            "crop_pct": 1.0,
            "mean": [MEAN],
            "std": [STD],
            "num_classes": len(CLASSES),
            "first_conv": "patch_embed.proj",
            "classifier": "head",
        },
    }
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    save_file({name: np.asarray(leaf) for name, leaf in named_leaves(params).items()}, folder / "model.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds Fashion-MNIST's four idx.gz files")
    folder = parser.parse_args().folder
    images, labels = read_split(folder, "train")
    test_images, test_labels = read_split(folder, "t10k")
    write_split("test", test_images, test_labels)
    write_split("tuning", images[TRAINING : TRAINING + TUNING], labels[TRAINING : TRAINING + TUNING])
    write_split("public", images[TRAINING + TUNING :], labels[TRAINING + TUNING :])
    params = train(images[:TRAINING], labels[:TRAINING])
    write_model(params)
    print(f"clean test accuracy: {100 * np.mean(jax.jit(predict)(params, test_images).argmax(-1) == test_labels):.1f}")


if __name__ == "__main__":
    main()

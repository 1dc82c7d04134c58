"""Runs examples/private_training.py beside Opacus: the same model, first weights, ε and settings. Prints a table.

pip install '.[peer]'
python benchmarks/training.py /usr/share/datasets/fashion-mnist
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from dptta_jax.trees import named_leaves

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import private_training as example


def ours(model: example.ConvNet, data: dict[str, np.ndarray], epochs: int, epsilon: float) -> dict:
    marks = [(time.perf_counter(), time.process_time())]
    for _ in example.train(model, data["images"], data["labels"], epochs, epsilon):
        jax.block_until_ready(nnx.state(model))
        marks.append((time.perf_counter(), time.process_time()))
    return {"top1": float(example.accuracy(model, data["test_images"], data["test_labels"])), "marks": marks}


def peer(model: example.ConvNet, data: dict[str, np.ndarray], flags: argparse.Namespace) -> dict:
    settings = [flags.epochs, flags.epsilon, example.DELTA, example.BATCH_SIZE]
    settings += [example.CLIP_NORM, example.LEARNING_RATE, example.MOMENTUM]
    weights = named_leaves(nnx.to_pure_dict(nnx.state(model)))
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/given.npz", **data, **weights, logits=jax.vmap(model)(data["test_images"][:8]))
        script = Path(__file__).with_name("training_peer.py")
        command = [flags.peer_python, script, f"{folder}/given.npz", json.dumps(settings)]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def row(name: str, runs: list[dict]) -> str:
    scores = [run["top1"] for run in runs]
    epochs = np.diff([run["marks"] for run in runs], axis=1)  # [runs, epochs, (wall, CPU)]
    times = (np.median(epochs[..., 0].sum(1)), *np.median(epochs[:, 1:], axis=(0, 1)))
    cells = [name, f"{statistics.mean(scores):.2f}", ", ".join(f"{score:.2f}" for score in scores)]
    return f"| {' | '.join(cells + [f'{seconds:.1f}' for seconds in times])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds Fashion-MNIST's four .gz files")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--epsilon", type=float, default=3.0)
    parser.add_argument("--runs", type=int, default=3, help="each side's, in turns")
    parser.add_argument("--peer_python", default=sys.executable, help="if the peer has an environment of its own")
    flags = parser.parse_args()
    if flags.epochs < 2:
        parser.error("give at least 2 epochs: the first one holds the set-up and the compilation")
    jax.config.update("jax_num_cpu_devices", os.cpu_count())
    arrays = (*example.read(flags.folder, "train"), *example.read(flags.folder, "t10k"))
    data = dict(zip(("images", "labels", "test_images", "test_labels"), arrays, strict=True))
    sides: dict[str, list[dict]] = {"Ours": [], "Opacus": []}
    for seed in range(flags.runs):
        sides["Ours"].append(ours(example.ConvNet(nnx.Rngs(seed)), data, flags.epochs, flags.epsilon))
        print(row("Ours, so far", sides["Ours"]), file=sys.stderr)
        sides["Opacus"].append(peer(example.ConvNet(nnx.Rngs(seed)), data, flags))
        print(row("Opacus, so far", sides["Opacus"]), file=sys.stderr)
    print("| | Top-1 | Each run | Whole run, s | A later epoch, s | Its CPU time, s |\n|---|---|---|---|---|---|")
    print(*(row(name, runs) for name, runs in sides.items()), sep="\n")


if __name__ == "__main__":
    main()

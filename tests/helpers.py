"""Small models and data, and ways to run the product on them."""

import csv
import json
import socket
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file

from dptta_jax import main, sweep
from dptta_jax.adapt.mesh import mesh_for
from dptta_jax.adapt.modes import build_step
from dptta_jax.adapt.network import Network
from dptta_jax.adapt.runner import Runner, put_batch
from dptta_jax.adapt.state import Batching, Hyper
from dptta_jax.experiment.config import default_settings, updated
from dptta_jax.experiment.plan import plan_trials
from dptta_jax.methods.eata import Anchor
from dptta_jax.methods.registry import METHODS
from dptta_jax.models.loading import load_layout
from dptta_jax.models.weights import parameter_shapes
from dptta_jax.trees import named_leaves

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "tests/reference"
CLASSES = ["ant", "bee", "cat", "dog"]


def random_images(count, seed=0, size=16):
    blocks = np.random.default_rng(seed).integers(0, 256, (count, 4, 4, 3), np.uint8)
    return blocks.repeat(size // 4, 1).repeat(size // 4, 2)


def write_class_folders(root, count, seed=0, classes=CLASSES, size=16):
    for number, image in enumerate(random_images(count, seed, size)):
        path = root / classes[number % len(classes)] / f"{number:03d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return root


def write_model(folder, files):
    """A checkpoint with these JSON files and random weights."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    layout, rng, tensors = load_layout(str(folder)), np.random.default_rng(0), {}
    for name, leaf in named_leaves(parameter_shapes(layout)).items():
        value = 0.3 * rng.standard_normal(leaf.shape, np.float32) + np.float32(leaf.ndim == 1 and "weight" in name)
        keys = layout.stored_as(name)
        tensors |= dict(zip(keys, np.split(value, len(keys)), strict=True))
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_timm_model(folder, architecture="vit_tiny_patch16_224", classes=CLASSES, **args):
    config = {
        "architecture": architecture,
        "num_classes": classes if isinstance(classes, int) else len(classes),
        "label_names": None if isinstance(classes, int) else classes,
        "model_args": {"img_size": 16, "patch_size": 8, "embed_dim": 8, "depth": 1, "num_heads": 2} | args,
        "pretrained_cfg": {"input_size": [3, 16, 16], "crop_pct": 1.0, "mean": [0.5] * 3, "std": [0.5] * 3},
    }
    return write_model(folder, {"config.json": config})


def write_transformers_model(folder, **settings):
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = {"model_type": "vit", "image_size": 16, "patch_size": 8, "id2label": dict(enumerate(CLASSES))} | sizes
    return write_model(folder, {"config.json": config | settings, "preprocessor_config.json": {"size": 16}})


def flags(fields):
    return [f"--config.{name}={value}" for name, value in fields.items()]


def command(module, workdir, fields, *more):
    return [sys.executable, "-m", f"dptta_jax.{module}", "--config=tent", f"--workdir={workdir}", *flags(fields), *more]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run(workdir, fields, config="tent"):
    main.main([f"--config={config}", f"--workdir={workdir}", *flags(fields)])
    return results(workdir) if "://" not in str(workdir) else None


def run_sweep(workdir, fields, grid, *more):
    axes = [f"--grid.{name}={values}" for name, values in grid.items()]
    sweep.main(["--config=tent", f"--workdir={workdir}", *flags(fields), *axes, *more])
    return sorted(Path(workdir).glob("trials/*"))


def plan(fields):
    return plan_trials([updated(default_settings(), fields)], sweep=False)[0]


def results(workdir):
    return json.loads((workdir / "results.json").read_text())


def rows(workdir):
    with (workdir / "predictions.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def weights(workdir):
    tensors = load_file(workdir / "model/model.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


def assert_same_run(first, second, tolerance=0.0):
    np.testing.assert_allclose(weights(first), weights(second), rtol=0, atol=tolerance)
    for one, other in zip(rows(first), rows(second), strict=True):
        assert abs(float(one.pop("confidence")) - float(other.pop("confidence"))) <= 10 * tolerance
        assert one | {"entropy": ""} == other | {"entropy": ""}


def toy_predict(params, images):
    """A confident ten-class model with one norm. It compiles in a moment."""
    with jax.default_matmul_precision("highest"):  # a GPU's default is coarser than the tests' tolerances
        hidden = images.reshape(len(images), -1) / 255 @ params["first"]
        return 3 * (jax.nn.standardize(hidden) * params["norm"]["scale"] + params["norm"]["bias"]) @ params["last"]


def toy_params():
    rng = np.random.default_rng(0)
    first = rng.standard_normal((16 * 16 * 3, 6), np.float32)
    norm = {"scale": jnp.ones(6), "bias": jnp.zeros(6)}
    return {"first": jnp.asarray(first - first.mean(0)), "norm": norm, "last": jnp.asarray(rng.normal(0, 0.5, (6, 10)))}


TOY_PARAMS = toy_params()
TOY = Network.of(toy_predict, TOY_PARAMS, ["norm.scale", "norm.bias"])


def toy_method(name, **settings):
    if name == "eata":
        anchor = Anchor(TOY.tensors(TOY.source), TOY.tensors(np.full_like(TOY.source, 1e-4)))
        settings = {"anchor": anchor} | settings
    return METHODS[name](10, **settings)


class Driver:
    """One trial of the product's compiled step."""

    def __init__(self, method, mode, *, network=TOY, params=TOY_PARAMS, batch=8, microbatch=2, devices=2, **noise):
        self.mesh, self.params = mesh_for([1], batch, jax.devices()[:devices]), params
        self.runner = Runner(build_step(network, method, mode, Batching(batch, microbatch), **noise), self.mesh)
        self.start()

    def start(self, rate=0.01, clip=1.0, sigma=0.0, key=0, **limits):
        self.hypers = self.runner.put_hypers([Hyper(rate, clip, sigma, 0, **limits)])
        self.state = self.runner.init(np.array([[0, key]], np.uint32))
        return self

    def step(self, images, real=None):
        """Returns Δ, the logits, and which images were kept."""
        batch = put_batch(images, np.ones(len(images), bool) if real is None else real, self.mesh)
        self.state, info = self.runner.step(self.state, self.params, self.hypers, batch)
        return self.learner.last_update, *(array[0, : len(images)] for array in self.runner.get(info)[:2])

    def reset(self):
        self.state = self.runner.reset(self.state, self.runner.put(np.array([True])))

    @property
    def learner(self):
        return jax.tree.map(lambda leaf: leaf[0], self.runner.get(self.state.learner))

"""Small models and data, and ways to run the product on them."""

import csv
import dataclasses
import functools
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
from dptta_jax.adapt.runner import Runner
from dptta_jax.adapt.state import Hyper
from dptta_jax.build import build_step
from dptta_jax.classifier import Classifier
from dptta_jax.config.method import with_options
from dptta_jax.config.resolve import Setup, resolve
from dptta_jax.config.schema import Config
from dptta_jax.devices.mesh import BY_IMAGE, REPLICATED, mesh_for
from dptta_jax.devices.programs import compile_sharded, put_batch
from dptta_jax.methods.auto.gradient import coarse_to_fine
from dptta_jax.methods.eata import Anchor, fisher_anchor
from dptta_jax.methods.inputs import Anatomy
from dptta_jax.methods.records import Objective
from dptta_jax.methods.registry import METHODS, reads_facts
from dptta_jax.models.loading import load_layout
from dptta_jax.models.weights import parameter_shapes
from dptta_jax.output import Output
from dptta_jax.running.plan import plan_trials
from dptta_jax.storage.checkpoint import _orbax as orbax  # noqa: F401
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
        value = np.abs(value) + 0.5 if name.endswith("running_var") else value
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
    return plan_trials([Config().updated(fields)], sweep=False)[0]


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
        for name, limit in (("confidence", 10 * tolerance), ("source_confidence", 1e-5), ("entropy", np.inf)):
            assert name not in other or abs(float(one[name]) - float(other.pop(name))) <= limit
        assert other.items() <= one.items()  # a stored run has fewer columns


def toy_output(params, images):
    """A confident ten-class model with a stem, one norm and a head. It compiles in a moment."""
    with jax.default_matmul_precision("highest"):  # a GPU's default is coarser than the tests' tolerances
        hidden = jnp.einsum("bhwc,ochw->bo", images / 255, params["stem"])
        features = jax.nn.standardize(hidden) * params["norm"]["scale"] + params["norm"]["bias"]
        return Output(features @ params["head"]["weight"].T + params["head"]["bias"], features)


def toy_predict(params, images):
    return toy_output(params, images).logits


def toy_params():
    rng = np.random.default_rng(0)
    first = rng.standard_normal((16 * 16 * 3, 6), np.float32)
    stem = (first - first.mean(0)).reshape(16, 16, 3, 6).transpose(3, 2, 0, 1).copy()
    head = {"weight": np.float32(3 * rng.normal(0, 0.5, (6, 10)).T.copy()), "bias": np.zeros(10, np.float32)}
    return {"stem": stem, "norm": {"scale": np.ones(6, np.float32), "bias": np.zeros(6, np.float32)}, "head": head}


TOY_PARAMS, TOY_NAMES = toy_params(), "norm.scale,norm.bias"
TOY_ANATOMY = Anatomy({}, "stem", "head", (0.0,) * 3, (1.0,) * 3)
TOY_CLASSIFIER = Classifier(toy_output, TOY_PARAMS, jax.ShapeDtypeStruct((16, 16, 3), np.uint8), 10, TOY_ANATOMY)
TOY = TOY_CLASSIFIER.network(Objective(jnp.sum, tensors=TOY_NAMES))


def toy_logits(theta, image):
    return TOY.output(TOY_PARAMS, TOY.tensors(theta), image).logits


def toy_with(predict):
    return dataclasses.replace(TOY_CLASSIFIER, predict=predict)


def toy_method(name, **settings):
    method = coarse_to_fine() if reads_facts(name) else METHODS[name](10, **settings)
    if method.objective.prepare is not fisher_anchor:
        return method
    anchor = Anchor(TOY.tensors(TOY.source), TOY.tensors(np.full_like(TOY.source, 1e-4)))
    return dataclasses.replace(method, objective=dataclasses.replace(method.objective, prepare=lambda _: anchor))


def resolved(fields, classifier=TOY_CLASSIFIER, own=None):
    """For the toy model, under whatever name the config gives it."""
    return resolve(
        Config().updated({"adapts": TOY_NAMES, "data.source": "folder"} | fields), Setup(classifier, own=own)
    )


@functools.cache
def shared_driver(name, mode, **options):
    """Compiled once for all tests. Call `start` first."""
    return Driver(toy_method(name), mode, **options)


class Driver:
    """One trial of the product's compiled step."""

    def __init__(
        self, method, mode, *, classifier=TOY_CLASSIFIER, batch=8, microbatch=2, devices=2, public=None, **more
    ):
        self.mesh, self.params = mesh_for([1], batch, jax.devices()[:devices]), classifier.params
        fields = {"mode": mode, "batch_size": batch, "microbatch": microbatch}
        config = Config().updated(fields | {"adapts": None if classifier.model else TOY_NAMES} | more)
        method = with_options(method, config)
        step, self.adaptation, _ = build_step(classifier, config, method, self.mesh, self.params, public=public)
        self.runner = Runner(step, self.mesh)
        if step.split:
            inputs = (REPLICATED, REPLICATED, REPLICATED, BY_IMAGE)
            self._gather = compile_sharded(
                lambda *given: step.split.gather(*given, 0)[0], self.mesh, inputs, REPLICATED
            )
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

    def gather(self, images, real=None):
        """The un-noised vector that a private step would release."""
        hyper = jax.tree.map(lambda leaf: leaf[0], self.runner.get(self.hypers))
        batch = put_batch(images, np.ones(len(images), bool) if real is None else real, self.mesh)
        return np.float64(self._gather(self.learner, self.params, hyper, batch))

    def reset(self):
        self.state = self.runner.reset(self.state, self.runner.put(np.array([True])))

    @property
    def learner(self):
        return jax.tree.map(lambda leaf: leaf[0], self.runner.get(self.state.learner))

"""Trajectories recorded, in float64, from the paper's published code."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from dptta_jax.calibration.public import in_batches
from dptta_jax.classifier import Classifier
from dptta_jax.methods.entropies import entropy
from dptta_jax.methods.registry import METHODS
from dptta_jax.models.architectures import vit
from dptta_jax.models.layers import call_block
from dptta_jax.models.loading import load_model
from tests.helpers import REFERENCE, Driver

CASES = json.loads((REFERENCE / "cases.json").read_text())
cached_model = functools.cache(load_model)


def batches(folder):
    return np.stack([Image.open(path) for path in sorted((REFERENCE / folder).iterdir())]).reshape(-1, 8, 32, 32, 3)


def in_a_loop(parent, name, block, x):
    """The ViT's eleven equal blocks as one loop: the same sums, compiled in a third of the time."""
    if name == "blocks.11":
        return call_block(parent, name, block, x)
    if name != "blocks.0":
        return x
    blocks = [parent.get_variable("params", f"blocks.{number}") for number in range(11)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *blocks)
    return jax.lax.scan(lambda x, params: (block.apply({"params": params}, x), None), x, stacked)[0]


@pytest.mark.parametrize("name", CASES)
def test_follows_the_published_code(name, monkeypatch):
    case, expected = CASES[name], np.load(REFERENCE / f"trajectories/{name}.npz")
    model, settings = cached_model(str(REFERENCE / case["model"])), case["method_settings"]
    if name != "tent-dp":  # which adapts every norm, and runs the model just as the product does
        monkeypatch.setattr(vit, "call_block", in_a_loop)
    method, classifier = METHODS[case["method"]](model.num_classes, **settings), Classifier.of(model)
    assert sorted(classifier.network(method.objective).names) == sorted(expected["names"])
    microbatch = 1 if case["mode"] == "plain" else 2  # one at a time is the path that skips rejected images
    public = in_batches(np.concatenate(batches("public")), 8)
    options = {"microbatch": microbatch, "public": public, "adapts": expected["names"].tolist()}
    driver = Driver(method, case["mode"], classifier=classifier, **options)
    driver.start(case["learning_rate"], case.get("clip_norm", 1.0))
    for step, images in enumerate(batches("stream")):
        _, logits, _ = driver.step(images)
        np.testing.assert_array_equal(logits.argmax(-1), expected["top1"][step])
        np.testing.assert_allclose(entropy(logits), expected["entropy"][step], atol=1e-3)
        if step == 0:
            first = np.load(REFERENCE / case["model"] / "first_batch.npz")
            np.testing.assert_allclose(logits, first["logits"], atol=1e-4)
    moved = np.linalg.norm(expected["params"][-1] - driver.adaptation.network.source)
    assert np.linalg.norm(driver.learner.theta - expected["params"][-1]) < 2e-4 * moved

"""What the compiled step does and does not contain, for CPUs and for accelerators that are not here."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dptta_jax import clipped_sum
from dptta_jax.classifier import Classifier
from dptta_jax.devices.programs import put_batch
from dptta_jax.methods.registry import METHODS, reads_facts
from dptta_jax.models.loading import load_model
from tests.accelerators import checked_for_accelerators
from tests.helpers import Driver, random_images, toy_method, toy_predict, toy_with


def arguments(run, batch=8):
    return run.state, run.params, run.hypers, put_batch(random_images(batch), np.ones(batch, bool), run.mesh)


def on_vit(folder, method="tent", mode="dp", dtype="float32", **options):
    model = load_model(str(folder), dtype)
    made = toy_method(method) if reads_facts(method) else METHODS[method](4)
    return Driver(made, mode, classifier=Classifier.of(model), **options)


def compiled(run, batch=8):
    return run.runner.step.lower(*arguments(run, batch)).compile()


@pytest.mark.parametrize(
    ("method", "mode", "reductions"),
    # `clip` needs n before it clips, and SAR outside `dp` needs the whole batch's gradient before it moves.
    [
        *((name, "dp", 1) for name in METHODS),
        ("tent", "source", 0),
        ("deyo", "plain", 1),
        ("deyo", "clip", 2),
        ("sar", "plain", 2),
    ],
)
def test_lowers_for_accelerators_with_the_fewest_reductions(tiny_model, method, mode, reductions):
    run = on_vit(tiny_model, method, mode, "bfloat16", devices=4, noise="correlated")
    for text in checked_for_accelerators(run.runner.step, *arguments(run)):
        assert len(re.findall(r"stablehlo\.all_reduce", text)) == reductions
        assert "tensor<8x16x16x3xui8>" in text  # the images arrive as bytes


def test_the_check_for_accelerators_sees_a_clipped_sum_at_a_tpus_default_precision(monkeypatch):
    monkeypatch.setattr(jnp, "tensordot", lambda first, second, axes, precision: jnp.dot(first, second))
    with pytest.raises(AssertionError, match="precision"):
        checked_for_accelerators(jax.jit(lambda grads: clipped_sum(grads, 1.0).total), np.ones((4, 3), np.float32))


def test_bfloat16_is_for_the_matmuls_alone(tiny_model):
    run = on_vit(tiny_model, dtype="bfloat16")
    lines = run.runner.step.lower(*arguments(run)).as_text().splitlines()
    assert any("dot_general" in line and "bf16" in line for line in lines)
    delicate = [line for line in lines if re.search(r"stablehlo\.(exponential|rsqrt|sqrt|log|is_finite)\b", line)]
    assert delicate and not any("bf16" in line for line in delicate)
    low, high = run.step(random_images(8))[0], on_vit(tiny_model).step(random_images(8))[0]
    assert low.dtype == np.float32 and 0 < np.linalg.norm(low - high) < 0.1 * np.linalg.norm(high)


def test_the_state_is_donated():
    run = Driver(toy_method("tent"), "dp")
    theta = run.state.learner.theta
    run.step(random_images(8))
    assert theta.is_deleted()


def test_activation_memory_is_flat_in_the_batch_size(tiny_model):
    def temporaries(batch, microbatch):
        run = on_vit(tiny_model, batch=batch, microbatch=microbatch, devices=1)
        return compiled(run, batch).memory_analysis().temp_size_in_bytes

    small, large, unsplit = temporaries(16, 8), temporaries(160, 8), temporaries(160, 160)
    one_image = 16 * 16 * 3
    assert large - small < 144 * one_image and unsplit > 4 * large


@pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
def test_work_on_each_device_falls_in_proportion(tiny_model):
    flops = {
        n: compiled(on_vit(tiny_model, batch=256, microbatch=256, devices=n), 256).cost_analysis()["flops"]
        for n in (1, 2, 4, 8)
    }
    for devices, work in flops.items():
        assert work == pytest.approx(flops[1] / devices, rel=0.05)


def counted_passes(method, mode, **options):
    """How many forward and backward passes a step really runs, and how many images it keeps."""
    counts = {"forward": 0, "backward": 0}

    def note(kind, value):
        jax.debug.callback(lambda _: counts.update({kind: counts[kind] + 1}), value)
        return value

    counted = jax.custom_vjp(lambda x: note("forward", x))
    counted.defvjp(lambda x: (note("forward", x), None), lambda _, grad: (note("backward", grad),))
    classifier = toy_with(lambda p, x: counted(toy_predict(p, x)))
    kept = Driver(method, mode, classifier=classifier, devices=1, microbatch=1, **options).step(random_images(8))[2]
    jax.effects_barrier()
    return counts["forward"], counts["backward"], kept.sum()


def test_no_pass_is_wasted():
    assert counted_passes(toy_method("tent"), "dp") == (8, 8, 8)
    assert counted_passes(toy_method("sar"), "dp") == (16, 8, 8)
    _, backward, kept = counted_passes(toy_method("deyo", plpd_threshold=0.8), "clip")
    assert 0 < backward == kept < 8

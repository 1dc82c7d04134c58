"""`auto` as a whole: what it plans, and what it does to a small BatchNorm model."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dptta_jax import Adapter, Facts
from dptta_jax.devices import programs
from dptta_jax.engine import forward, gradient, queries
from dptta_jax.engine.schedule import schedule
from dptta_jax.methods.auto import auto
from dptta_jax.methods.inputs import Anatomy
from dptta_jax.methods.queries.verdicts import Check
from dptta_jax.models.loading import load_model
from dptta_jax.trees import map_named
from tests import helpers
from tests.accelerators import checked_for_accelerators
from tests.helpers import CLASSES, TOY_NAMES, TOY_PARAMS, toy_predict

RNG = np.random.default_rng(0)
LABELS = RNG.integers(0, 4, 640)
_COLOURS = np.array([[40, 0, 0], [0, 40, 0], [0, 0, 40], [-25, -25, -25]])
CLEAN = np.uint8(128 + _COLOURS[LABELS, None, None] + RNG.integers(-60, 60, (640, 8, 8, 3)))
TINTED = np.uint8(CLEAN * 0.5 + (75, 50, 50))
ONE_DEVICE = {"batch_size": 64, "noise_seed": 0}


def facts_of(images, sigma=1.08, mix=None, layers=53, online=False):
    """Of a model the size of a ResNet-50, or with no layers of a ViT."""
    widths = {f"bn{number}": 64 * 2 ** (number // 12) for number in range(layers)}
    tensors = {f"{name}.running_mean": np.zeros(width) for name, width in widths.items()}
    tensors |= {"head.weight": np.zeros((2, 512)), "head.bias": np.zeros(2), "rest": np.broadcast_to(0, 25_000_000)}
    anatomy = Anatomy(tensors, head="head", batch_norms=lambda: dict.fromkeys(widths, 1e-5))
    image = jax.ShapeDtypeStruct((224, 224, 3), np.uint8)
    return Facts(anatomy, image, images, online, sigma, 16, False, ("ok", "bad"), 2, mix)


@pytest.mark.parametrize("layers", [0, 53])
@pytest.mark.parametrize("mix", [None, (0.9, 0.1)])
@pytest.mark.parametrize("sigma", [0, 1.08, 8.45, 700])
def test_too_few_images_change_nothing_and_the_note_says_how_many_would_do(sigma, mix, layers):
    recipe = auto(2, facts := facts_of(30, sigma, mix, layers))
    needed = int(re.search(r"about ([\d,]+) images", recipe.notes[0])[1].replace(",", ""))
    enough, fewer = (auto(2, dataclasses.replace(facts, images=count)) for count in (needed, int(0.8 * needed)))
    assert not recipe.phases and not fewer.phases and enough.phases[-1].is_check


def test_no_mix_is_assumed_and_class_means_wait_for_images_and_budget():
    def names(*given):
        return auto(2, facts_of(*given, layers=0)).names

    assert names(1000) == ["gradient", "check"]
    assert names(1000, 1.08, (0.5, 0.5))[2:] == ["class mix", "class means", "class mix again", "check of the head"]
    assert "class means" not in names(1000, 1.08, (0.99, 0.01))
    assert "class means" not in names(1000, 1.08, (0.5, 0.49, 0.01)) + names(10_000, 1.08, (0.8, 0.2))
    assert names(500, 8.45, (0.5, 0.5)) == ["class mix", "check of the head"]


@pytest.mark.parametrize("layers", [0, 53])
@pytest.mark.parametrize("mix", [None, (0.9, 0.1)])
def test_collapsed_counts_ask_for_a_mix_only_if_none_is_stated(layers, mix):
    [check] = [phase.work for phase in auto(2, facts_of(10_000, 1.08, mix, layers)).phases if phase.name == "check"]
    assert ("note" in check.report(Check(False, np.ones(5), largest=(0, 0.95)))) == (mix is None)


@pytest.mark.parametrize("images", [1000, 10_000])
def test_the_statistics_of_a_large_model_cost_a_few_passes(images):
    recipe = auto(2, facts_of(images))
    rounds = schedule(recipe, 16, images // 16)
    depths = [int(name.split()[-1]) / 53 for name in recipe.names[:-1]]
    passes = sum(depth * one.length * 16 / images for depth, own in zip(depths, rounds, strict=False) for one in own)
    assert depths[-1] == pytest.approx(0.85, abs=0.02) and passes < 2.3


@pytest.mark.parametrize(("layers", "count"), [(1, 1), (2, 2), (20, 11), (53, 13), (121, 13)])
def test_the_first_layer_adapts_and_a_few_from_the_middle(layers, count):
    first, *later = (
        int(n) for name in auto(2, facts_of(1000, 0, layers=layers)).names for n in re.findall(r"\d+", name)
    )
    assert first == 1 and len(later) == count - 1 and all(0.35 * layers < n <= round(0.85 * layers) for n in later)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A ResNet of three norms, with the statistics of the clean images and a head that is fitted to them."""
    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
    files = {"config.json": {"model_type": "resnet", "id2label": dict(enumerate(CLASSES))} | sizes}
    files["preprocessor_config.json"] = {"size": 8, "crop_pct": 1.0}
    folder = helpers.write_model(tmp_path_factory.mktemp("resnet"), files)
    loaded, tensors = load_model(str(folder)), load_file(folder / "model.safetensors")
    seen, params = jax.jit(lambda *given: (loaded.norm_inputs(*given), loaded.predictor()(*given))), loaded.params

    def put(**changes):
        tensors.update({loaded.layout.stored_as(name)[0]: np.float32(value) for name, value in changes.items()})
        return map_named({name: np.float32(value) for name, value in changes.items()}.get, params)

    for name in loaded.batch_norms:
        inputs = np.reshape(seen(params, CLEAN)[0][name], (-1, 8))
        params = put(**{f"{name}.running_mean": inputs.mean(0), f"{name}.running_var": inputs.var(0)})
    features = np.c_[seen(params, CLEAN)[1].features, np.ones(len(CLEAN))]
    head = np.linalg.lstsq(features, 6 * np.eye(4)[LABELS])[0]
    put(**{"fc.weight": head[:-1].T.copy(), "fc.bias": head[-1]})
    save_file(tensors, folder / "model.safetensors")
    return folder


def run(model, folder, images, labels, **fields):
    np.savez(folder / "images.npz", images=images, labels=labels)
    given = ONE_DEVICE | {"model": model, "data.source": folder / "images.npz"} | fields
    results = helpers.run(folder / "run", given, "auto")
    return results, {phase["name"]: phase["outcome"] for phase in results["phases"]}


@pytest.fixture
def on_accelerators(monkeypatch):
    """Each program that the engine compiles from now on is checked at its first call. It lists their names."""
    checked = []

    def compile_sharded(function, *given, real=programs.compile_sharded, **options):
        program, is_new = real(function, *given, **options), [True]

        def call(*arguments):
            if is_new and is_new.pop():
                checked_for_accelerators(program, *arguments)
                checked.append(getattr(function, "__name__", ""))
            return program(*arguments)

        return call

    for module in (programs, forward, gradient, queries):
        monkeypatch.setattr(module, "compile_sharded", compile_sharded)
    return checked


def test_it_gains_under_a_shift_and_every_program_suits_an_accelerator(model, tmp_path, on_accelerators, capsys):
    results, outcomes = run(model, tmp_path, TINTED, LABELS, class_mix="ant=3,bee=2,cat=3,dog=2")
    assert results["mean_gain"] > 30 and results["mean_top1"] > 90 and results["predictions"] == "final"
    assert outcomes["BatchNorm layer 1"] == outcomes["class means"] == "kept"
    assert sum(phase["share"] for phase in results["phases"]) == pytest.approx(1, abs=1e-4)
    assert "share of the budget" in capsys.readouterr().out
    assert on_accelerators.count("summed") == 6 and {"predict", "with_head"} <= set(on_accelerators)


def test_with_nothing_stated_it_gains_too_and_a_stream_of_one_class_is_left_alone(model, tmp_path_factory):
    results, _ = run(model, tmp_path_factory.mktemp("tinted"), TINTED, LABELS)
    assert results["mean_gain"] > 20
    results, outcomes = run(model, tmp_path_factory.mktemp("ants"), CLEAN[LABELS == 0], LABELS[LABELS == 0])
    assert results["mean_gain"] == 0 and outcomes["check"] == "dropped" and "class_mix" in results["phases"][-1]["note"]


def test_an_adapter_follows_a_shift_that_comes_and_goes_and_ignores_black_frames(model, tmp_path):
    adapter = Adapter(model, "auto", **ONE_DEVICE)

    def top1(images, **options):
        return (adapter.predict(images, **options).argmax(1) == LABELS).mean()

    bright = np.uint8(CLEAN * 0.7 + 70)
    adapter(bright[:384])
    adapted = top1(bright)
    assert adapted > top1(bright, source=True) + 0.15
    adapter(0 * bright[:384])
    assert top1(bright) == adapted
    adapter(CLEAN[:384])
    assert top1(CLEAN) > top1(CLEAN, source=True) - 0.01


def test_gradient_steps_are_not_served_unchecked_and_a_restore_allows_for_old_noise(tmp_path, on_accelerators):
    own, images = {"predict": toy_predict, "params": TOY_PARAMS}, helpers.random_images(16)
    adapter = Adapter(method="auto", adapts=TOY_NAMES, epsilon=1, **own)
    adapter(images)
    session = adapter._model.session
    state, planned = session.calls.current().at.state, session._recipe.piled_up_noise(4096)
    assert state.gradient.learner.steps == 1 and not state.kept.tensors
    assert {"gather", "release"} <= set(on_accelerators)
    piled = [0.0]
    for _ in range(100):  # days of one step each, as `Session` reckons them from one restore to the next
        session._noise_before = piled[-1]
        pace = float(session._slowed(state).gradient.learner.watch.pace)
        piled.append(np.hypot(piled[-1], pace * session._recipe.piled_up_noise(1)))
    assert piled[-1] < 1.5 * planned < np.sqrt(100) * piled[1] / 3

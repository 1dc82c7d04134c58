import copy
import gc
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from dptta_jax import Adapter, Method, Objective, UserError
from dptta_jax.privacy import keys
from dptta_jax.trees import named_leaves
from tests import helpers
from tests.helpers import TOY_PARAMS, random_images, toy_predict

IMAGES = random_images(20)
STEPS = {"batch_size": 8, "learning_rate": 0.05, "clip_norm": 1.0}
OWN = {"predict": toy_predict, "params": TOY_PARAMS}


def toy(method="tent", **options):
    return Adapter(method=method, **OWN, adapts=lambda name: name.startswith("norm."), **STEPS | options)


def theta(adapter):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(adapter.params)])


def test_call_sizes_change_nothing_and_compile_nothing_new(caplog):
    whole, pieces = (toy("deyo", noise_seed=0, noise="correlated") for _ in range(2))
    expected = whole(IMAGES)
    with jax.log_compiles():
        logits = [pieces(part) for part in np.split(IMAGES, [1, 3, 3, 14, 19])]
    compiled = [
        record.getMessage().split()[1] for record in caplog.records if record.getMessage().startswith("Compiling")
    ]
    assert 1 <= compiled.count("jit(gather)") <= 2 and compiled.count("jit(release)") == 1
    np.testing.assert_allclose(np.concatenate(logits), expected, atol=1e-4)
    np.testing.assert_allclose(theta(pieces), theta(whole), atol=1e-6)
    assert pieces.pending == 4


def test_it_takes_the_same_steps_as_the_command_line(tmp_path, tiny, tree):
    source = tree / "fog/2"
    helpers.run(tmp_path / "run", tiny | {"data.source": source, "data.shuffle": False, "noise_seed": 0}, "sar")
    adapter = Adapter(tiny["model"], "sar", noise_seed=0, **STEPS)
    logits = adapter([Image.open(path) for path in sorted(source.rglob("*.png"))])
    adapter.flush()
    adapter.export(tmp_path / "adapter/model")
    assert [adapter.label_names[n] for n in logits.argmax(1)] == [
        row["prediction_name"] for row in helpers.rows(tmp_path / "run")
    ]
    np.testing.assert_allclose(helpers.weights(tmp_path / "adapter"), helpers.weights(tmp_path / "run"), atol=1e-6)
    with pytest.raises(UserError, match="source model"):
        adapter.export(tiny["model"])


def test_predict_and_an_empty_flush_leave_the_state_and_reset_restores_the_source():
    adapter = toy()
    source = theta(adapter)
    adapter.predict(IMAGES)
    adapter.flush()
    assert adapter.pending == 0 and np.array_equal(theta(adapter), source)
    adapter(IMAGES[:11])
    first = theta(adapter)
    adapter.reset()
    assert adapter.pending == 0 and np.array_equal(theta(adapter), source)
    adapter(IMAGES[:11])
    assert not np.allclose(theta(adapter), first)  # the noise is not replayed


def test_threads_lose_no_image_and_get_their_own_answers():
    adapter = toy(learning_rate=0.0)
    expected = adapter.predict(IMAGES)
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda n: adapter(IMAGES[n % 17 : n % 17 + 3]), range(100)))
    for n, logits in enumerate(answers):
        np.testing.assert_allclose(logits, expected[n % 17 : n % 17 + 3], atol=1e-4)
    assert adapter.pending == 300 % 8 and adapter.counts == {"images": 300, "repeats": 0, "steps": 300 // 8}


def test_nothing_piles_up():
    adapter, live = toy(), []
    gc.freeze()  # or each collection would walk all that earlier tests have compiled
    for _ in range(2):
        for _ in range(40):
            adapter(IMAGES[:7])
        gc.collect()
        live.append(len(jax.live_arrays()))
    assert live[1] <= live[0]


def test_a_bad_image_is_refused_without_harm(tiny_model, tmp_path):
    Image.fromarray(IMAGES[0]).save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:60])
    adapter = Adapter(tiny_model, **STEPS)
    adapter(IMAGES[:7])
    before = theta(adapter)
    refused = ["a.jpg", tmp_path, tmp_path / "cut.png"]
    named = [*((bad, f" ({bad})") for bad in refused), (Image.open(tmp_path / "cut.png"), f" ({tmp_path}/cut.png)")]
    for bad, name in [*((bad, "") for bad in (None, b"", IMAGES[0] / 255, IMAGES[0].T, IMAGES[0][:0])), *named]:
        with pytest.raises(UserError, match=re.escape(f"Image 1{name} is refused")):
            adapter([IMAGES[0], bad])
    assert adapter.pending == 7 and np.array_equal(theta(adapter), before)
    assert adapter.predict([IMAGES[0, :9, :, 0], Image.new("CMYK", (99, 30))]).shape == (2, 4)
    assert adapter.predict(IMAGES[0]).shape == (1, 4) and adapter([]).shape == (0, 4)

    Image.fromarray(IMAGES[0]).save(path := tmp_path / "whole.png")
    forms = [path, str(path), path.read_bytes(), io.BytesIO(path.read_bytes())]
    np.testing.assert_array_equal(adapter.predict(forms), adapter.predict(IMAGES[[0] * 4]))
    adapter.reset(), adapter(path), adapter(np.array([str(path)])), adapter(forms[2])
    assert adapter.counts == {"images": 2, "repeats": 1, "steps": 0}  # a path is its file's id
    np.testing.assert_array_equal(toy().predict(forms[:3]), toy().predict(IMAGES[[0] * 3]))


def test_compare_tells_a_ruined_model_from_its_source_and_learns_nothing():
    adapter, images = toy(learning_rate=1e3, noise_seed=0), random_images(40)
    labels = adapter.predict(images).argmax(1)
    assert adapter.compare(images, labels)["verdict"] == "unclear" and adapter.counts["images"] == 0
    adapter(IMAGES[:8])
    found = adapter.compare(images, [None, *labels[1:]])
    assert (found["verdict"], found["source_top1"], found["images"]) == ("worse", 100, 39)
    assert found["adapted_top1"] == pytest.approx(100 * (adapter.predict(images).argmax(1) == labels)[1:].mean())
    for bad, message in ((labels[:3], "3 labels for 40"), ([10] * 40, "0 to 9"), (["cat"] * 40, "'cat' names no")):
        with pytest.raises(UserError, match=message):
            adapter.compare(images, bad)


def test_an_own_model_sees_one_image_at_a_time_and_keeps_to_one_shape():
    seen = set()
    adapter = Adapter(
        predict=lambda params, x: seen.add(len(x)) or toy_predict(params, x),
        params=TOY_PARAMS,
        adapts=lambda n: n == "head.weight",
        **STEPS,
    )
    with pytest.raises(UserError, match="predict fails"):
        adapter(IMAGES[:, :8])
    adapter(IMAGES)
    with pytest.raises(UserError, match="one type and shape"):
        adapter(np.float32(IMAGES))
    changed = {
        name for name, leaf in named_leaves(adapter.params).items() if (leaf != named_leaves(TOY_PARAMS)[name]).any()
    }
    assert seen == {1} and changed == {"head.weight"}


@pytest.mark.parametrize(
    ("method", "options"),
    [("eata", {"mode": "plain", "fisher_data": IMAGES, "fisher_alpha": 1}), ("sar", {"noise_multiplier": 0})],
)
def test_a_restored_adapter_carries_on_without_what_was_pending(tmp_path, method, options):
    adapter = toy(method, **options)
    adapter(IMAGES[:11])
    adapter.save(tmp_path)
    restored = Adapter.restore(tmp_path, **OWN)
    assert restored.pending == 0
    restored(IMAGES[8:])
    adapter(IMAGES[11:])
    np.testing.assert_allclose(theta(restored), theta(adapter), atol=1e-6)


def test_rules_5_and_6_a_saved_adapter_has_no_noise_state_and_each_restore_has_new_noise(
    tmp_path, tiny_model, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(keys, "secret_key", lambda: np.uint32([0xABCDEF12, 0x3456789A] * 4))
        adapter = Adapter(tiny_model, noise="correlated", **STEPS)
    adapter(IMAGES[:11])
    adapter.save(tmp_path)
    saved = load_file(tmp_path / "adapter.safetensors")
    assert not saved.pop("phases.sum").any() and json.loads(saved.pop("phases.about").tobytes())["at"][3] == 0
    assert set(saved) == {f"learner.{name}" for name in ("theta", "optimizer.trace", "last_update", "steps")}
    noise, stored = (
        adapter._model.session.calls.current().at.state.gradient.noise,
        b"".join(map(Path.read_bytes, tmp_path.iterdir())),
    )
    for secret in (np.uint32([0xABCDEF12, 0x3456789A]), np.ravel(noise.key), np.ravel(noise.buffers)):
        assert secret.all() and not any(
            form in stored for word in secret for form in (word.tobytes(), str(word).encode())
        )
    first, second = Adapter.restore(tmp_path), Adapter.restore(tmp_path)
    assert np.array_equal(theta(first), theta(adapter)) and first.privacy == adapter.privacy
    assert not first._model.session.calls.current().at.state.gradient.noise.buffers.any()
    first(IMAGES[:8]), second(IMAGES[:8])
    assert not np.allclose(theta(first), theta(second))
    with pytest.raises(TypeError, match="same noise"):
        copy.deepcopy(adapter)


def test_a_users_own_method_is_recorded_under_its_own_name():
    def gini(logits):
        return 1 - (jax.nn.softmax(logits) ** 2).sum()

    methods = (Method(Objective(gini)), Method(Objective(gini), name="mine"), Method(Objective(gini), name="tent"))
    assert [toy(method).config["method"]["name"] for method in methods] == ["gini", "mine", "custom_tent"]


@pytest.mark.parametrize("adapts", ["head", lambda name: name.startswith("head.")])
def test_a_checkpoints_tensors_adapt_by_name_and_after_a_restore(tmp_path, tiny_model, adapts):
    Adapter(tiny_model, adapts=adapts, **STEPS).save(tmp_path)
    adapter, source = Adapter.restore(tmp_path), load_file(tiny_model / "model.safetensors")
    adapter(IMAGES[:8])
    changed = {name for name, leaf in named_leaves(adapter.params).items() if (leaf != source[name]).any()}
    assert changed == {"head.weight", "head.bias"}


def test_restore_refuses_what_it_cannot_trust(tmp_path):
    method = Method(Objective(lambda logits: -logits.max()))
    toy(method).save(tmp_path)
    for given, message in (
        (OWN, "method="),
        ({"method": method}, "predict="),
        (OWN | {"method": method, "params": TOY_PARAMS | {"stem": 1.0}}, "weights"),
    ):
        with pytest.raises(UserError, match=message):
            Adapter.restore(tmp_path, **given)
    with pytest.raises(UserError, match="no saved Adapter"):
        Adapter.restore(tmp_path / "nothing")
    assert Adapter.restore(tmp_path, method=method, **OWN)(IMAGES[:1]).shape == (1, 10)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Adapter("demo", epsilon=0), "epsilon must"),
        (lambda: Adapter("demo", epsilom=1), "Did you mean epsilon"),
        (lambda: Adapter("demo", predict=toy_predict), "either model="),
        (lambda: Adapter("demo", Method(Objective(lambda logits: logits))), "scalar"),
        (lambda: toy(learning_rate=None), "no presets"),
        (lambda: toy("eata"), "public_data"),
        (lambda: Adapter(**OWN, adapts=lambda name: False, **STEPS), "norm.bias"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(UserError, match=message):
        make()

"""Weights with no config.json, keys as wrappers leave them, and the preprocessing that a user gives."""

import collections
import json
import pickle
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dptta_jax import Adapter, UserError, main
from dptta_jax.config.schema import Config
from dptta_jax.models.bare import bare_config
from dptta_jax.models.export import export_model
from dptta_jax.models.loading import load_layout, load_model
from dptta_jax.models.torch_files import Contents, Tensor
from dptta_jax.storage.exports import earlier_stages
from dptta_jax.trees import named_leaves
from tests import helpers
from tests.models.variants import VARIANTS, Variant, timm_vit, transformers_vit

NAME = "mobilenet_v3_small"


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    folder = VARIANTS["torchvision mobilenet"].write(tmp_path_factory.mktemp("state"))
    return load_file(f"{folder}/model.safetensors") | {"features.0.1.num_batches_tracked": np.array(7)}


def saved(path, tensors):
    save_file(tensors, path)
    return str(path)


def renamed(tensors, old, new):
    return {new + key.removeprefix(old) if key.startswith(old) else key: value for key, value in tensors.items()}


def torch_save(path, tensors, monkeypatch):
    """Float32 tensors, in PyTorch's zip format."""
    torch = types.ModuleType("torch")
    for name in ("FloatStorage", "_rebuild_tensor_v2"):
        setattr(torch, name, type(name, (), {"__module__": "torch"}))
    monkeypatch.setitem(sys.modules, "torch", torch)

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", torch.FloatStorage, value.name, "cpu", 0) if isinstance(value, Path) else None

        def reducer_override(self, value):
            if not isinstance(value, np.ndarray):
                return NotImplemented
            return torch._rebuild_tensor_v2, (Path(str(id(value))), 0, value.shape, [s // 4 for s in value.strides])

    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("a/data.pkl", "w") as file:
            Pickler(file).dump(collections.OrderedDict(tensors))
        for tensor in tensors.values():
            archive.writestr(f"a/data/{id(tensor)}", tensor.tobytes())
    monkeypatch.delitem(sys.modules, "torch")


def load(name, **fields):
    return load_model(str(name), *Config().updated(fields).model_options)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: renamed(state, "", "module."),
        lambda state: renamed(state, "", "model._orig_mod.") | {"criterion.weight": np.ones(3, np.float32)},
        lambda state: renamed(state, "", "net.") | renamed(state, "", "net_ema."),
        lambda state: renamed(state, "classifier.3.", "classifier.3.1."),
    ],
    ids=["DataParallel", "Lightning and compile", "an averaged copy", "dropout in the head"],
)
def test_an_export_has_the_keys_that_came_and_opens_as_it_ran(tmp_path, state, change):
    before = change(state)
    model = load(saved(tmp_path / "best.safetensors", before), architecture=NAME, **{"input.mean": 0.25})
    np.testing.assert_array_equal(model.params["classifier"]["weight"], state["classifier.3.weight"])
    export_model(model, {"classifier.bias": np.ones(3, np.float32)}, None, tmp_path / "out")

    after = load_file(tmp_path / "out/model.safetensors")
    assert {key: tensor.shape for key, tensor in after.items()} == {key: tensor.shape for key, tensor in before.items()}
    (changed,) = [key for key in after if after[key].tobytes() != before[key].tobytes()]
    assert "classifier.3" in changed and "ema" not in changed
    again, statement = load(tmp_path / "out"), json.loads((tmp_path / "out/privacy.json").read_text())
    assert (again.layout.inputs, again.layout.spec) == (model.layout.inputs, model.layout.spec)
    assert (statement["source_sha256"], statement["weights_sha256"]) == (model.sha256, again.sha256)
    assert statement["files"] == sorted(path.name for path in (tmp_path / "out").iterdir())


def test_an_exported_file_that_is_named_brings_its_config_and_history(tmp_path, state):
    model = load(saved(tmp_path / "best.safetensors", state), architecture=NAME, **{"input.resize": "squash"})
    stage = {"mode": "plain", "method": "tent", "privacy": None}
    export_model(model, {}, None, tmp_path / "out", history={"stages": [stage]})
    (tmp_path / "latest.safetensors").symlink_to(tmp_path / "out/model.safetensors")
    for name in ("out/model.safetensors", "latest.safetensors"):
        again = load(tmp_path / name, architecture=NAME)
        assert again.layout.inputs == model.layout.inputs
        assert earlier_stages(str(tmp_path / name), again.sha256) == (stage | {"weights_sha256": again.sha256},)
    with pytest.raises(UserError, match=f"says {NAME}"):
        load(tmp_path / "out", architecture="resnet18")


def test_the_shapes_give_the_classes_the_channels_and_the_head(tmp_path, state):
    tensors = {key: tensor for key, tensor in state.items() if not key.startswith("classifier")}
    tensors |= {"classifier.0.weight": np.ones((7, 576), np.float32), "classifier.0.bias": np.ones(7, np.float32)}
    tensors["features.0.0.weight"] = np.ones((16, 1, 3, 3), np.float32)
    model = load(saved(tmp_path / "a.safetensors", tensors), architecture=NAME.upper())
    assert (model.num_classes, model.layout.inputs.shape) == (7, (224, 224, 1))


@pytest.mark.parametrize(("library", "first"), [("timm", "conv_stem.weight"), ("torchvision", "features.0.0.weight")])
def test_a_name_that_both_libraries_have_is_settled_by_the_keys(library, first):
    contents = Contents({first: Tensor(Path(), (32, 3, 3, 3), None)})
    assert bare_config("a.pt", "efficientnet_b0", contents)["library"] == library


def test_a_bare_vit_has_the_size_of_its_positions():
    contents = Contents({"pos_embed": Tensor(Path(), (1, 577, 192), None)})
    assert bare_config("a.pt", "vit_tiny_patch16_224", contents)["pretrained_cfg"]["input_size"] == [3, 384, 384]


@pytest.mark.parametrize(
    ("change", "architecture", "message"),
    [
        (lambda state: state, None, "architecture=resnet18"),
        (lambda state: state, "mobilenet_v3_smal", f"Did you mean {NAME}"),
        (lambda state: state, "vgg16", "not supported"),
        (lambda state: state | {"classifier.5.weight": np.ones((2, 3))}, NAME, "unknown: classifier.5.weight"),
        (
            lambda state: renamed(state, "classifier.3", "classifier.2") | {"classifier.4.weight": np.ones(3)},
            NAME,
            "not one linear",
        ),
        (lambda state: renamed(state, "", "body.") | {"top.weight": np.ones((2, 3))}, NAME, "outside the network body"),
        (lambda state: renamed(state, "", "a.") | renamed(state, "", "b."), NAME, "several networks: a., b."),
    ],
)
def test_a_file_that_is_not_the_named_network_is_refused(tmp_path, state, change, architecture, message):
    with pytest.raises(UserError, match=message):
        load(saved(tmp_path / "a.safetensors", change(state)), architecture=architecture)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_folders_pickled_weights_are_exported_as_safetensors(tmp_path, monkeypatch, sharded):
    expected = load(Variant(transformers_vit(num_hidden_layers=1)).write(tmp_path))
    tensors = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    homes = {key: f"pytorch_model-{1 + ('bias' in key)}.bin" if sharded else "pytorch_model.bin" for key in tensors}
    for name in set(homes.values()):
        torch_save(tmp_path / name, {key: tensors[key] for key in homes if homes[key] == name}, monkeypatch)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    export_model(load(tmp_path), {}, None, tmp_path / "out")
    again = load(tmp_path / "out")
    np.testing.assert_equal(named_leaves(again.params), named_leaves(expected.params))
    assert [path.name for path in again.shards.paths] == (
        ["model-1.safetensors", "model-2.safetensors"] if sharded else ["model.safetensors"]
    )


@pytest.mark.parametrize("name", ["resnet", "transformers resnet"])
@pytest.mark.parametrize(
    ("fields", "before", "size", "squash"),
    [
        ({"input.resize": 53, "image_size": 47}, (53, 53), (47, 47), False),
        ({"input.resize": "squash", "image_size": 40}, (40, 40), (40, 40), True),
        ({"input.resize": "40 x 56"}, (40, 56), (40, 56), True),
        ({"input.resize": (64, 64), "image_size": 48}, (64, 64), (48, 48), True),
        ({"input.resize": "0.5, crop", "image_size": 40}, (80, 80), (40, 40), False),
    ],
)
def test_the_given_preprocessing_is_used_and_exported(tmp_path, name, fields, before, size, squash):
    fields = fields | {"input.mean": "[0.1, 0.2, 0.3]", "input.std": np.float32(0.5)}
    model = load(VARIANTS[name].write(tmp_path), **fields)
    inputs = model.layout.inputs
    assert (inputs.size_before_crop, inputs.shape[:2], inputs.squash) == (before, size, squash)
    assert (inputs.mean, inputs.std) == ((0.1, 0.2, 0.3), (0.5,) * 3)
    export_model(model, {}, None, tmp_path / "out")
    assert load_layout(str(tmp_path / "out")).inputs == inputs


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input.mean": "123.7,116.3,103.5"}, "input.mean must be .* from 0 to 1"),
        ({"input.mean": "0.5,0.5"}, "input.mean must be"),
        ({"input.std": 0}, "input.std must be .* above 0"),
        ({"input.resize": "big"}, "input.resize must be"),
        ({"input.resize": "16,32,48"}, "input.resize must be"),
        ({"input.resize": 8}, "less than the 16 × 16 .* image_size"),
        ({"input.resize": "20x20"}, "multiple of 8"),
        ({"input.resize": "24x32", "image_size": 16}, "does not suit a crop"),
    ],
)
def test_unusable_preprocessing_is_refused(tmp_path, fields, message):
    with pytest.raises(UserError, match=message):
        load(Variant(timm_vit()).write_settings(tmp_path), **fields)


def test_the_command_says_how_a_bare_files_images_are_prepared(tmp_path, state, capsys):
    fields = {"model": saved(tmp_path / "best.pt", state), "architecture": NAME, "mode": "source", "input.std": 0.5}
    fields["data.source"] = helpers.write_class_folders(tmp_path / "images", 3, classes="012")
    main.main(["--config=tent", "--dry_run", *helpers.flags(fields)])
    steps = "shorter side to 256 (bilinear), centre crop 224 × 224, mean 0.485/0.456/0.406, std 0.5"
    assert f"Input    {steps} (input.std, over the usual for torchvision's {NAME})" in " ".join(
        capsys.readouterr().out.split()
    ).replace("Input ", "Input    ")


def test_an_adapter_takes_the_preprocessing_and_keeps_it(tmp_path, tiny_model):
    adapter = Adapter(tiny_model / "model.safetensors", mode="source", input_mean=[0.25] * 3, input_resize="20,nearest")
    adapter.save(tmp_path / "saved")
    Adapter.restore(tmp_path / "saved").export(tmp_path / "out")
    inputs = load(tmp_path / "out").layout.inputs
    assert (inputs.mean, inputs.size_before_crop, inputs.interpolation) == ((0.25,) * 3, (20, 20), "nearest")


@pytest.mark.parametrize("variant", ["transformers vit", "torchvision mobilenet"])
def test_an_adapters_export_has_the_class_names_that_were_given(tmp_path, variant):
    folder = VARIANTS[variant].write(tmp_path / "source")
    names = [f"é{number}" for number in range(load(folder).num_classes)]
    Adapter(folder, mode="source", class_names=",".join(names)).export(tmp_path / "out")
    assert load(tmp_path / "out").layout.label_names == tuple(names)


def test_a_runs_export_has_the_class_names_that_its_folders_gave(tmp_path, tiny):
    fields = {"model": helpers.write_timm_model(tmp_path / "source", classes=4), "data.class_names": "sorted"}
    helpers.run(tmp_path / "run", tiny | fields | {"data.source": helpers.write_class_folders(tmp_path / "images", 4)})
    assert load(tmp_path / "run/model").layout.label_names == tuple(sorted(helpers.CLASSES))

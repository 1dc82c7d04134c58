import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dptta_jax import UserError
from dptta_jax.methods.records import all_norms
from dptta_jax.models.export import export_model
from dptta_jax.models.loading import load_model
from dptta_jax.trees import named_leaves
from tests.models.variants import VARIANTS, Variant, timm_vit

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SMALL = Variant(timm_vit(depth=1, preprocessing={"tag": "my_tag"}))


def stored(folder):
    return {key: tensor for path in Path(folder).glob("*.safetensors") for key, tensor in load_file(path).items()}


def edit(folder, **changes):
    tensors = stored(folder) | changes
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, folder / WEIGHTS)


def shard(folder):
    tensors = stored(folder)
    homes = {key: f"part-{number % 2}.safetensors" for number, key in enumerate(sorted(tensors))}
    for file in set(homes.values()):
        save_file({key: tensors[key] for key in homes if homes[key] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}))
    (folder / WEIGHTS).unlink()
    return folder


def assert_same_parameters(one, other):
    np.testing.assert_equal(named_leaves(one.params), named_leaves(other.params))


def test_a_model_knows_where_it_came_from(tmp_path):
    model = load_model(SMALL.write(tmp_path))
    assert (model.folder, model.tag) == (tmp_path, "my_tag")
    assert model.sha256 == hashlib.sha256((tmp_path / WEIGHTS).read_bytes()).hexdigest()


@pytest.mark.parametrize(
    "name", ["vit", "vit resized", "deit distilled", "resnet", "transformers vit resized", "transformers dinov2 gated"]
)
def test_an_export_changes_the_adapted_tensors_and_nothing_else(tmp_path, name):
    size = VARIANTS[name].image_size
    model = load_model(VARIANTS[name].write(tmp_path / "in"), "bfloat16", size)
    leaves = named_leaves(model.params)
    names = [model.norm_names(all_norms)[0], model.stem, f"{model.head}.weight", f"{model.head}.bias"]
    adapted = {key: leaves[key] * np.float32(1.00001) for key in names}
    export_model(model, adapted, {"epsilon": 1}, tmp_path / "out", history=[])

    before, after = stored(tmp_path / "in"), stored(tmp_path / "out")
    changed = {key for key in after if after[key].tobytes() != before[key].tobytes()}
    expected = {key for each in [*names, *["pos_embed"] * ("resized" in name)] for key in model.layout.stored_as(each)}
    assert set(after) == set(before) and changed == expected
    again = load_model(str(tmp_path / "out"), "bfloat16")
    assert again.layout.inputs == model.layout.inputs
    np.testing.assert_equal(named_leaves(again.params), leaves | adapted)
    statement = json.loads((tmp_path / "out/privacy.json").read_text())
    assert (statement["privacy"], statement["history"], statement["source_sha256"]) == (
        {"epsilon": 1},
        [],
        model.sha256,
    )


def test_shards_are_read_and_written_and_all_are_hashed(tmp_path):
    whole = load_model(VARIANTS["transformers vit"].write(tmp_path / "in"))
    model = load_model(str(shard(tmp_path / "in")))
    assert_same_parameters(model, whole)
    export_model(model, {"head.bias": np.ones(3, np.float32)}, None, tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").glob("*.safetensors")} == {
        "part-0.safetensors",
        "part-1.safetensors",
    }
    assert load_model(str(tmp_path / "out")).params["head"]["bias"].tolist() == [1, 1, 1]
    with (tmp_path / "in/part-1.safetensors").open("ab") as file:
        file.write(b" ")
    with pytest.raises(UserError, match="changed after loading"):
        export_model(model, {}, None, tmp_path / "out")


def test_an_export_refuses_a_tensor_that_the_model_lacks(tmp_path):
    with pytest.raises(ValueError, match=r"head\.wieght"):
        export_model(load_model(SMALL.write(tmp_path)), {"head.wieght": np.ones((3, 8))}, None, tmp_path / "out")


def test_transformers_prefix_on_a_timm_models_tensors_is_kept(tmp_path):
    plain = load_model(SMALL.write(tmp_path))
    save_file({f"timm_model.{key}": tensor for key, tensor in stored(tmp_path).items()}, tmp_path / WEIGHTS)
    model = load_model(str(tmp_path))
    assert_same_parameters(model, plain)
    export_model(model, {"head.bias": np.ones(3, np.float32)}, None, tmp_path / "out")
    assert stored(tmp_path / "out")["timm_model.head.bias"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit(f, dist_token=np.ones(1)), "unknown: dist_token"),
        (lambda f: edit(f, **{"head.bias": None}), "missing: head.bias"),
        (lambda f: edit(f, **{"head.weight": None, "head.bias": None}), "no classification head"),
        (lambda f: edit(f, **{"norm.bias": np.zeros(9)}), "norm.bias .* shape"),
        (lambda f: edit(f, **{"norm.bias": np.full(8, np.nan)}), "not finite"),
        (lambda f: edit(f, **{"norm.bias": np.zeros(8, np.int8)}), "quantised"),
        (lambda f: edit(Path(VARIANTS["resnet"].write(f)), **{"bn1.running_var": -np.ones(64)}), "negative variance"),
        (lambda f: (f / WEIGHTS).write_text("version https://git-lfs"), "download the checkpoint again"),
        (lambda f: (f / WEIGHTS).unlink(), "has no model.safetensors"),
        (lambda f: (shard(f) / "part-1.safetensors").unlink(), "lacks its shard part-1"),
        (lambda f: (shard(f) / INDEX).write_text('{"weight_map": {"a": "../b.safetensors"}}'), "files beside it"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "Cannot read"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(tmp_path, damage, message):
    damage(Path(SMALL.write(tmp_path)))
    with pytest.raises(UserError, match=message):
        load_model(str(tmp_path))


def test_a_model_that_cannot_be_found_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for name, message in (("nobody/nothing", "Cannot get the model"), ("/no/such", "no model folder")):
        with pytest.raises(UserError, match=message):
            load_model(name)

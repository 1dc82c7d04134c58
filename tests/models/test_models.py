import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from dptta_jax import UserError
from dptta_jax.adapt.network import Network
from dptta_jax.methods.entropies import entropy
from dptta_jax.models import attention
from dptta_jax.models.export import export_model
from dptta_jax.models.loading import load_layout, load_model
from tests.helpers import REFERENCE, random_images, write_timm_model, write_transformers_model
from tests.models.variants import EXPECTED, VARIANTS


def logits_of(model, images):
    return jax.jit(model.predictor())(model.params, images).logits


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize("name", ["vit", "convnext"])
def test_per_image_gradients_match_timm(name):
    model, expected = load_model(str(REFERENCE / name)), np.load(REFERENCE / name / "first_batch.npz")
    images = np.stack([Image.open(path) for path in sorted((REFERENCE / "stream").iterdir())[:8]])
    network = Network.of(model.predictor(), model.params, expected["names"].tolist())
    gradient = jax.grad(
        lambda theta, image: entropy(network.output(model.params, network.tensors(theta), image).logits)
    )
    grads = jax.jit(jax.vmap(gradient, (None, 0)))(network.source, images)
    assert np.linalg.norm(grads - expected["entropy_grads"]) < 1e-4 * np.linalg.norm(grads)


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_give_the_logits_that_timm_and_transformers_gave(tmp_path, name):
    write, size = VARIANTS[name]
    model = load_model(str(write(tmp_path)), image_size=size)
    np.testing.assert_allclose(logits_of(model, random_images(2, size=size or 16)), np.load(EXPECTED)[name], atol=1e-4)


@pytest.mark.parametrize("name", ["transformers", "half precision", "resized", "transformers resized"])
def test_an_export_changes_the_adapted_tensors_and_nothing_else(tmp_path, name):
    write, size = VARIANTS[name]
    model = load_model(str(write(tmp_path / "in")), "bfloat16", size)
    adapted = {"blocks.0.norm1.weight": np.full(8, 1.00001, np.float32)}
    export_model(model, adapted, {"epsilon": 1}, tmp_path / "out")
    before, after = (load_file(tmp_path / folder / "model.safetensors") for folder in ("in", "out"))
    changed = {
        key for key in after if after[key].dtype != before[key].dtype or after[key].tobytes() != before[key].tobytes()
    }
    expected = {model.layout.stored_as(name)[0] for name in [*adapted, *["pos_embed"] * bool(size)]}
    assert set(after) == set(before) and changed == expected
    again = load_model(str(tmp_path / "out"), "bfloat16")
    assert again.layout.inputs == model.layout.inputs
    np.testing.assert_array_equal(again.params["pos_embed"], model.params["pos_embed"])
    np.testing.assert_array_equal(again.params["blocks.0"]["norm1"]["weight"], adapted["blocks.0.norm1.weight"])
    assert json.loads((tmp_path / "out/privacy.json").read_text())["privacy"] == {"epsilon": 1}


def test_settings_come_from_the_checkpoint(tmp_path):
    folder = write_transformers_model(tmp_path)
    settings = {"size": {"shortest_edge": 20}, "do_center_crop": True, "crop_size": 16, "resample": 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | {"image_mean": [0.1, 0.2, 0.3]}))
    layout = load_layout(str(folder))
    assert (layout.spec.eps, layout.label_names[1]) == (1e-12, "bee")
    inputs = layout.inputs
    assert (inputs.mean, inputs.size_before_crop, inputs.interpolation, inputs.squash) == (
        (0.1, 0.2, 0.3),
        (20, 20),
        "bicubic",
        False,
    )


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("vit_base_patch16_224", (768, 12, 12, 16)),
        ("vit_large_patch32_384", (1024, 24, 16, 32)),
        ("deit3_small_patch16_224", (384, 12, 6, 16)),
    ],
)
def test_sizes_follow_the_architectures_name(tmp_path, architecture, expected):
    edit_config(write_timm_model(tmp_path), architecture=architecture, model_args={"img_size": 32})
    spec = load_layout(str(tmp_path)).spec
    assert (spec.width, spec.depth, spec.heads, spec.patch_size) == expected


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_tensors(f, lambda t: t | {"dist_token": t["cls_token"].copy()}), "unknown: dist_token"),
        (lambda f: edit_tensors(f, lambda t: {k: v for k, v in t.items() if k != "head.bias"}), "missing: head.bias"),
        (lambda f: edit_tensors(f, lambda t: t | {"norm.bias": np.zeros(9, np.float32)}), "norm.bias .* shape"),
        (lambda f: edit_tensors(f, lambda t: t | {"norm.bias": t["norm.bias"] * jnp.nan}), "not finite"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "download the checkpoint again"),
        (lambda f: (f / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "Cannot read"),
        (lambda f: edit_config(f, pretrained_cfg={}), "input_size is missing"),
        (lambda f: edit_config(f, architecture="efficientnet_b0"), "efficientnet_b0.* not supported"),
        (lambda f: edit_config(f, architecture="vit_base_patch16_clip_224"), "not supported"),
        (lambda f: edit_config(f, model_args={"qk_norm": True}), "qk_norm"),
        (lambda f: edit_config(f, num_classes=0), "no classification head"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(tmp_path, damage, message):
    damage(write_timm_model(tmp_path))
    with pytest.raises(UserError, match=message):
        load_model(str(tmp_path))


def test_a_model_that_cannot_be_found_is_refused(tiny_model):
    for name, message in (("nobody/nothing", "Cannot get the model"), ("/no/such", "no model folder")):
        with pytest.raises(UserError, match=message):
            load_model(name)
    with pytest.raises(UserError, match="multiple of 8"):
        load_model(str(tiny_model), image_size=20)


def test_fused_attention_is_used_only_where_it_gives_the_right_gradients(tmp_path, monkeypatch):
    folder, images = str(write_timm_model(tmp_path, depth=2)), random_images(2)
    expected = logits_of(load_model(folder, "bfloat16"), images)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert load_model(folder, "bfloat16").layout.spec.fused_attention == (jax.devices()[0].platform == "gpu")
    without_cudnn = functools.partial(attention.attend_fused, implementation="xla")
    monkeypatch.setattr(attention, "attend_fused", lambda query, key, value: value)
    assert not load_model(folder, "bfloat16").layout.spec.fused_attention
    monkeypatch.setattr(attention, "attend_fused", without_cudnn)
    fused = load_model(folder, "bfloat16")
    assert fused.layout.spec.fused_attention
    np.testing.assert_allclose(logits_of(fused, images), expected, atol=0.02)


@pytest.mark.parametrize("tokens", [4, 5])
def test_fused_attention_ignores_the_token_that_it_adds(tokens):
    inputs = jax.random.normal(jax.random.key(0), (3, 2, tokens, 2, 8))
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(attention.attend_fused(*inputs, "xla"), attention.attend(*inputs), atol=1e-5)

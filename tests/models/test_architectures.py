import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from dptta_jax.methods.entropies import entropy
from dptta_jax.methods.records import all_norms, early_norms
from dptta_jax.models import attention
from dptta_jax.models.convolutions import convolve, convolve_on_cpu
from dptta_jax.models.kernels import matmul
from dptta_jax.models.loading import load_layout, load_model
from dptta_jax.trees import map_named, named_leaves
from tests.models.variants import EXPECTED, REFERENCE, VARIANTS, Variant, jit, output_of, timm_config


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_pytorchs_logits_and_names_its_parts(tmp_path, name):
    model = load_model(VARIANTS[name].write(tmp_path), image_size=VARIANTS[name].image_size)
    output, leaves = output_of(model), named_leaves(model.params)
    np.testing.assert_allclose(output.logits, np.load(EXPECTED)[name], atol=1e-4)
    assert output.logits.shape[1] == model.num_classes

    from_features = np.asarray(output.features) @ leaves[f"{model.head}.weight"].T + leaves[f"{model.head}.bias"]
    np.testing.assert_allclose(np.asarray(output.logits)[:, -from_features.shape[1] :], from_features, atol=1e-5)
    assert leaves[model.stem].ndim == 4 and leaves[model.stem].shape[1] == model.layout.inputs.shape[2]

    scales = [key for key, leaf in leaves.items() if key.endswith("weight") and leaf.ndim == 1 and "grn" not in key]
    assert [key for key in model.norm_names(lambda depth: 0 <= depth <= 1) if key.endswith("weight")] == scales
    assert set(leaves) - set(model.trainable) == {key for key in leaves if "running_" in key}
    inputs = jax.eval_shape(model.norm_inputs, model.params, np.zeros((2, *model.layout.inputs.shape), np.uint8))
    assert {f"{layer}.weight": x.shape[-1:] for layer, x in inputs.items()} == {k: leaves[k].shape for k in scales}
    assert {f"{layer}.running_var" for layer in model.batch_norms} == {key for key in leaves if "running_var" in key}


def test_a_norms_input_depends_on_the_norms_before_it_alone(tmp_path):
    model = load_model(VARIANTS["resnet"].write(tmp_path))
    order = list(model.batch_norms)
    assert order[:5] == ["bn1", "layer1.0.bn1", "layer1.0.bn2", "layer1.0.downsample.1", "layer2.0.bn1"]
    assert set(model.batch_norms.values()) == {1e-5}
    read, images = jit(model.norm_inputs), np.full((1, 36, 36, 3), 200, np.uint8)
    moved = map_named(lambda name, leaf: leaf - (name == "layer1.0.bn2.running_mean"), model.params)
    before, after = read(model.params, images), read(moved, images)
    assert [name for name in order if (before[name] == after[name]).all()] == order[:4]


@pytest.mark.parametrize("name", ["vit", "convnext"])
def test_per_image_gradients_match_timm(name):
    model, expected = load_model(str(REFERENCE / name)), np.load(REFERENCE / name / "first_batch.npz")
    images = np.stack([Image.open(path) for path in sorted((REFERENCE / "stream").iterdir())[:8]])

    def loss(norms, params, image):
        return entropy(model.predictor()(map_named(norms.get, params), image[None]).logits[0])

    norms = {key: named_leaves(model.params)[key] for key in model.norm_names(all_norms)}
    grads = jit(jax.vmap(jax.grad(loss), (None, None, 0)))(norms, model.params, images)
    grads = np.concatenate([grads[key] for key in expected["names"]], axis=1)
    assert np.linalg.norm(grads - expected["entropy_grads"]) < 1e-4 * np.linalg.norm(grads)


def test_norms_keep_the_order_that_saved_states_have():
    names = load_model(str(REFERENCE / "vit")).norm_names(all_norms)
    assert names[:3] == ["blocks.0.norm1.weight", "blocks.0.norm1.bias", "blocks.0.norm2.weight"]
    assert names[8::4] == [f"blocks.{block}.norm1.weight" for block in (10, 11, *range(2, 10))] + ["norm.weight"]


@pytest.mark.parametrize(
    ("architecture", "last_early", "first_late"),
    [
        ("vit_base_patch16_224", "blocks.8.norm2", "blocks.9.norm1"),
        ("resnet50_gn", "layer3.5.bn3", "layer4.0.downsample.1"),
        ("swin_tiny_patch4_window7_224", "layers.2.blocks.4.norm2", "layers.2.blocks.5.norm1"),
    ],
)
def test_early_norms_end_where_the_last_quarter_starts(tmp_path, architecture, last_early, first_late):
    spec = load_layout(Variant(timm_config(architecture, (224, 224))).write_settings(tmp_path)).spec
    assert early_norms(spec.norm_depth(last_early)) and not early_norms(spec.norm_depth(first_late))


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("vit_large_patch32_384", {"width": 1024, "depth": 24, "heads": 16, "patch_size": 32}),
        ("deit3_small_patch16_224", {"width": 384, "depth": 12, "heads": 6, "layer_scale": True}),
        ("swin_base_patch4_window12_384", {"width": 128, "heads": (4, 8, 16, 32), "windows": ((12, 12),) * 4}),
        ("convnext_xxlarge", {"depths": (3, 4, 30, 3), "widths": (384, 768, 1536, 3072), "eps": 1e-5}),
        ("wide_resnet101_2", {"depths": (3, 4, 23, 3), "inner_widths": (128, 256, 512, 1024)}),
    ],
)
def test_sizes_follow_the_architectures_name(tmp_path, architecture, expected):
    spec = load_layout(Variant(timm_config(architecture, (384, 384))).write_settings(tmp_path)).spec
    assert expected.items() <= dataclasses.asdict(spec).items()


def test_batchnorm_lets_no_image_affect_another_and_computes_in_bfloat16(tmp_path):
    model = load_model(VARIANTS["transformers resnet"].write(tmp_path), "bfloat16")
    predict, images = jit(model.predictor([2, 0])), np.zeros((2, 32, 32, 3), np.uint8)
    before = np.asarray(predict(model.params, images).logits)
    images[1] = 255
    after = np.asarray(predict(model.params, images).logits)
    assert after.shape == (2, 2) and after.dtype == np.float32
    assert (before[0] == after[0]).all() and (before[1] != after[1]).all()


@pytest.mark.parametrize(
    ("size", "stride", "groups", "padding", "features"),
    [
        (3, 1, 1, (1, 1), 4),
        (3, 2, 1, (0, 1), 4),
        (3, 2, 1, (1, 1), 128),
        (5, 1, 2, (2, 2), 4),
        (3, 1, 4, (1, 1), 4),
        (3, 2, 4, (1, 1), 4),
        (5, 2, 4, (1, 2), 4),
        (5, 2, 4, (2, 2), 4),
    ],
)
def test_a_cpus_convolution_and_its_gradients_are_an_accelerators(size, stride, groups, padding, features):
    rng = np.random.default_rng(0)
    x, weight = rng.random((2, 9, 6, 4), np.float32), rng.random((features, 4 // groups, size, size), np.float32)

    def with_gradients(kernel, x, weight):
        y, backward = jax.vjp(lambda x, weight: kernel(x, weight, stride, (padding, padding)), x, weight)
        return y, *backward(y)

    ours, xlas = jit(lambda *given: [with_gradients(k, *given) for k in (convolve_on_cpu, convolve)])(x, weight)
    for mine, theirs in zip(ours, xlas, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-5)


@pytest.mark.parametrize("axes", [(0, None), (0, 0), (None, 0)])
def test_a_bfloat16_matmul_has_float32s_gradients_under_vmap(axes):
    both = np.random.default_rng(0).random((2, 3, 5, 4), np.float32)
    x, weight = (each if axis == 0 else each[0] for each, axis in zip(both, axes, strict=True))

    gradients = jit(jax.vmap(jax.grad(lambda *given: jnp.square(matmul(*given)).sum(), (0, 1)), axes))
    rounded = gradients(x, weight.astype(jnp.bfloat16))
    np.testing.assert_allclose(np.asarray(rounded, np.float32), gradients(x, weight), rtol=0.02)


@pytest.mark.parametrize("images", [1, 3])  # few rows in all, and more
def test_a_large_weight_gives_the_same_product_and_gradients_for_any_count_of_rows(images):
    rng = np.random.default_rng(0)
    x, weight = rng.random((images, 4, 8, 512), np.float32), rng.random((1024, 512), np.float32)

    def with_gradients(product, x):
        y, backward = jax.vjp(product, x, weight)
        return y, *backward(y)

    plain = functools.partial(jnp.einsum, "...i,oi->...o", precision="highest")
    ours, plains = (jit(jax.vmap(functools.partial(with_gradients, product)))(x) for product in (matmul, plain))
    for mine, theirs in zip(ours, plains, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-5)


def test_fused_attention_is_used_only_where_it_gives_the_right_gradients(tmp_path, monkeypatch):
    folder = VARIANTS["transformers vit"].write(tmp_path)
    expected = output_of(load_model(folder, "bfloat16")).logits
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert load_model(folder, "bfloat16").layout.spec.fused_attention == (jax.devices()[0].platform == "gpu")
    without_cudnn = functools.partial(attention.attend_fused, implementation="xla")
    monkeypatch.setattr(attention, "attend_fused", lambda query, key, value: value)
    assert not load_model(folder, "bfloat16").layout.spec.fused_attention
    monkeypatch.setattr(attention, "attend_fused", without_cudnn)
    fused = load_model(folder, "bfloat16")
    assert fused.layout.spec.fused_attention
    np.testing.assert_allclose(output_of(fused).logits, expected, atol=0.02)


@pytest.mark.parametrize("tokens", [4, 17])  # a CPU has another form for many
def test_fused_attention_ignores_the_token_that_it_adds(tokens):
    inputs = np.random.default_rng(0).standard_normal((3, 2, tokens, 2, 8), jnp.float32)
    with jax.default_matmul_precision("highest"):
        fused, plain = jit(lambda *x: (attention.attend_fused(*x, "xla"), attention.attend(*x)))(*inputs)
    np.testing.assert_allclose(fused, plain, atol=1e-5)

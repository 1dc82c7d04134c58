import json
import shutil

import numpy as np
import pytest
from PIL import Image

from dptta_jax import UserError
from dptta_jax.models.loading import load_layout, load_model
from tests.models.variants import (
    REFERENCE,
    VARIANTS,
    Variant,
    output_of,
    processor,
    timm_config,
    timm_vit,
    transformers_config,
    transformers_vit,
)

PROCESSORS = REFERENCE / "processors"


def with_processor(folder, case):
    shutil.copytree(PROCESSORS, folder, dirs_exist_ok=True)
    shutil.copy(PROCESSORS / f"{case}.json", folder / "preprocessor_config.json")
    return str(folder)


@pytest.mark.parametrize(
    ("case", "expected"),
    [("crop_rounding", [-0.159939, -1.730133, -0.590439]), ("crop_pct_ignored", [-0.151844, -1.707765, -0.452862])],
)
def test_transformers_processors_follow_transformers_rules(tmp_path, case, expected):
    with Image.open(PROCESSORS / "a.png") as image:
        logits = output_of(load_model(with_processor(tmp_path, case)), [image]).logits
    np.testing.assert_allclose(logits, [expected], atol=1e-4)


def test_a_size_may_be_a_list(tmp_path):
    inputs = load_layout(with_processor(tmp_path, "size_as_list")).inputs
    assert (inputs.shape, inputs.size_before_crop, inputs.squash) == ((32, 32, 3), (32, 32), True)


def test_settings_come_from_the_checkpoint(tmp_path):
    settings = {"size": {"shortest_edge": 20}, "do_center_crop": True, "crop_size": 16, "resample": 3}
    variant = Variant(transformers_vit(), settings | {"image_mean": [0.1, 0.2, 0.3]})
    layout = load_layout(variant.write_settings(tmp_path))
    assert (layout.spec.eps, layout.label_names[1], layout.notes) == (1e-12, "bee", ())
    inputs = layout.inputs
    assert (inputs.mean, inputs.size_before_crop) == ((0.1, 0.2, 0.3), (20, 20))
    assert (inputs.interpolation, inputs.squash) == ("bicubic", False)


@pytest.mark.parametrize(
    ("variant", "note"),
    [
        (Variant(transformers_vit()), "taking 16 pixels, mean 0.5 and std 0.5"),
        (Variant(transformers_config("resnet")), "taking 224 pixels, mean 0.485/0.456/0.406"),
        (Variant(transformers_vit(), processor("Beit", size=16)), "'Beit', are not known"),
        (Variant(transformers_vit(), processor("ViT", size=32)), "taking the latter's 16 × 16"),
        (VARIANTS["transformers one logit"], "log-odds of class 1 ('fracture')"),
    ],
)
def test_what_is_assumed_gets_a_note(tmp_path, variant, note):
    assert note in " ".join(load_layout(variant.write_settings(tmp_path)).notes)


@pytest.mark.parametrize(("label", "names"), [("fracture", ("not fracture", "fracture")), ("LABEL_0", None)])
def test_one_logit_stands_for_two_classes(tmp_path, label, names):
    config = transformers_vit(id2label={"0": label}, problem_type="multi_label_classification")
    assert load_layout(Variant(config).write_settings(tmp_path)).label_names == names


def test_a_timm_model_saved_through_transformers_loads(tmp_path):
    config = timm_config("resnet18.a1_in1k") | {"model_type": "timm_wrapper", "model_args": None}
    layout = load_layout(Variant(config).write_settings(tmp_path), image_size=64)
    assert (layout.spec.depths, layout.tag, layout.inputs.height) == ((2, 2, 2, 2), "a1_in1k", 64)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        (Variant(timm_vit(mlp_ratio="4")), 'mlp_ratio is "4", but must be a number'),
        (Variant(timm_vit(mlp_ratio=0.01)), "no hidden units"),
        (Variant(timm_vit(num_heads=3)), "3 heads do not divide"),
        (Variant(timm_vit(patch_size=32)), "under 32 pixels"),
        (Variant(timm_vit(qk_norm=True)), "not supported: qk_norm"),
        (Variant(timm_config("resnet18", output_stride=8)), "not supported: output_stride"),
        (Variant(timm_vit(img_size=20, dynamic_img_pad=True)), "dynamic_img_pad"),
        (Variant(timm_vit(in_chans=4)), "in_chans is 4, but must be 1 or 3"),
        (Variant(timm_vit(preprocessing={"interpolation": None})), "interpolation is null"),
        (Variant(timm_vit(preprocessing={"interpolation": "cubic"})), 'interpolation is "cubic".*"bicubic"'),
        (Variant(timm_vit(preprocessing={"std": [0.5, 0, 0.5]})), "std is .* above 0"),
        (Variant(timm_vit(preprocessing={"mean": [0.5, 0.5]})), "mean has 2 values"),
        (Variant(timm_vit(preprocessing={"crop_pct": 87.5})), "crop_pct is 87.5"),
        (Variant(timm_vit(preprocessing={"crop_mode": "border"})), "crop_mode"),
        (Variant(timm_vit() | {"pretrained_cfg": {}}), "input_size is missing"),
        (Variant(timm_vit() | {"num_classes": 0}), "no classification head"),
        (Variant(timm_vit() | {"label_names": ["a", "b"]}), "3 classes but 2 label names"),
        (Variant(timm_vit("vit_base_patch16_clip_224")), "not supported"),
        (Variant(timm_vit("vit_base_distilled_patch16_224")), "not supported"),
        (Variant(timm_config("regnetx_002")), "'regnetx_002' is not supported. Use .* ResNet"),
        (Variant(timm_config("resnet18", global_pool="max")), "global_pool"),
        (Variant(transformers_vit(problem_type="multi_label_classification")), "multi-label .* softmax"),
        (Variant(transformers_vit(problem_type="regression", id2label={"0": "age"})), "regression"),
        (Variant(transformers_vit(id2label={"1": "a", "2": "b"})), "classes 0 to 1"),
        (Variant(transformers_vit(), {"resample": 6}), "preprocessor_config.json .* resample is 6"),
        (Variant(transformers_vit(), {"size": {"longest_edge": 16}}), "size must have"),
        (Variant(transformers_vit(), {"rescale_factor": 0}), "rescale_factor"),
        (Variant(transformers_vit(), processor("Bit", size=4, crop_size=16)), "resizes to 4 × 4"),
        (Variant(transformers_config("swin"), image_size=112), "image_size=112: .* windows"),
        (Variant(VARIANTS["swin oblong"].config, image_size=32), "image_size=32: .* other shapes"),
        (Variant(timm_vit(), image_size=20), "multiple of 8"),
    ],
)
def test_an_unusable_setting_is_refused_by_name(tmp_path, variant, message):
    with pytest.raises(UserError, match=message):
        load_layout(variant.write_settings(tmp_path), variant.image_size)


def damaged(settings):
    """Copies with one value, at any depth, replaced by nonsense."""
    for key, value in settings.items():
        inner = damaged(value) if isinstance(value, dict) else ()
        for nonsense in (None, "x", -1, 0, 1e30, float("nan"), [], [[0]], {"a": 1}, *inner):
            yield settings | {key: nonsense}


@pytest.mark.parametrize("name", VARIANTS)
def test_no_malformed_setting_gives_a_traceback(tmp_path, name):
    variant, refused = VARIANTS[name], 0
    folder = variant.write_settings(tmp_path)
    for file, settings in (("config.json", variant.config), ("preprocessor_config.json", variant.preprocessor)):
        for broken in (*damaged(settings), settings) if settings else ():
            (tmp_path / file).write_text(json.dumps(broken))
            try:
                load_layout(folder, variant.image_size)
            except UserError as error:
                refused += 1
                assert len(str(error)) < 300 + len(folder)
    assert refused > 40

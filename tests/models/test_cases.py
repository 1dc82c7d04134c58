"""Checkpoints that timm and transformers saved, each with that library's logits for one picture."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dptta_jax.classifier import class_index
from dptta_jax.models.export import export_model
from dptta_jax.models.loading import load_layout, load_model
from tests.models.variants import Variant, output_of, processor, timm_vit, transformers_config, transformers_vit

CASES = Path(__file__).parent / "cases"


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("timm_dynamic_input_size", "model"),
        ("swin_window_pairs", "oblong_windows"),
        ("swin_size_not_tiled", "model"),
    ],
)
def test_a_saved_model_gives_its_librarys_logits(case, name):
    with Image.open(CASES / case / "a.png") as image:
        logits = output_of(load_model(str(CASES / case / name)), [image]).logits
    np.testing.assert_allclose(logits[0], json.loads((CASES / case / "logits.json").read_text())[name], atol=1e-4)


def test_a_swin_may_have_a_window_for_each_stage():
    assert load_model(str(CASES / "swin_window_pairs/after_set_input_size")).layout.spec.windows == ((4, 4),) * 4


@pytest.mark.parametrize("size", [None, 28])
def test_a_model_of_dynamic_size_keeps_its_positions_as_trained(tmp_path, size):
    model = load_model(str(CASES / "timm_dynamic_input_size/model"), image_size=size)
    export_model(model, {}, None, tmp_path)
    again = load_model(str(tmp_path))
    assert again.params["pos_embed"].shape[1] == 1 + 37**2 and again.layout.inputs.height == (size or 224)


@pytest.mark.parametrize(
    ("config", "preprocessor", "note", "side"),
    [
        (transformers_vit("dinov2"), processor("Bit", size=112, do_center_crop=False), "shape", 112),
        (transformers_config("resnet"), processor("ConvNext", size=64, do_resize=False), "size", 64),
    ],
)
def test_a_processor_that_keeps_an_images_shape_gets_a_note(tmp_path, config, preprocessor, note, side):
    layout = load_layout(Variant(config, preprocessor).write_settings(tmp_path))
    assert f"keeps each image's {note}" in layout.notes[0] and "differ from transformers'" in layout.notes[0]
    assert layout.inputs.size_before_crop == layout.inputs.shape[:2] == (side, side)  # so a square one is right


STAND_INS = {str(index): f"LABEL_{index}" for index in range(3)}


@pytest.mark.parametrize(
    ("config", "names"),
    [
        (timm_vit(depth=1, preprocessing={"label_names": ["2", "0", "1"]}), ("2", "0", "1")),
        (timm_vit(depth=1, preprocessing={"label_names": ["old"] * 5}), ("0", "1", "2")),
        (transformers_vit(id2label=STAND_INS, label2id={"0": 1, "1": 2, "2": 0}), ("2", "0", "1")),
        (transformers_vit(id2label=None, label2id={"b": "1", "c": "2", "a": "0"}), ("a", "b", "c")),
        (transformers_vit(label2id={"LABEL_0": 0, "LABEL_1": 1, "LABEL_2": 2}), ("ant", "bee", "cat")),
    ],
)
def test_label_names_are_found_wherever_the_library_left_them(tmp_path, config, names):
    assert tuple(class_index(load_model(Variant(config).write(tmp_path))).names) == names


@pytest.mark.parametrize("args", [{"strict_img_size": False}, {"dynamic_img_pad": True}, {"output_stride": 32}])
def test_timms_harmless_arguments_change_nothing(tmp_path, args):
    plain, other = (load_layout(Variant(config).write_settings(tmp_path)) for config in (timm_vit(), timm_vit(**args)))
    assert other.inputs == plain.inputs and other.spec.stored_grid is None


def test_a_processors_own_file_is_preferred_and_exported(tmp_path):
    folder = Variant(transformers_vit(), processor("ViT", size=16)).write(tmp_path / "in")
    file = tmp_path / "in/processor_config.json"
    file.write_text(json.dumps({"processor_class": "Mine"}))
    assert load_layout(folder).inputs.mean == (0.5,) * 3
    file.write_text(json.dumps({"image_processor": processor("ViT", size=16, image_mean=0.25)}))
    export_model(load_model(folder), {}, None, tmp_path / "out")
    assert load_layout(folder).inputs.mean == load_layout(str(tmp_path / "out")).inputs.mean == (0.25,) * 3

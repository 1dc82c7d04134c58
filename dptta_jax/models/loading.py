"""From a model's name to a `Model`. Whatever is wrong with its settings is refused before its weights download."""

import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp

from dptta_jax.errors import UserError
from dptta_jax.models.hub import CONFIG, PREPROCESSOR, checkpoint_folder, find_file, read_json
from dptta_jax.models.layout import Layout
from dptta_jax.models.model import Model
from dptta_jax.models.settings import TEXT, Settings
from dptta_jax.models.shards import find_shards
from dptta_jax.models.timm_layout import timm_layout
from dptta_jax.models.transformers_layout import transformers_layout
from dptta_jax.models.weights import read_weights

MAX_IMAGE_SIZE = 1024
_MAX_SIZE_BEFORE_CROP = 4096
_WRAPPED = "timm_model."  # some versions of transformers save a timm model's tensors under this prefix


def load_model(name: str, dtype: str = "float32", image_size: int | None = None) -> Model:
    """Loads `demo`, a folder or a hub id. Another `image_size` interpolates the position embedding."""
    stored = load_layout(name)
    wanted = _at_size(name, stored, image_size)
    shards = find_shards(name)
    prefix = _WRAPPED if all(key.startswith(_WRAPPED) for key in shards.keys()) else ""  # noqa: SIM118
    with ThreadPoolExecutor(1) as pool:  # hashing takes as long as reading
        digest = pool.submit(shards.sha256)
        params = read_weights(shards, dataclasses.replace(stored, prefix=prefix), wanted.inputs, jnp.dtype(dtype))
    layout = dataclasses.replace(wanted, spec=wanted.spec.for_this_backend(wanted.inputs, dtype), prefix=prefix)
    return Model(layout, params, dtype, shards, digest.result())


def load_layout(name: str, image_size: int | None = None) -> Layout:
    stored = _read(name, None)
    spec, inputs = stored.spec, stored.inputs
    if min(inputs.height, inputs.width) < spec.size_unit:
        fault: str | None = f"it cannot take images of under {spec.size_unit} pixels"
    else:
        fault = _fault(stored)
    if fault:
        raise UserError(f"The settings of the model {name} do not fit together: {fault}. Mend its {CONFIG}.")
    return _at_size(name, stored, image_size)


def _at_size(name: str, stored: Layout, image_size: int | None) -> Layout:
    if not image_size:
        return stored
    unit = stored.spec.size_unit
    if image_size % unit or not 0 < image_size <= MAX_IMAGE_SIZE:
        raise UserError(f"image_size must be a multiple of {unit} up to {MAX_IMAGE_SIZE} for {name}, not {image_size}.")
    wanted = _read(name, image_size)
    if fault := _fault(dataclasses.replace(wanted, spec=stored.spec)) or (
        wanted.spec != stored.spec and "its weights would need other shapes"
    ):
        raise UserError(f"The model {name} cannot take image_size={image_size}: {fault}. Choose another, or none.")
    return wanted


def _fault(layout: Layout) -> str | None:
    inputs = layout.inputs
    before = inputs.size_before_crop
    if max(before) > _MAX_SIZE_BEFORE_CROP or 2 * before[0] < inputs.height or 2 * before[1] < inputs.width:
        return f"it resizes to {before[0]} × {before[1]} pixels, to crop {inputs.height} × {inputs.width}"
    return layout.spec.fault(inputs)


def _read(name: str, image_size: int | None) -> Layout:
    path = checkpoint_folder(name) / CONFIG
    config = Settings(read_json(path), str(path))
    if "architecture" in config.values:
        layout = timm_layout(config, image_size)
    elif "model_type" in config.values:
        file = find_file(name, PREPROCESSOR)
        layout = transformers_layout(config, Settings(read_json(file), str(file)) if file else None, image_size)
    else:
        raise UserError(f"{path} is from neither timm nor transformers. Save the model with one of them.")
    _check_head(name, layout, config.get("problem_type", TEXT, None))
    return _as_two_classes(layout) if layout.spec.outputs == 1 else layout


def _check_head(name: str, layout: Layout, problem: str | None) -> None:
    outputs, names = layout.spec.outputs, layout.label_names
    if not outputs:
        raise UserError(f"The model {name} has no classification head. Use one that is fine-tuned to classify.")
    if problem == "regression" or (problem == "multi_label_classification" and outputs > 1):
        raise UserError(
            f"The model {name} is for {problem.replace('_label_', '-label ')}, as problem_type in its {CONFIG} says. "
            "Adaptation takes a softmax over classes that exclude each other. Use a single-label classifier."
        )
    if names and len(names) not in (outputs, max(outputs, 2)):
        raise UserError(f"{name} has {outputs} classes but {len(names)} label names. Mend {CONFIG}.")


def _as_two_classes(layout: Layout) -> Layout:
    names = layout.label_names
    if names and len(names) == 1:
        names = None if re.fullmatch(r"(LABEL_)?\d", names[0]) else (f"not {names[0]}", names[0])
    note = f"The model has one logit: taking it as the log-odds of class 1{f' ({names[1]!r})' if names else ''}."
    return dataclasses.replace(layout, label_names=names, notes=(*layout.notes, note))

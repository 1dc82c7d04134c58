"""From a model's name to a `Model`. Whatever is wrong with its settings is refused before its weights download."""

import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax.numpy as jnp

from dptta_jax.errors import UserError
from dptta_jax.models import timm_layout, transformers_layout
from dptta_jax.models.bare import bare_config, base_name
from dptta_jax.models.given_input import GivenInput
from dptta_jax.models.hub import CONFIG, PREPROCESSOR, PROCESSOR, find_config, find_file, read_json
from dptta_jax.models.keys import with_keys
from dptta_jax.models.layout import Layout, Size
from dptta_jax.models.model import Model
from dptta_jax.models.settings import TEXT, Settings
from dptta_jax.models.shards import find_shards
from dptta_jax.models.weights import read_weights

MAX_IMAGE_SIZE = 1024
_MAX_SIZE_BEFORE_CROP = 4096
_NOTHING = GivenInput()


class _Source(NamedTuple):
    """A checkpoint's settings."""

    name: str
    config: Settings
    preprocessor: Settings | None = None
    is_bare: bool = False  # they are its architecture's usual ones


def load_model(
    name: str,
    dtype: str = "float32",
    image_size: int | None = None,
    architecture: str | None = None,
    given: GivenInput = _NOTHING,
) -> Model:
    """Loads `demo`, a folder, a hub id, or a file of `architecture`. Another size interpolates the positions."""
    stored, wanted = _layouts(_source(name, architecture), image_size, given)
    shards = find_shards(name)
    contents = shards.contents()
    wanted = with_keys(dataclasses.replace(wanted, notes=wanted.notes + contents.notes), contents.tensors, name)
    stored = dataclasses.replace(stored, keys=wanted.keys)
    with ThreadPoolExecutor(1) as pool:  # hashing takes as long as reading
        digest = pool.submit(shards.sha256)
        params = read_weights(name, contents.tensors, stored, wanted.inputs, jnp.dtype(dtype))
    layout = dataclasses.replace(wanted, spec=wanted.spec.for_this_backend(wanted.inputs, dtype))
    return Model(layout, params, dtype, shards, digest.result())


def load_layout(name: str, image_size: int | None = None) -> Layout:
    return _layouts(_source(name, None), image_size, _NOTHING)[1]


def _source(name: str, architecture: str | None) -> _Source:
    path = find_config(name)
    config = Settings(read_json(path) if path else {}, str(path))
    own = config.get("architecture", TEXT, None) or config.get("model_type", TEXT, None)
    if own is None:
        shards = find_shards(name)
        contents = shards.contents()
        if architecture is None:
            raise UserError(
                f"The model {name} has no {CONFIG} from timm or transformers, so name its network as they or "
                "torchvision do: architecture=resnet18, say."
            )
        return _Source(name, Settings(bare_config(name, architecture, contents), name), is_bare=True)
    is_timm = "architecture" in config.values
    if architecture and not re.match(re.escape(base_name(own)) + "$" * is_timm, base_name(architecture)):
        raise UserError(f"architecture is {architecture}, but {path} says {own[:80]}. Leave architecture unset.")
    return _Source(name, config, None if is_timm else _preprocessor(name))


def _preprocessor(name: str) -> Settings | None:
    """transformers prefers the one that is part of a processor."""
    if (path := find_file(name, PROCESSOR)) and "image_processor" in (values := read_json(path)):
        return Settings(values, str(path)).section("image_processor")
    return Settings(read_json(path), str(path)) if (path := find_file(name, PREPROCESSOR)) else None


def _layouts(source: _Source, image_size: int | None, given: GivenInput) -> tuple[Layout, Layout]:
    """As it is stored, and as it is to run."""
    stored = _read(source, None)
    if min(stored.inputs.height, stored.inputs.width) < stored.spec.size_unit:
        fault: str | None = f"it cannot take images of under {stored.spec.size_unit} pixels"
    else:
        fault = _fault(stored)
    if fault:
        raise UserError(f"The settings of the model {source.name} do not fit together: {fault}. Mend its {CONFIG}.")
    wanted = stored
    if image_size:
        wanted = _at_size(source, stored, (image_size, image_size), f"image_size={image_size}")
    elif given.size and given.size != stored.inputs.shape[:2]:
        wanted = _at_size(source, stored, given.size, f"input.resize={given.resize}")
    if given.names:
        wanted = _with_given(source, wanted, given)
    if source.is_bare and len(given.names) < 3:
        note = (
            f"A file of weights does not say how its images were prepared: taking {wanted.describe_inputs()}. "
            "If the model was trained otherwise, set image_size, input.mean, input.std and input.resize."
        )
        wanted = dataclasses.replace(wanted, notes=(*wanted.notes, note))
    return stored, wanted


def _at_size(source: _Source, stored: Layout, size: Size, option: str) -> Layout:
    unit = stored.spec.size_unit
    if any(side % unit or not 0 < side <= MAX_IMAGE_SIZE for side in size):
        raise UserError(f"{option} does not suit {source.name}. Give a multiple of {unit} up to {MAX_IMAGE_SIZE}.")
    wanted = _read(source, size)
    if fault := _fault(dataclasses.replace(wanted, spec=stored.spec)) or (
        wanted.spec != stored.spec and "its weights would need other shapes"
    ):
        raise UserError(f"The model {source.name} cannot take {option}: {fault}. Choose another, or none.")
    return wanted


def _with_given(source: _Source, layout: Layout, given: GivenInput) -> Layout:
    """Written into the settings and read back, so that an export has just what the run had."""
    inputs, config, where = given.over(layout.inputs), layout.files[CONFIG], source.config.where
    if "architecture" in config:
        source = source._replace(config=Settings(timm_layout.with_inputs(config, inputs), where))
    else:
        processor = Settings(transformers_layout.processor_for(inputs), where)
        source = source._replace(config=Settings(config, where), preprocessor=processor)
    changed = _read(source, None)
    if _fault(changed) or changed.inputs.size_before_crop != inputs.size_before_crop:
        raise UserError(f"input.resize={given.resize} does not suit a crop of {inputs.height} × {inputs.width} pixels.")
    rest = f", over {layout.inputs_from}" * (len(given.names) < 3)
    notes = tuple(note for note in layout.notes if note in changed.notes or not given.resize)
    return dataclasses.replace(changed, spec=layout.spec, inputs_from=", ".join(given.names) + rest, notes=notes)


def _fault(layout: Layout) -> str | None:
    inputs = layout.inputs
    before = inputs.size_before_crop
    if max(before) > _MAX_SIZE_BEFORE_CROP or 2 * before[0] < inputs.height or 2 * before[1] < inputs.width:
        return f"it resizes to {before[0]} × {before[1]} pixels, to crop {inputs.height} × {inputs.width}"
    return layout.spec.fault(inputs)


def _read(source: _Source, size: Size | None) -> Layout:
    config = source.config
    if "architecture" in config.values:
        layout = timm_layout.timm_layout(config, size)
    else:
        layout = transformers_layout.transformers_layout(config, source.preprocessor, size)
    if source.is_bare:
        network = f"{config.values['library']}'s {config.values['architecture']}"
        layout = dataclasses.replace(layout, network=network, inputs_from=f"the usual for {network}")
    _check_head(source.name, layout, config.get("problem_type", TEXT, None))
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

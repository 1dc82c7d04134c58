"""Reads transformers' `config.json`."""

import re
from typing import Any

from dptta_jax.inputs import InputSpec
from dptta_jax.models.architectures import ARCHITECTURES
from dptta_jax.models.hub import CONFIG, PREPROCESSOR
from dptta_jax.models.layout import CHANNELS, PIL_FILTERS, Layout, Size, refuse_architecture, shown
from dptta_jax.models.processors import Processor
from dptta_jax.models.settings import LABELS, OUTPUTS, SIZE, TEXT, Settings


def transformers_layout(config: Settings, preprocessor: Settings | None, image_size: Size | None) -> Layout:
    model_type = config.get("model_type", TEXT)
    architecture = next((each for each in ARCHITECTURES if model_type in each.model_types), None)
    if architecture is None or architecture.from_transformers is None:
        refuse_architecture(model_type)
    labels = _label_names(config)
    spec, renames = architecture.from_transformers(config, len(labels))
    channels = config.get("num_channels", CHANNELS, 3)
    processor = Processor.of(preprocessor or Settings(architecture.processor, config.where), architecture.processor)
    notes = []

    files = {CONFIG: config.values}
    if architecture.transformers_fixes_size:
        size = image_size or config.get("image_size", SIZE, (224, 224))[-2:]
        files[CONFIG] = config.values | (
            {"image_size": size[0] if size[0] == size[1] else list(size)} if image_size else {}
        )
    elif image_size:
        size = image_size
    else:
        size = processor.output_size if preprocessor else config.get("image_size", SIZE, processor.output_size)[-2:]
    if preprocessor and "size" in preprocessor.values and not image_size and size != processor.output_size:
        notes.append(f"{PREPROCESSOR} gives another size than {CONFIG}: taking the latter's {size[0]} × {size[1]}.")
    if image_size or size != processor.output_size:
        processor = processor.resized(size)
    inputs, notes = processor.inputs(channels), [*processor.notes, *notes]

    if preprocessor is None:
        taken = f"{inputs.height} pixels, mean {shown(inputs.mean)} and std {shown(inputs.std)}"
        notes.append(f"No {PREPROCESSOR} was found for the model: taking {taken}.")
    if preprocessor is not None and not image_size:
        files[PREPROCESSOR] = preprocessor.values
    elif preprocessor is not None or (image_size and not architecture.transformers_fixes_size):
        files[PREPROCESSOR] = processor.saved.values  # the only file that holds a flexible model's size
    origin = "as the checkpoint says" if preprocessor else f"the usual for transformers' {model_type}"
    return Layout(spec, inputs, labels, renames, architecture.unused, files, tuple(notes), inputs_from=origin)


def processor_for(inputs: InputSpec) -> dict[str, Any]:
    """Bit's is the one that can say all of it."""
    height, width = inputs.size_before_crop
    return {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": inputs.shape[2] == 3,
        "do_resize": not inputs.crop_only,
        "size": {"height": height, "width": width} if inputs.squash else {"shortest_edge": max(height, width)},
        "resample": PIL_FILTERS.index(inputs.interpolation),
        "do_center_crop": True,
        "crop_size": {"height": inputs.height, "width": inputs.width},
        "image_mean": list(inputs.mean),
        "image_std": list(inputs.std),
    }


def _label_names(config: Settings) -> tuple[str, ...]:
    """Whoever gives transformers only `label2id` is left with its stand-ins in `id2label`."""
    labels, numbers = config.get("id2label", LABELS, None), config.get("label2id", LABELS, None)
    inverse = {str(number): name for name, number in numbers.items()} if isinstance(numbers, dict) else {}
    if not labels:
        labels = {str(index): f"LABEL_{index}" for index in range(config.get("num_labels", OUTPUTS, len(inverse) or 2))}
    if set(labels) != set(map(str, range(len(labels)))) or not isinstance(labels, dict):
        config.refuse(f"id2label must name the classes 0 to {len(labels) - 1}")
    if inverse.keys() == labels.keys() and all(re.fullmatch(r"LABEL_\d+", str(name)) for name in labels.values()):
        labels = inverse
    return tuple(str(labels[str(index)]) for index in range(len(labels)))

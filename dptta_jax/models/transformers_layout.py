"""Reads transformers' `config.json`."""

from dptta_jax.models.architectures import ARCHITECTURES
from dptta_jax.models.hub import CONFIG, PREPROCESSOR
from dptta_jax.models.layout import CHANNELS, Layout, refuse_architecture
from dptta_jax.models.processors import Processor
from dptta_jax.models.settings import LABELS, OUTPUTS, SIZE, TEXT, Settings


def transformers_layout(config: Settings, preprocessor: Settings | None, image_size: int | None) -> Layout:
    model_type = config.get("model_type", TEXT)
    architecture = next((each for each in ARCHITECTURES if model_type in each.model_types), None)
    if architecture is None:
        refuse_architecture(model_type)
    labels = _label_names(config)
    spec, renames = architecture.from_transformers(config, len(labels))
    channels = config.get("num_channels", CHANNELS, 3)
    processor = Processor.of(preprocessor or Settings(architecture.processor, config.where), architecture.processor)
    notes = list(processor.notes)

    files = {CONFIG: config.values}
    if architecture.transformers_fixes_size:
        size = (image_size,) * 2 if image_size else config.get("image_size", SIZE, (224, 224))[-2:]
        files[CONFIG] = config.values | ({"image_size": image_size} if image_size else {})
    elif image_size:
        size = (image_size, image_size)
    else:
        size = processor.output_size if preprocessor else config.get("image_size", SIZE, processor.output_size)[-2:]
    if preprocessor and "size" in preprocessor.values and not image_size and size != processor.output_size:
        notes.append(f"{PREPROCESSOR} gives another size than {CONFIG}: taking the latter's {size[0]} × {size[1]}.")
    if image_size or size != processor.output_size:
        processor = processor.resized(size)
    inputs = processor.inputs(channels)

    if preprocessor is None:
        taken = f"{inputs.height} pixels, mean {_shown(inputs.mean)} and std {_shown(inputs.std)}"
        notes.append(f"No {PREPROCESSOR} was found for the model: taking {taken}.")
    if preprocessor is not None and not image_size:
        files[PREPROCESSOR] = preprocessor.values
    elif preprocessor is not None or (image_size and not architecture.transformers_fixes_size):
        files[PREPROCESSOR] = processor.saved.values  # the only file that holds a flexible model's size
    return Layout(spec, inputs, labels, renames, architecture.unused, files, tuple(notes))


def _label_names(config: Settings) -> tuple[str, ...]:
    labels = config.get("id2label", LABELS, None)
    if not labels:
        return tuple(f"LABEL_{index}" for index in range(config.get("num_labels", OUTPUTS, 2)))
    if set(labels) != set(map(str, range(len(labels)))) or not isinstance(labels, dict):
        config.refuse(f"id2label must name the classes 0 to {len(labels) - 1}")
    return tuple(str(labels[str(index)]) for index in range(len(labels)))


def _shown(values: tuple[float, ...]) -> str:
    return "/".join(f"{value:.3g}" for value in dict.fromkeys(values))

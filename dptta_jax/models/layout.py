"""What a checkpoint's settings say of its model, in the same terms for every library."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn

from dptta_jax.errors import UserError
from dptta_jax.inputs import InputSpec
from dptta_jax.models.architectures.interface import Renames, Spec, renamed
from dptta_jax.models.settings import Kind, Settings, one_of

CHANNELS = one_of([1, 3])
PIL_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by their numbers

Size = tuple[int, int]  # height and width


@dataclasses.dataclass(frozen=True)
class Layout:
    """A checkpoint, without its weights.

    Attributes:
        renames: the checkpoint's names for the parameters, where they differ.
        unused: a pattern for the end of the names of tensors that inference does not read.
        files: the JSON files that an export needs, by name.
        tag: which of timm's trainings of the architecture it is.
        keys: the file's own key for each of the library's, which it has behind prefixes.
        network, inputs_from: what says which network it is, and how its images are prepared, for messages.
    """

    spec: Spec
    inputs: InputSpec
    label_names: tuple[str, ...] | None
    renames: Renames
    unused: str | None
    files: dict[str, dict[str, Any]]
    notes: tuple[str, ...] = ()
    tag: str | None = None
    keys: Mapping[str, str] = dataclasses.field(default_factory=dict)
    network: str = "its config.json"
    inputs_from: str = "as the checkpoint says"

    def stored_as(self, name: str) -> tuple[str, ...]:
        """A parameter's tensors in the checkpoint."""
        return tuple(self.keys.get(key, key) for key in renamed(self.renames, name))

    def describe_inputs(self, preprocess: str = "model") -> str:
        inputs, (height, width) = self.inputs, self.inputs.size_before_crop
        resize = f"squash to {height} × {width}" if inputs.squash else f"shorter side to {min(height, width)}"
        steps = [f"{resize} ({inputs.interpolation})"] if preprocess == "model" and not inputs.crop_only else []
        if not (steps and inputs.squash and (height, width) == inputs.shape[:2]):
            steps.append(f"centre crop {inputs.height} × {inputs.width}")
        return ", ".join([*steps, f"mean {shown(inputs.mean)}", f"std {shown(inputs.std)}"]) + f" ({self.inputs_from})"


def shown(values: tuple[float, ...]) -> str:
    return "/".join(f"{value:.4g}" for value in (values if len(set(values)) > 1 else values[:1]))


def refuse_architecture(name: str) -> NoReturn:
    raise UserError(
        f"The architecture {name[:80]!r} is not supported. Use a ViT, DeiT, DINOv2, Swin, ConvNeXt, ResNet, "
        "DenseNet, MobileNet or EfficientNet, or give an Adapter your own JAX model."
    )


def per_channel(settings: Settings, key: str, kind: Kind, channels: int) -> tuple[float, ...]:
    """One value stands for all channels. A grey model that kept three takes their mean, as in timm."""
    values = settings.get(key, kind)
    if len(values) not in (1, 3):
        settings.refuse(f"{key} has {len(values)} values, but only 1 and 3 channels are supported")
    return values if len(values) == channels else (sum(values) / len(values),) * channels

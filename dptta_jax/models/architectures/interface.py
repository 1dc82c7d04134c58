"""What an architecture's file provides. Parameters have timm's names, whichever library saved them."""

import abc
import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, Self

import flax.linen as nn
import numpy as np

from dptta_jax.errors import UserError
from dptta_jax.inputs import InputSpec
from dptta_jax.models.settings import Settings

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225], "resample": 3}
NO_TOKENS = "backward_tokens is for a ViT, a DeiT or a DINOv2 that is given as model. Unset it."

Renames = Mapping[str, str | tuple[str, ...]]  # a pattern for the start of a parameter's name -> its stored forms


@dataclasses.dataclass(frozen=True)
class Spec(abc.ABC):
    """One network's sizes and options."""

    outputs: int

    @abc.abstractmethod
    def build(self, dtype: Any) -> nn.Module:
        """A module that gives an `Output` for normalised [batch, height, width, channels] images."""

    @abc.abstractmethod
    def norm_depth(self, layer: str) -> float | None:
        """How deep a norm lies, from 0 to 1. None for any other layer."""

    @property
    @abc.abstractmethod
    def stem(self) -> str:
        """The name of the first convolution's weight."""

    @property
    @abc.abstractmethod
    def head(self) -> str:
        """The name of the final linear layer."""

    @property
    def size_unit(self) -> int:
        """No image is smaller, and `image_size` is a multiple of it."""
        return 1

    def fault(self, inputs: InputSpec) -> str | None:
        """Why the settings, each sound alone, make no network for these images."""
        return None

    def renames(self) -> Renames:
        """Where timm or torchvision stores a parameter under other names."""
        return {}

    def implied_args(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        """The `model_args` that the shapes of a bare file's tensors show."""
        return {}

    def built_for(self, height: int, width: int) -> Self:
        """The same network, as timm builds it for one size to run it at others."""
        return self

    def joined(self, name: str, parts: list[np.ndarray]) -> np.ndarray:
        """A parameter that is stored as several tensors."""
        return np.concatenate(parts)

    def parts(self, name: str, parameter: np.ndarray, count: int) -> list[np.ndarray]:
        """The inverse of `joined`."""
        return np.split(parameter, count)

    def resized(self, name: str, parameter: np.ndarray, stored: InputSpec, wanted: InputSpec) -> np.ndarray:
        """A parameter for another size of image."""
        return parameter

    def for_this_backend(self, inputs: InputSpec, dtype: str) -> Self:
        """The same network, with the fastest kernels that work here."""
        return self

    def with_backward_tokens(self, share: float) -> Self:
        """The same network, with a backward pass through this share of the tokens."""
        raise UserError(NO_TOKENS)


@dataclasses.dataclass(frozen=True)
class Architecture:
    """How to recognise and read one family's checkpoints.

    Attributes:
        timm_names: a pattern for timm's `architecture`.
        from_timm: `from_timm(name, model_args, outputs)`. An argument that it does not read is refused.
        torchvision_names, from_torchvision: the same for torchvision, where its network is not timm's.
        model_types: transformers' names for it.
        from_transformers: `from_transformers(config, outputs)` gives the spec, and the names of its tensors.
        processor: the preprocessing of its published transformers checkpoints, for one that comes without any.
        timm_fixes_size: whether timm builds it for one size of image, given as `img_size`.
        transformers_fixes_size: whether transformers takes only images of the config's `image_size`.
        unused: a pattern for the end of the names of stored tensors that inference does not read.
    """

    timm_names: str
    from_timm: Callable[[re.Match[str], Settings, int], Spec]
    torchvision_names: str | None = None
    from_torchvision: Callable[[re.Match[str], Settings, int], Spec] | None = None
    model_types: tuple[str, ...] = ()
    from_transformers: Callable[[Settings, int], tuple[Spec, Renames]] | None = None
    processor: dict[str, Any] = dataclasses.field(default_factory=dict)
    timm_fixes_size: bool = False
    transformers_fixes_size: bool = False
    unused: str | None = None


def multiple_of_8(width: float, least_share: float = 0.9) -> int:
    """The nearest, unless that leaves less than this share."""
    nearest = max(8, int(width + 4) // 8 * 8)
    return nearest + 8 * (nearest < least_share * width)


def renamed(renames: Renames, name: str) -> tuple[str, ...]:
    """By the first pattern that fits whole dotted parts of the name."""
    layer = name.rpartition(".")[0]
    if isinstance(exact := renames.get(layer), str):  # a long table of plain names would take seconds to search
        return (exact + name[len(layer) :],)
    for pattern, stored in renames.items():
        if found := re.match(rf"(?:{pattern})(?=\.|$)", name):
            forms = (stored,) if isinstance(stored, str) else stored
            return tuple(found.expand(form) + name[found.end() :] for form in forms)
    return (name,)

"""What a checkpoint's settings say of its model, in the same terms for every library."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NoReturn

from dptta_jax.errors import UserError
from dptta_jax.inputs import InputSpec
from dptta_jax.models.convnext import ConvNeXtSpec
from dptta_jax.models.vit import ViTSpec

_BATCH_NORM_FAMILIES = r"res2?ne[sx]?t|efficientnet|mobile(net|vit)|densenet|regnet|inception|xception|vgg\d+_bn|levit"


@dataclasses.dataclass(frozen=True)
class Layout:
    """A checkpoint, without its weights.

    Attributes:
        stored_as: a parameter's tensors in the checkpoint. Several are joined along the first axis.
        files: the JSON files that an export needs, by name.
    """

    spec: ViTSpec | ConvNeXtSpec
    inputs: InputSpec
    label_names: tuple[str, ...] | None
    stored_as: Callable[[str], tuple[str, ...]]
    files: dict[str, dict[str, Any]]
    notes: tuple[str, ...] = ()


def refuse_architecture(name: str) -> NoReturn:
    supported = "Use a ViT, DeiT or DeiT-III or a ConvNeXt from timm, or a ViT from transformers."
    if re.search(_BATCH_NORM_FAMILIES, name.lower()):
        raise UserError(
            f"{name} is not supported: it uses BatchNorm, and batch statistics let one image change the others' "
            f"gradients and predictions, which breaks the privacy guarantee. {supported}"
        )
    raise UserError(f"The architecture {name} is not supported. {supported}")


def pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (int(size[-2]), int(size[-1]))

"""DeiT, distilled or not, and DeiT-III."""

import dataclasses
import re

import jax
import numpy as np

from dptta_jax.models.architectures import vit
from dptta_jax.models.architectures.interface import IMAGENET, Architecture, Renames
from dptta_jax.models.settings import TEXTS, Settings

_TWO_TOKENS = (("cls_token", 1), ("dist_token", 1))


@dataclasses.dataclass(frozen=True)
class DistilledSpec(vit.ViTSpec):
    """The mean of two heads, on a token each, is held as the one linear layer that it is."""

    tokens_read = 2

    def pooled(self, tokens: jax.Array) -> jax.Array:
        return tokens[:, :2].reshape(len(tokens), -1) / 2

    def renames(self) -> Renames:
        return {"head": ("head", "head_dist")}

    def joined(self, name: str, parts: list[np.ndarray]) -> np.ndarray:
        if name == "head.bias":
            return np.mean(np.asarray(parts, np.float32), axis=0)
        return np.concatenate(parts, axis=int(name == "head.weight"))

    def parts(self, name: str, parameter: np.ndarray, count: int) -> list[np.ndarray]:
        if name == "head.bias":
            return [parameter] * count
        return np.split(parameter, count, axis=int(name == "head.weight"))


def from_timm(name: re.Match[str], args: Settings, outputs: int) -> vit.ViTSpec:
    third = {"no_embed_class": True, "init_values": 1e-6} if name["third"] else {}
    spec = vit.from_timm(name, args.over(third), outputs)
    return dataclasses.replace(DistilledSpec(**vars(spec)), prefix=_TWO_TOKENS) if name["distilled"] else spec


def from_transformers(config: Settings, outputs: int) -> tuple[vit.ViTSpec, Renames]:
    spec, names = vit.from_transformers(config, outputs, "deit")
    spec = dataclasses.replace(spec, prefix=_TWO_TOKENS)
    names = {**names, "dist_token": "deit.embeddings.distillation_token"}
    if "DeiTForImageClassificationWithTeacher" in (config.get("architectures", TEXTS, None) or ()):
        return DistilledSpec(**vars(spec)), names | {"head": ("cls_classifier", "distillation_classifier")}
    return spec, names


ARCHITECTURE = Architecture(
    timm_names=rf"deit(?P<third>3)?_{vit.SIZE}(?P<distilled>_distilled)?_{vit.PATCH}_\d+",
    from_timm=from_timm,
    model_types=("deit",),
    from_transformers=from_transformers,
    processor={"image_processor_type": "DeiTImageProcessor"} | IMAGENET,
    timm_fixes_size=True,
    transformers_fixes_size=True,
)

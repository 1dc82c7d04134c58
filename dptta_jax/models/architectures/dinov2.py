"""DINOv2 with a classification head."""

import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp

from dptta_jax.models.architectures import vit
from dptta_jax.models.architectures.interface import IMAGENET, Architecture, Renames
from dptta_jax.models.settings import FLAG, RATIO, SIDE, Settings


@dataclasses.dataclass(frozen=True)
class Dinov2Spec(vit.ViTSpec):
    """transformers' form. It keeps the positions as trained, and fits them to each image."""

    fitting = ("cubic-pytorch", False)
    tokens_read = None

    def pooled(self, tokens: jax.Array) -> jax.Array:
        return jnp.concatenate([tokens[:, 0], tokens[:, 1:].mean(1)], axis=1)


def from_timm(name: re.Match[str], args: Settings, outputs: int) -> vit.ViTSpec:
    registers = {"reg_tokens": 4, "no_embed_class": True} if name["registers"] else {}
    return vit.from_timm(name, args.over({"init_values": 1e-5} | registers), outputs)


def from_transformers(config: Settings, outputs: int) -> tuple[Dinov2Spec, Renames]:
    spec, names = vit.from_transformers(config.over({"patch_size": 14, "layer_norm_eps": 1e-6}), outputs, "dinov2")
    hidden, gated = int(spec.width * config.get("mlp_ratio", RATIO, 4)), config.get("use_swiglu_ffn", FLAG, False)
    side = config.get("image_size", SIDE, 224) // spec.patch_size
    if not side:
        config.refuse("image_size is smaller than patch_size")
    changes: dict[str, Any] = {"hidden": hidden, "layer_scale": True, "stored_grid": (side, side)}
    if gated:  # two thirds as many units, rounded up to 8, each with its gate
        changes |= {"hidden": 2 * 8 * -(-int(hidden * 2 / 3) // 8), "activation": "swiglu"}
    block, layer = r"blocks\.(\d+)\.", r"dinov2.encoder.layer.\1."
    return Dinov2Spec(**vars(spec) | changes), {
        **names,
        block + "norm1": layer + "norm1",
        block + "norm2": layer + "norm2",
        block + r"ls(\d).gamma": layer + r"layer_scale\2.lambda1",
        block + "mlp.fc1": layer + ("mlp.weights_in" if gated else "mlp.fc1"),
        block + "mlp.fc2": layer + ("mlp.weights_out" if gated else "mlp.fc2"),
    }


ARCHITECTURE = Architecture(
    timm_names=rf"vit_{vit.SIZE}_{vit.PATCH}(?P<registers>_reg4)?_dinov2",
    from_timm=from_timm,
    model_types=("dinov2",),
    from_transformers=from_transformers,
    processor={"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 256}} | IMAGENET,
    timm_fixes_size=True,
    unused="mask_token",
)

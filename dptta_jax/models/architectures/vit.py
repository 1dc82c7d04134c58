"""The Vision Transformer. DeiT and DINOv2 are this network with other options."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.inputs import InputSpec
from dptta_jax.models.architectures.interface import Architecture, Renames, Spec
from dptta_jax.models.attention import Attention, fused_attention_works
from dptta_jax.models.convolutions import PatchConv
from dptta_jax.models.layers import ACTIVATION, LayerNorm, Linear, Mlp, call_block, parameter
from dptta_jax.models.settings import COUNT, DEPTH, EPS, FLAG, NUMBER, OUTPUTS, RATIO, Settings, one_of
from dptta_jax.output import Output

SIZES = {  # width, depth, heads
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "medium": (512, 12, 8),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "huge": (1280, 32, 16),
}
SIZE, PATCH = rf"(?P<size>{'|'.join(SIZES)})", r"patch(?P<patch>[1-9]\d?)"  # parts of timm's names


@dataclasses.dataclass(frozen=True)
class ViTSpec(Spec):
    patch_size: int = 16
    width: int = 768
    depth: int = 12
    heads: int = 12
    hidden: int = 3072
    eps: float = 1e-6
    activation: str = "gelu"
    qkv_bias: bool = True
    prefix: tuple[tuple[str, int], ...] = (("cls_token", 1),)  # the learnt tokens before the patches, with counts
    prefix_has_positions: bool = True
    layer_scale: bool = False
    average_pool: bool = False
    norm_after_pool: bool = False
    fused_attention: bool = False
    backward_tokens: float = 1.0
    stored_grid: tuple[int, int] | None = None  # if the positions stay as trained, and are fitted to each image
    needs_whole_patches: bool = False

    fitting = ("cubic", True)  # the method, and whether it smooths: as timm does it
    stem = "patch_embed.proj.weight"
    head = "head"

    def build(self, dtype: Any) -> nn.Module:
        return ViT(self, dtype)

    def norm_depth(self, layer: str) -> float | None:
        """The share of the blocks that come before its own."""
        if block := re.fullmatch(r"blocks\.(\d+)\.norm[12]", layer):
            return int(block[1]) / self.depth
        return 1.0 if layer in ("norm", "fc_norm") else None

    @property
    def size_unit(self) -> int:
        return self.patch_size

    @property
    def prefix_length(self) -> int:
        return sum(count for _, count in self.prefix)

    @property
    def tokens_read(self) -> int | None:
        """How many of the first tokens `pooled` reads, if not all."""
        return None if self.average_pool else 1

    def pooled(self, tokens: jax.Array) -> jax.Array:
        return tokens[:, self.prefix_length :].mean(1) if self.average_pool else tokens[:, 0]

    def positions(self, module: nn.Module, grid: tuple[int, int]) -> jax.Array:
        stored = self.stored_grid or grid
        count = stored[0] * stored[1] + self.prefix_length * self.prefix_has_positions
        return on_grid(parameter(module, "pos_embed", (1, count, self.width)), stored, grid, *self.fitting)

    def built_for(self, height: int, width: int) -> Self:
        return dataclasses.replace(self, stored_grid=(height // self.patch_size, width // self.patch_size))

    def implied_args(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        positions = shapes.get("pos_embed", ())
        count = positions[1] - self.prefix_length * self.prefix_has_positions if len(positions) == 3 else 0
        pool = {"global_pool": "avg"} if "fc_norm.weight" in shapes else {}
        return pool | ({"img_size": math.isqrt(count) * self.patch_size} if count > 0 else {})

    def grid(self, inputs: InputSpec) -> tuple[int, int]:
        return inputs.height // self.patch_size, inputs.width // self.patch_size

    def fault(self, inputs: InputSpec) -> str | None:
        if self.width % self.heads:
            return f"{self.heads} heads do not divide a width of {self.width}"
        if self.stored_grid and not min(self.stored_grid):
            return "img_size is smaller than patch_size"
        if self.needs_whole_patches and (inputs.height % self.patch_size or inputs.width % self.patch_size):
            return f"dynamic_img_pad is supported only where patches of {self.patch_size} tile the image"
        if not self.prefix and not self.average_pool:
            return "it has no class token to pool"
        return "mlp_ratio leaves no hidden units" if self.hidden < 1 else None

    def resized(self, name: str, parameter: np.ndarray, stored: InputSpec, wanted: InputSpec) -> np.ndarray:
        if name != "pos_embed" or self.stored_grid:
            return parameter
        return np.asarray(on_grid(parameter.astype(np.float32), self.grid(stored), self.grid(wanted), *self.fitting))

    def for_this_backend(self, inputs: InputSpec, dtype: str) -> Self:
        rows, columns = self.grid(inputs)
        fused = fused_attention_works(rows * columns + self.prefix_length, self.heads, self.width // self.heads, dtype)
        return dataclasses.replace(self, fused_attention=fused)

    def with_backward_tokens(self, share: float) -> Self:
        return dataclasses.replace(self, backward_tokens=share)


@jax.jit(static_argnums=(1, 2, 3, 4))  # one compilation, not one for each operation
def on_grid(positions: jax.Array, old: tuple[int, int], new: tuple[int, int], method: str, smooth: bool) -> jax.Array:
    """[1, tokens, width] positions for another grid of patches. Those of the prefix stay."""
    if old == new:
        return positions
    prefix, patches = jnp.split(positions, [positions.shape[1] - old[0] * old[1]], axis=1)
    width = positions.shape[2]
    patches = jax.image.resize(patches.reshape(*old, width), (*new, width), method, antialias=smooth)
    return jnp.concatenate([prefix, patches.reshape(1, -1, width)], axis=1)


class ViT(nn.Module):
    spec: ViTSpec
    dtype: Any

    @nn.compact
    def __call__(self, images: jax.Array) -> Output:
        spec = self.spec
        x = self._tokens(images)
        for index in range(spec.depth):
            # The last block need not compute the tokens that the head does not read.
            queries = spec.tokens_read if index == spec.depth - 1 else None
            x = call_block(self, f"blocks.{index}", Block(spec, queries or x.shape[1], self.dtype, parent=None), x)
        if spec.norm_after_pool:
            features = LayerNorm(spec.eps, name="fc_norm")(spec.pooled(x))
        else:
            features = spec.pooled(LayerNorm(spec.eps, name="norm")(x))
        return Output(Linear(spec.outputs, name="head")(features), features)

    def _tokens(self, images: jax.Array) -> jax.Array:
        spec = self.spec
        patches = PatchConv(spec.width, spec.patch_size, self.dtype, name="patch_embed.proj")(images)
        positions = spec.positions(self, (patches.shape[1], patches.shape[2]))
        x = patches.reshape(len(images), -1, spec.width)
        prefix = [parameter(self, name, (1, count, spec.width)).repeat(len(x), 0) for name, count in spec.prefix]
        if spec.prefix_has_positions:
            return jnp.concatenate([*prefix, x], axis=1) + positions
        return jnp.concatenate([*prefix, x + positions], axis=1)


class Block(nn.Module):
    spec: ViTSpec
    queries: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        spec, queries, share = self.spec, self.queries, self.spec.backward_tokens
        attention = Attention(spec.heads, spec.qkv_bias, self.dtype, spec.fused_attention, share, name="attn")
        mlp = Mlp(spec.hidden, spec.activation, self.dtype, share, name="mlp")
        x = x[:, :queries] + self._scaled("ls1.gamma", attention(LayerNorm(spec.eps, name="norm1")(x), queries))
        return x + self._scaled("ls2.gamma", mlp(LayerNorm(spec.eps, name="norm2")(x)))

    def _scaled(self, name: str, x: jax.Array) -> jax.Array:
        return x * parameter(self, name, x.shape[-1:], 1.0) if self.spec.layer_scale else x


def from_timm(name: re.Match[str], args: Settings, outputs: int) -> ViTSpec:
    width, depth, heads = SIZES[name["size"]]
    width, fc_norm = args.get("embed_dim", COUNT, width), args.get("fc_norm", FLAG, None)
    average_pool = args.get("global_pool", one_of(["token", "avg"]), None) == "avg"
    prefix = {"cls_token": int(args.get("class_token", FLAG, True)), "reg_token": args.get("reg_tokens", OUTPUTS, 0)}
    return ViTSpec(
        outputs,
        patch_size=args.patch_size(int(name["patch"])),
        width=width,
        depth=args.get("depth", DEPTH, depth),
        heads=args.get("num_heads", COUNT, heads),
        hidden=int(width * args.get("mlp_ratio", RATIO, 4)),
        activation=args.get("act_layer", ACTIVATION, None) or "gelu",
        qkv_bias=args.get("qkv_bias", FLAG, True),
        prefix=tuple((token, count) for token, count in prefix.items() if count),
        prefix_has_positions=not args.get("no_embed_class", FLAG, False),
        layer_scale=bool(args.get("init_values", NUMBER, None)),
        average_pool=average_pool,
        norm_after_pool=average_pool if fc_norm is None else fc_norm,
        needs_whole_patches=args.get("dynamic_img_pad", FLAG, False),
    )


def from_transformers(config: Settings, outputs: int, root: str = "vit") -> tuple[ViTSpec, Renames]:
    spec = ViTSpec(
        outputs,
        patch_size=config.patch_size(16),
        width=config.get("hidden_size", COUNT, 768),
        depth=config.get("num_hidden_layers", DEPTH, 12),
        heads=config.get("num_attention_heads", COUNT, 12),
        hidden=config.get("intermediate_size", COUNT, 3072),
        eps=config.get("layer_norm_eps", EPS, 1e-12),
        activation=config.get("hidden_act", ACTIVATION, "gelu"),
        qkv_bias=config.get("qkv_bias", FLAG, True),
    )
    block, layer = r"blocks\.(\d+)\.", rf"{root}.encoder.layer.\1."
    return spec, {
        "cls_token": f"{root}.embeddings.cls_token",
        "pos_embed": f"{root}.embeddings.position_embeddings",
        "patch_embed.proj": f"{root}.embeddings.patch_embeddings.projection",
        block + "norm1": layer + "layernorm_before",
        block + "norm2": layer + "layernorm_after",
        block + "attn.qkv": tuple(f"{layer}attention.attention.{part}" for part in ("query", "key", "value")),
        block + "attn.proj": layer + "attention.output.dense",
        block + "mlp.fc1": layer + "intermediate.dense",
        block + "mlp.fc2": layer + "output.dense",
        "norm": f"{root}.layernorm",
        "head": "classifier",
    }


ARCHITECTURE = Architecture(
    timm_names=rf"vit_{SIZE}_{PATCH}_\d+",
    from_timm=from_timm,
    model_types=("vit",),
    from_transformers=from_transformers,
    processor={"image_processor_type": "ViTImageProcessor"},
    timm_fixes_size=True,
    transformers_fixes_size=True,
)

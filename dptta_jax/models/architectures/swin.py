"""The Swin Transformer."""

import dataclasses
import re
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.inputs import InputSpec
from dptta_jax.models.architectures.interface import IMAGENET, Architecture, Renames, Spec
from dptta_jax.models.attention import Attention
from dptta_jax.models.convolutions import PatchConv
from dptta_jax.models.layers import ACTIVATION, LayerNorm, Linear, Mlp, call_block, parameter
from dptta_jax.models.settings import COUNT, DEPTHS, EPS, FLAG, RATIO, SIZE, WINDOWS, Settings, one_of
from dptta_jax.output import Output

_SIZES = {"tiny": (96, 6), "small": (96, 18), "base": (128, 18), "large": (192, 18)}  # width, third stage's blocks
_S3: dict[str, dict[str, Any]] = {
    "tiny": {"window_size": [7, 7, 14, 7]},
    "small": {"window_size": [14, 14, 14, 7]},
    "base": {"window_size": [7, 7, 14, 7], "embed_dim": 96, "depths": [2, 2, 30, 2], "num_heads": [3, 6, 12, 24]},
}
_FIXED_EPS = 1e-5  # of the norms outside the blocks, whatever the config says
_MASKED = -100.0  # both libraries' value: not quite minus infinity

Pair = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class SwinSpec(Spec):
    patch_size: int
    width: int  # of the first stage; it doubles in each
    depths: tuple[int, ...]
    heads: tuple[int, ...]
    windows: tuple[Pair, ...]
    mlp_ratio: float
    qkv_bias: bool
    eps: float = _FIXED_EPS
    activation: str = "gelu"
    as_transformers: bool = False  # the libraries differ where windows do not tile a square grid
    built_size: Pair | None = None  # timm settles which blocks shift when it builds them

    stem = "patch_embed.proj.weight"
    head = "head.fc"

    def build(self, dtype: Any) -> nn.Module:
        return Swin(self, dtype)

    def norm_depth(self, layer: str) -> float | None:
        """The share of the blocks that come before it."""
        if found := re.fullmatch(r"layers\.(\d+)\.(?:blocks\.(\d+)\.norm[12]|downsample\.norm)", layer):
            return (sum(self.depths[: int(found[1])]) + int(found[2] or 0)) / sum(self.depths)
        return {"patch_embed.norm": 0.0, "norm": 1.0}.get(layer)

    @property
    def size_unit(self) -> int:
        return self.patch_size

    def built_for(self, height: int, width: int) -> Self:
        return dataclasses.replace(self, built_size=(height, width))

    def fault(self, inputs: InputSpec) -> str | None:
        if not self.as_transformers and (inputs.height % self.patch_size or inputs.width % self.patch_size):
            return f"patches of {self.patch_size} do not tile {inputs.height} × {inputs.width} pixels"
        for stage, (heads, window) in enumerate(zip(self.heads, self.windows, strict=True)):
            if (self.width << stage) % heads:
                return f"{heads} heads do not divide a width of {self.width << stage}"
            if np.less(_grid((inputs.height, inputs.width), self.patch_size, stage), window).any():
                least = (self.patch_size << stage) * max(window)
                return f"{inputs.height} × {inputs.width} pixels do not fill its windows, as {least} would"
        return "mlp_ratio leaves no hidden units" if self.width * self.mlp_ratio < 1 else None


def _grid(size: Pair, patch_size: int, stage: int) -> Pair:
    return -(-size[0] // (patch_size << stage)), -(-size[1] // (patch_size << stage))


class Swin(nn.Module):
    spec: SwinSpec
    dtype: Any

    @nn.compact
    def __call__(self, images: jax.Array) -> Output:
        spec = self.spec
        x = _padded(images, (spec.patch_size,) * 2)
        x = PatchConv(spec.width, spec.patch_size, self.dtype, name="patch_embed.proj")(x)
        x = LayerNorm(_FIXED_EPS, name="patch_embed.norm")(x)
        for stage, depth in enumerate(spec.depths):
            if stage:
                x = _padded(x, (2, 2))
                batch, rows, columns, width = x.shape
                x = x.reshape(batch, rows // 2, 2, columns // 2, 2, width).transpose(0, 1, 3, 4, 2, 5)
                x = LayerNorm(_FIXED_EPS, name=f"layers.{stage}.downsample.norm")(x.reshape(*x.shape[:3], -1))
                x = Linear(2 * width, self.dtype, use_bias=False, name=f"layers.{stage}.downsample.reduction")(x)
            for index in range(depth):
                block = Block(spec, stage, index % 2 == 1, self.dtype, parent=None)
                x = call_block(self, f"layers.{stage}.blocks.{index}", block, x)
        features = LayerNorm(spec.eps, name="norm")(x).mean((1, 2))
        return Output(Linear(spec.outputs, name="head.fc")(features), features)


class Block(nn.Module):
    spec: SwinSpec
    stage: int
    shifted: bool
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        spec = self.spec
        x = x.astype(jnp.float32) + self._attend(LayerNorm(spec.eps, name="norm1")(x))
        mlp = Mlp(int(x.shape[-1] * spec.mlp_ratio), spec.activation, self.dtype, name="mlp")
        return x + mlp(LayerNorm(spec.eps, name="norm2")(x))

    def _attend(self, x: jax.Array) -> jax.Array:
        spec, (batch, rows, columns, _) = self.spec, x.shape
        window, heads = spec.windows[self.stage], spec.heads[self.stage]
        has_room = np.greater(
            _grid(spec.built_size, spec.patch_size, self.stage) if spec.built_size else (rows, columns), window
        )
        shift = self.shifted * (has_room.all() if spec.as_transformers else has_room) * np.array(window) // 2
        forth, back = (-shift).tolist(), shift.tolist()
        x = _padded(jnp.roll(_padded(x, window) if spec.as_transformers else x, forth, (1, 2)), window)

        offsets = (2 * window[0] - 1) * (2 * window[1] - 1)
        table = parameter(self, "attn.relative_position_bias_table", (offsets, heads))
        bias = jnp.asarray(table).T[:, _offset_index(window)]
        if shift.any():
            bias += np.tile(_seam_mask(x.shape[1:3], window, back), (batch, 1, 1))[:, None]
        attention = Attention(heads, spec.qkv_bias, self.dtype, fused=False, name="attn")
        mixed = attention(_windows(x, window), window[0] * window[1], bias)

        x = mixed.reshape(batch, -1, x.shape[2] // window[1], *window, x.shape[3]).swapaxes(2, 3).reshape(x.shape)
        return jnp.roll(x if spec.as_transformers else x[:, :rows, :columns], back, (1, 2))[:, :rows, :columns]


def _padded(x: jax.Array, unit: Pair) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % unit[0]), (0, -x.shape[2] % unit[1]), (0, 0)))


def _windows(x: Any, window: Pair) -> Any:
    """[batch, rows, columns, width] as [batch × windows, tokens, width]."""
    _, _, columns, width = x.shape
    tiles = x.reshape(-1, window[0], columns // window[1], window[1], width).swapaxes(1, 2)
    return tiles.reshape(-1, window[0] * window[1], width)


def _offset_index(window: Pair) -> np.ndarray:
    """The bias table's row for each pair of a window's tokens."""
    row, column = np.indices(window).reshape(2, -1)
    return (row[:, None] - row + window[0] - 1) * (2 * window[1] - 1) + column[:, None] - column + window[1] - 1


def _seam_mask(grid: tuple[int, ...], window: Pair, shift: list[int]) -> np.ndarray:
    """Keeps apart the tokens that share a window only because the shift wrapped around."""
    row, column = np.indices(grid)
    side = _windows((2 * (row >= grid[0] - shift[0]) + (column >= grid[1] - shift[1]))[None, ..., None], window)
    return np.where(side == side.swapaxes(1, 2), 0, _MASKED).astype(np.float32)


def _spec(settings: Settings, outputs: int, **options: Any) -> SwinSpec:
    """Both libraries use these names, with the tiny model's values as defaults."""
    depths = settings.get("depths", DEPTHS, (2, 2, 6, 2))
    return SwinSpec(
        outputs,
        patch_size=settings.patch_size(4),
        width=settings.get("embed_dim", COUNT, 96),
        depths=depths,
        heads=settings.per_stage("num_heads", len(depths), (3, 6, 12, 24)),
        windows=_window_sizes(settings, len(depths)),
        mlp_ratio=settings.get("mlp_ratio", RATIO, 4),
        qkv_bias=settings.get("qkv_bias", FLAG, True),
        **options,
    )


def _window_sizes(settings: Settings, stages: int) -> tuple[Pair, ...]:
    """A side or a pair, for all stages or for each. Two numbers are always a pair, as in timm."""
    sizes = settings.get("window_size", WINDOWS, 7)
    if isinstance(sizes, int) or (len(sizes) == 2 and all(isinstance(size, int) for size in sizes)):
        sizes = (sizes,) * stages
    if len(sizes) != stages:
        settings.refuse(f"window_size has {len(sizes)} values for {stages} stages")
    return tuple((size, size) if isinstance(size, int) else size for size in sizes)


def from_timm(name: re.Match[str], args: Settings, outputs: int) -> SwinSpec:
    width, depth = _SIZES[name["size"] or name["s3"]]
    sizes = {"embed_dim": width, "depths": [2, 2, depth, 2], "num_heads": [width // 32 << stage for stage in range(4)]}
    args.get("global_pool", one_of(["avg"]), None)
    args.get("dynamic_img_pad", FLAG, False)  # patches that do not tile the image are refused
    spec = _spec(args.over(sizes | (_S3.get(name["s3"]) or {"window_size": int(name["window"])})), outputs)
    size = args.get("img_size", SIZE)[-2:]
    grids = [_grid(size, spec.patch_size, stage) for stage in range(len(spec.depths))]
    return dataclasses.replace(spec, windows=tuple(map(tuple, np.minimum(spec.windows, grids).tolist())))


def from_transformers(config: Settings, outputs: int) -> tuple[SwinSpec, Renames]:
    config.get("use_absolute_embeddings", one_of([False]), None)
    eps, activation = config.get("layer_norm_eps", EPS, 1e-5), config.get("hidden_act", ACTIVATION, "gelu")
    spec = _spec(config, outputs, eps=eps, activation=activation, as_transformers=True)
    block, layer = r"layers\.(\d+)\.blocks\.(\d+)\.", r"swin.encoder.layers.\1.blocks.\2."
    stages = range(1, len(spec.depths))
    return spec, {
        "patch_embed.proj": "swin.embeddings.patch_embeddings.projection",
        "patch_embed.norm": "swin.embeddings.norm",
        **{f"layers.{stage}.downsample": f"swin.encoder.layers.{stage - 1}.downsample" for stage in stages},
        block + "norm1": layer + "layernorm_before",
        block + "norm2": layer + "layernorm_after",
        block + "attn.qkv": tuple(f"{layer}attention.self.{part}" for part in ("query", "key", "value")),
        block + "attn.proj": layer + "attention.output.dense",
        block + "attn": layer + "attention.self",
        block + "mlp.fc1": layer + "intermediate.dense",
        block + "mlp.fc2": layer + "output.dense",
        "norm": "swin.layernorm",
        "head.fc": "classifier",
    }


ARCHITECTURE = Architecture(
    timm_names=rf"swin_(?:(?P<size>{'|'.join(_SIZES)})_patch4_window(?P<window>\d+)|s3_(?P<s3>{'|'.join(_S3)}))_\d+",
    from_timm=from_timm,
    model_types=("swin",),
    from_transformers=from_transformers,
    processor={"image_processor_type": "ViTImageProcessor"} | IMAGENET,
    timm_fixes_size=True,
    unused="relative_position_index|attn_mask",
)

"""The network that MobileNet V2, V3 and EfficientNet share. Their own files have the tables of its blocks."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax

from dptta_jax.models.architectures.interface import Renames, Spec
from dptta_jax.models.convolutions import Conv
from dptta_jax.models.kernels import broadcast, spatial_mean
from dptta_jax.models.layers import ACTIVATIONS, FrozenBatchNorm, Linear, call_block
from dptta_jax.models.settings import EPS, Settings, one_of
from dptta_jax.output import Output

Kind = Literal["plain", "separable", "inverted", "fused"]
# Each kind's convolutions, by timm's names. The norm after the nth is `bn{n}`.
CONVS: dict[Kind, tuple[str, ...]] = {
    "plain": ("conv",),
    "separable": ("conv_dw", "conv_pw"),
    "inverted": ("conv_pw", "conv_dw", "conv_pwl"),
    "fused": ("conv_exp", "conv_pwl"),
}


class BlockSpec(NamedTuple):
    kind: Kind
    size: int
    stride: int
    inner_width: int
    width: int
    activation: str
    squeezed_width: int = 0  # of its squeeze-and-excitation, if it has one
    gate: str = "sigmoid"


@dataclasses.dataclass(frozen=True)
class InvertedSpec(Spec):
    stem_width: int
    stages: tuple[tuple[BlockSpec, ...], ...]
    head_width: int  # 0: the pooled features go straight to the last layer
    activation: str
    eps: float = 1e-5
    same_padding: bool = False
    pools_first: bool = False  # V3's wide layer comes after the pooling, and has no norm
    torchvision_names: tuple[tuple[str, str], ...] = ()

    stem = "conv_stem.weight"
    head = "classifier"

    def build(self, dtype: Any) -> nn.Module:
        return InvertedNet(self, dtype)

    def norm_depth(self, layer: str) -> float | None:
        """The share of the blocks that come before it."""
        if found := re.fullmatch(r"blocks\.(\d+)\.(\d+)\.bn\d", layer):
            depths = list(map(len, self.stages))
            return (sum(depths[: int(found[1])]) + int(found[2])) / sum(depths)
        return {"bn1": 0.0, "bn2": 1.0}.get(layer)

    def renames(self) -> Renames:
        return dict(self.torchvision_names)

    def implied_args(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        """Whoever replaces the whole classifier of torchvision's V3 drops its wide layer."""
        layers = [key for key in shapes if re.fullmatch(r"classifier.*\.weight", key)]
        return {"wide_layer": False} if self.pools_first and self.torchvision_names and len(layers) == 1 else {}


class InvertedNet(nn.Module):
    spec: InvertedSpec
    dtype: Any

    @nn.compact
    def __call__(self, images: jax.Array) -> Output:
        spec, dtype, activation = self.spec, self.dtype, ACTIVATIONS[self.spec.activation]
        x = Conv(spec.stem_width, 3, dtype, stride=2, same_padding=spec.same_padding, name="conv_stem")(images)
        x = activation(FrozenBatchNorm(spec.eps, name="bn1")(x))
        for stage, blocks in enumerate(spec.stages):
            for index, block in enumerate(blocks):
                module = Block(block, spec.eps, spec.same_padding, dtype, parent=None)
                x = call_block(self, f"blocks.{stage}.{index}", module, x)
        if not spec.pools_first:
            x = activation(FrozenBatchNorm(spec.eps, name="bn2")(Conv(spec.head_width, 1, dtype, name="conv_head")(x)))
        features = spatial_mean(x)
        if spec.pools_first and spec.head_width:
            kernel = () if spec.torchvision_names else (1, 1)
            features = activation(Linear(spec.head_width, kernel=kernel, name="conv_head")(features))
        return Output(Linear(spec.outputs, name="classifier")(features), features)


class Block(nn.Module):
    spec: BlockSpec
    eps: float
    same_padding: bool
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        spec, y = self.spec, x
        for number, name in enumerate(CONVS[spec.kind], 1):
            projects = number > 1 and number == len(CONVS[spec.kind])
            if projects and spec.squeezed_width:
                y = jax.vmap(lambda y, gate: y * broadcast(gate, y.shape))(y, self._gate(spatial_mean(y)))
            size, stride = (1, 1) if name.startswith("conv_pw") else (spec.size, spec.stride)
            width = spec.width if projects or spec.kind == "plain" else spec.inner_width
            groups = width if name == "conv_dw" else 1
            y = Conv(width, size, self.dtype, stride, groups, same_padding=self.same_padding, name=name)(y)
            y = FrozenBatchNorm(self.eps, name=f"bn{number}")(y)
            y = y if projects else ACTIVATIONS[spec.activation](y)
        return x + y if spec.stride == 1 and x.shape[-1] == spec.width else y

    def _gate(self, mean: jax.Array) -> jax.Array:
        spec = self.spec
        squeezed = Linear(spec.squeezed_width, kernel=(1, 1), name="se.conv_reduce")(mean)
        squeezed = ACTIVATIONS["relu" if spec.gate == "hard_sigmoid" else spec.activation](squeezed)
        return ACTIVATIONS[spec.gate](Linear(spec.inner_width, kernel=(1, 1), name="se.conv_expand")(squeezed))


def tensorflow_options(name: re.Match[str], args: Settings) -> dict[str, Any]:
    """timm's `tf_` weights were trained in TensorFlow, with its padding and its eps."""
    args.get("global_pool", one_of(["avg"]), None)
    is_ported = name[0].startswith("tf_")
    padding = args.get("pad_type", one_of(["", "same"]), "same" * is_ported)
    return {"eps": args.get("bn_eps", EPS, None) or (1e-3 if is_ported else 1e-5), "same_padding": padding == "same"}


def as_torchvision(
    spec: InvertedSpec, place: Callable[[int, int], str], ends: dict[str, str], bare_projection: bool = False
) -> InvertedSpec:
    """torchvision numbers a block's parts within `place(stage, index)`. Each convolution is grouped with its norm."""
    names = {"conv_stem": "features.0.0", "bn1": "features.0.1"} | ends
    for stage, blocks in enumerate(spec.stages):
        for index, block in enumerate(blocks):
            ours, theirs, convs = f"blocks.{stage}.{index}", place(stage, index), CONVS[block.kind]
            parts: dict[str, str] = {}
            for at, conv in enumerate(convs):
                is_last, norm = at == len(convs) - 1, f"bn{at + 1}"
                if is_last and block.squeezed_width:
                    parts |= {"se.conv_reduce": f"{at}.fc1", "se.conv_expand": f"{at}.fc2"}
                    at += 1
                is_bare = is_last and (bare_projection or not theirs.endswith(("block", "conv")))
                parts |= {conv: f"{at}", norm: f"{at + 1}"} if is_bare else {conv: f"{at}.0", norm: f"{at}.1"}
            names |= {f"{ours}.{part}": f"{theirs}.{stored}" for part, stored in parts.items()}
    return dataclasses.replace(spec, torchvision_names=tuple(names.items()))

"""ResNet, wide ResNet and ResNeXt, with GroupNorm or with BatchNorm's statistics frozen as they were saved."""

import dataclasses
import re
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from dptta_jax.inputs import InputSpec
from dptta_jax.models.architectures.interface import IMAGENET, Architecture, Renames, Spec
from dptta_jax.models.convolutions import Conv, max_pool
from dptta_jax.models.layers import ACTIVATION, ACTIVATIONS, FrozenBatchNorm, GroupNorm, Linear, call_block
from dptta_jax.models.settings import COUNT, DEPTHS, FLAG, Settings, one_of
from dptta_jax.output import Output

_LAYERS = {  # blocks in each stage, and whether they are bottlenecks
    "10": ((1, 1, 1, 1), False),
    "14": ((1, 1, 1, 1), True),
    "18": ((2, 2, 2, 2), False),
    "26": ((2, 2, 2, 2), True),
    "34": ((3, 4, 6, 3), False),
    "50": ((3, 4, 6, 3), True),
    "101": ((3, 4, 23, 3), True),
    "152": ((3, 8, 36, 3), True),
    "200": ((3, 24, 36, 3), True),
}
_LETTERS: dict[str, dict[str, Any]] = {  # what the letter after timm's number implies
    "": {},
    "c": {"stem_type": "deep", "stem_width": 32},
    "d": {"stem_type": "deep", "stem_width": 32, "avg_down": True},
    "s": {"stem_type": "deep"},
    "t": {"stem_type": "deep_tiered", "stem_width": 32, "avg_down": True},
}
_GROUPS, _EPS = 32, 1e-5


@dataclasses.dataclass(frozen=True)
class ResNetSpec(Spec):
    stem_widths: tuple[int, ...]  # one 7 × 7 convolution, or three of 3 × 3
    depths: tuple[int, ...]
    widths: tuple[int, ...]
    inner_widths: tuple[int, ...] | None  # of bottlenecks. None for basic blocks
    cardinality: int = 1
    group_norm: bool = False
    activation: str = "relu"
    inner_activation: str = "relu"
    pooled_shortcut: bool = False
    first_stride: int = 1
    stride_first: bool = False  # in a bottleneck's first convolution, not its second

    head = "fc"

    def build(self, dtype: Any) -> nn.Module:
        return ResNet(self, dtype)

    def norm_depth(self, layer: str) -> float | None:
        """Each stage takes an equal share, so that the early norms are all but the last stage's, as SAR has it."""
        if found := re.fullmatch(rf"layer(\d+)\.(\d+)\.(?:bn\d|downsample\.{1 + self.pooled_shortcut})", layer):
            stage = int(found[1]) - 1
            return (stage + int(found[2]) / self.depths[stage]) / len(self.depths)
        return 0.0 if layer in ("bn1", "conv1.1", "conv1.4") else None

    @property
    def stem(self) -> str:
        return "conv1.weight" if len(self.stem_widths) == 1 else "conv1.0.weight"

    def fault(self, inputs: InputSpec) -> str | None:
        for width in (*self.stem_widths, *self.widths, *(self.inner_widths or ())):
            if width < 1 or (self.group_norm and width % _GROUPS):
                return f"a layer cannot have {width} channels"
        return None

    def norm(self, name: str) -> nn.Module:
        return GroupNorm(_GROUPS, _EPS, name=name) if self.group_norm else FrozenBatchNorm(_EPS, name=name)


class ResNet(nn.Module):
    spec: ResNetSpec
    dtype: Any

    @nn.compact
    def __call__(self, images: jax.Array) -> Output:
        spec = self.spec
        x = max_pool(self._stem(images))
        for stage, depth in enumerate(spec.depths):
            for index in range(depth):
                stride = 1 if index else 2 if stage else spec.first_stride
                x = call_block(
                    self, f"layer{stage + 1}.{index}", Block(spec, stage, stride, self.dtype, parent=None), x
                )
        features = x.mean((1, 2))
        return Output(Linear(spec.outputs, name="fc")(features), features)

    def _stem(self, x: jax.Array) -> jax.Array:
        spec = self.spec
        deep = [("conv1.0", 3, "conv1.1"), ("conv1.3", 3, "conv1.4"), ("conv1.6", 3, "bn1")]
        for index, (conv, size, norm) in enumerate(deep if len(spec.stem_widths) > 1 else [("conv1", 7, "bn1")]):
            x = Conv(spec.stem_widths[index], size, self.dtype, stride=1 if index else 2, name=conv)(x)
            x = ACTIVATIONS[spec.activation](spec.norm(norm)(x))
        return x


class Block(nn.Module):
    spec: ResNetSpec
    stage: int
    stride: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        spec, width = self.spec, self.spec.widths[self.stage]
        convs = [(width, 3, self.stride, 1), (width, 3, 1, 1)]  # width, size, stride, groups
        if spec.inner_widths:
            inner = spec.inner_widths[self.stage]
            first, second = (self.stride, 1) if spec.stride_first else (1, self.stride)
            convs = [(inner, 1, first, 1), (inner, 3, second, spec.cardinality), (width, 1, 1, 1)]
        y = x
        for number, (features, size, stride, groups) in enumerate(convs, 1):
            y = spec.norm(f"bn{number}")(Conv(features, size, self.dtype, stride, groups, name=f"conv{number}")(y))
            y = ACTIVATIONS[spec.inner_activation](y) if number < len(convs) else y
        return ACTIVATIONS[spec.activation](y + self._shortcut(x, width))

    def _shortcut(self, x: jax.Array, width: int) -> jax.Array:
        if self.stride == 1 and x.shape[-1] == width:
            return x
        pooled = self.spec.pooled_shortcut
        if pooled and self.stride > 1:  # an odd last row is repeated, so that its mean is its own
            x = jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)), mode="edge")
            x = x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1).mean((2, 4))
        x = Conv(width, 1, self.dtype, 1 if pooled else self.stride, name=f"downsample.{int(pooled)}")(x)
        return self.spec.norm(f"downsample.{1 + pooled}")(x)


def from_timm(name: re.Match[str], args: Settings, outputs: int) -> ResNetSpec:
    args, (depths, bottleneck) = args.over(_LETTERS[name["letter"]]), _LAYERS[name["layers"]]
    args.get("global_pool", one_of(["avg"]), None)
    depths = args.get("layers", DEPTHS, depths)
    planes = args.per_stage("channels", len(depths), (64, 128, 256, 512))
    cardinality = args.get("cardinality", COUNT, int(name["groups"] or 1))
    base = args.get("base_width", COUNT, int(name["base"] or (128 if name["wide"] else 64)))
    stem = args.get("stem_width", COUNT, 64)
    stems = {"": (64,), "deep": (stem, stem, 2 * stem), "deep_tiered": (3 * (stem // 4), stem, 2 * stem)}
    norm = args.get("norm_layer", one_of(["batchnorm", "batchnorm2d", "groupnorm"]), "groupnorm" if name["gn"] else "")
    activation = args.get("act_layer", ACTIVATION, "relu")
    return ResNetSpec(
        outputs,
        stem_widths=stems[args.get("stem_type", one_of(stems), "")],
        depths=depths,
        widths=tuple(4 * width for width in planes) if bottleneck else planes,
        inner_widths=tuple(width * base // 64 * cardinality for width in planes) if bottleneck else None,
        cardinality=cardinality,
        group_norm=norm == "groupnorm",
        activation=activation,
        inner_activation=activation,
        pooled_shortcut=args.get("avg_down", FLAG, False),
    )


def from_transformers(config: Settings, outputs: int) -> tuple[ResNetSpec, Renames]:
    depths = config.get("depths", DEPTHS, (3, 4, 6, 3))
    widths = config.per_stage("hidden_sizes", len(depths), (256, 512, 1024, 2048))
    bottleneck = config.get("layer_type", one_of(["basic", "bottleneck"]), "bottleneck") == "bottleneck"
    spec = ResNetSpec(  # hidden_act does not reach the inside of transformers' blocks
        outputs,
        stem_widths=(config.get("embedding_size", COUNT, 64),),
        depths=depths,
        widths=widths,
        inner_widths=tuple(width // 4 for width in widths) if bottleneck else None,
        activation=config.get("hidden_act", ACTIVATION, "relu"),
        first_stride=1 + config.get("downsample_in_first_stage", FLAG, False),
        stride_first=config.get("downsample_in_bottleneck", FLAG, False),
    )
    stem = "resnet.embedder.embedder"
    names = {"conv1": f"{stem}.convolution", "bn1": f"{stem}.normalization", "fc": "classifier.1"}
    parts = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    for index in range(3):
        parts |= {f"conv{index + 1}": f"layer.{index}.convolution", f"bn{index + 1}": f"layer.{index}.normalization"}
    for stage in range(len(depths)):
        block, layer = rf"layer{stage + 1}\.(\d+)\.", rf"resnet.encoder.stages.{stage}.layers.\1."
        names |= {block + ours: layer + theirs for ours, theirs in parts.items()}
    return spec, names


ARCHITECTURE = Architecture(
    timm_names=(
        rf"(?P<wide>wide_)?resne(?:t|xt(?=.*x))(?P<layers>{'|'.join(_LAYERS)})(?P<letter>[cdst]?)"
        r"(?(wide)_2)(?P<gn>_gn)?(?:_(?P<groups>[1-9]\d?)x(?P<base>[1-9]\d?)d)?"
    ),
    from_timm=from_timm,
    model_types=("resnet",),
    from_transformers=from_transformers,
    processor={"image_processor_type": "ConvNextImageProcessor", "size": 224} | IMAGENET,
)

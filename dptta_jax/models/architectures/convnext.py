"""ConvNeXt and ConvNeXt V2."""

import dataclasses
import re
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from dptta_jax.inputs import InputSpec
from dptta_jax.models.architectures.interface import IMAGENET, Architecture, Renames, Spec, multiple_of_8
from dptta_jax.models.convolutions import Conv, PatchConv
from dptta_jax.models.layers import (
    ACTIVATION,
    ACTIVATIONS,
    LayerNorm,
    Linear,
    call_block,
    gelu,
    parameter,
    record_input,
)
from dptta_jax.models.settings import COUNT, DEPTHS, EPS, FLAG, NUMBER, TEXT, Settings, one_of
from dptta_jax.output import Output

_SIZES = {  # blocks in each stage, width of the first
    "zepto": ((2, 2, 4, 2), 32),
    "atto": ((2, 2, 6, 2), 40),
    "femto": ((2, 2, 6, 2), 48),
    "pico": ((2, 2, 6, 2), 64),
    "nano": ((2, 2, 8, 2), 80),
    "tiny": ((3, 3, 9, 3), 96),
    "small": ((3, 3, 27, 3), 96),
    "base": ((3, 3, 27, 3), 128),
    "large": ((3, 3, 27, 3), 192),
    "xlarge": ((3, 3, 27, 3), 256),
    "xxlarge": ((3, 4, 30, 3), 384),
    "huge": ((3, 3, 27, 3), 352),
}
_VARIANTS: dict[str, dict[str, Any]] = {  # what timm's names imply. A later pattern overrides an earlier
    "v2": {"use_grn": True, "ls_init_value": None},
    "zepto|atto|femto|pico|nano|hnf": {"conv_mlp": True},
    "_ols": {"stem_type": "overlap_tiered"},
    "nano_ols": {"stem_type": "overlap"},
    "rms_ols": {"stem_type": "overlap_act"},
    "_rms": {"norm_layer": "rmsnorm2d"},
    "zepto_rms": {"norm_layer": "simplenorm"},
    "_hnf": {"head_norm_first": True},
    "_mlp": {"head_hidden_size": 1536},
    "xxlarge": {"norm_eps": 1e-5},
}
_STEM_NORMS = {"patch": "stem.1", "overlap": "stem.2", "overlap_tiered": "stem.2", "overlap_act": "stem.3"}


@dataclasses.dataclass(frozen=True)
class ConvNeXtSpec(Spec):
    depths: tuple[int, ...]
    widths: tuple[int, ...]
    patch_size: int = 4
    stem_type: str = "patch"
    norm_type: str = "layernorm"
    eps: float = 1e-6
    head_eps: float = 1e-6
    activation: str = "gelu"
    layer_scale: bool = True
    response_norm: bool = False
    response_axes: tuple[int, ...] = ()  # the leading axes with which its scale and bias are stored
    mlp_as_conv: bool = False  # the same layer, stored with a 1 × 1 kernel
    norm_before_pool: bool = False
    head_hidden: int | None = None

    stem = "stem.0.weight"
    head = "head.fc"

    def build(self, dtype: Any) -> nn.Module:
        return ConvNeXt(self, dtype)

    def norm_depth(self, layer: str) -> float | None:
        """No norm counts as a late one: every method adapts all of a ConvNeXt's norms, as in the paper."""
        is_norm = layer == _STEM_NORMS[self.stem_type] or layer.endswith((".norm", ".downsample.0", "norm_pre"))
        return 0.0 if is_norm else None

    @property
    def size_unit(self) -> int:
        return self.patch_size << len(self.depths) - 1

    def fault(self, inputs: InputSpec) -> str | None:
        return "head_norm_first excludes head_hidden_size" if self.norm_before_pool and self.head_hidden else None

    def norm(self, name: str, eps: float | None = None) -> nn.Module:
        eps = self.eps if eps is None else eps
        if self.norm_type == "layernorm":
            return LayerNorm(eps, name=name)
        return ScaleNorm(eps, by_variance=self.norm_type == "simplenorm", name=name)


class ConvNeXt(nn.Module):
    spec: ConvNeXtSpec
    dtype: Any

    @nn.compact
    def __call__(self, images: jax.Array) -> Output:
        spec = self.spec
        x = spec.norm(_STEM_NORMS[spec.stem_type])(self._stem(images))
        for stage, (depth, width) in enumerate(zip(spec.depths, spec.widths, strict=True)):
            if stage:
                x = spec.norm(f"stages.{stage}.downsample.0")(x)
                x = PatchConv(width, 2, self.dtype, name=f"stages.{stage}.downsample.1")(x)
            for index in range(depth):
                x = call_block(self, f"stages.{stage}.blocks.{index}", Block(spec, self.dtype, parent=None), x)
        if spec.norm_before_pool:
            features = spec.norm("norm_pre")(x).mean((1, 2))
        else:
            features = spec.norm("head.norm", spec.head_eps)(x.mean((1, 2)))
        if spec.head_hidden:
            features = gelu(Linear(spec.head_hidden, name="head.pre_logits.fc")(features))
        return Output(Linear(spec.outputs, name="head.fc")(features), features)

    def _stem(self, images: jax.Array) -> jax.Array:
        spec, width = self.spec, self.spec.widths[0]
        if spec.stem_type == "patch":
            return PatchConv(width, spec.patch_size, self.dtype, name="stem.0")(images)
        first = multiple_of_8(width // 2) if spec.stem_type == "overlap_tiered" else width
        x = Conv(first, 3, self.dtype, stride=2, use_bias=True, name="stem.0")(images)
        activates = spec.stem_type == "overlap_act"
        x = ACTIVATIONS[spec.activation](x) if activates else x
        return Conv(width, 3, self.dtype, stride=2, use_bias=True, name=f"stem.{1 + activates}")(x)


class Block(nn.Module):
    spec: ConvNeXtSpec
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        spec, width = self.spec, x.shape[-1]
        mixed = spec.norm("norm")(Conv(width, 7, self.dtype, groups=width, use_bias=True, name="conv_dw")(x))
        mixed = Mlp(spec, self.dtype, name="mlp")(mixed)
        return x + (mixed * parameter(self, "gamma", (width,), 1.0) if spec.layer_scale else mixed)


class Mlp(nn.Module):
    spec: ConvNeXtSpec
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        spec, width = self.spec, x.shape[-1]
        kernel = (1, 1) if spec.mlp_as_conv else ()
        x = ACTIVATIONS[spec.activation](
            Linear(4 * width, self.dtype, kernel=kernel, name="fc1")(x).astype(jnp.float32)
        )
        if spec.response_norm:
            shape = (*spec.response_axes, 4 * width)
            weight, bias = (parameter(self, f"grn.{name}", shape) for name in ("weight", "bias"))
            # The floor keeps the gradient finite for a channel that is zero everywhere.
            strength = jnp.sqrt(jnp.maximum(jnp.square(x).sum((1, 2), keepdims=True), 1e-30))
            x += weight * x * strength / (strength.mean(-1, keepdims=True) + 1e-6) + bias
        return Linear(width, self.dtype, kernel=kernel, name="fc2")(x)


class ScaleNorm(nn.Module):
    """A norm that neither centres nor has a bias."""

    eps: float
    by_variance: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        record_input(self, x)
        x = x.astype(jnp.float32)
        spread = x.var(-1, keepdims=True, ddof=1) if self.by_variance else jnp.square(x).mean(-1, keepdims=True)
        return x * jax.lax.rsqrt(spread + self.eps) * parameter(self, "weight", x.shape[-1:], 1.0)


def from_timm(name: re.Match[str], args: Settings, outputs: int) -> ConvNeXtSpec:
    implied = {key: value for part, row in _VARIANTS.items() if re.search(part, name[0]) for key, value in row.items()}
    args, (depths, width) = args.over({"ls_init_value": 1e-6} | implied), _SIZES[name["size"]]
    args.get("global_pool", one_of(["avg"]), None)
    depths, eps = args.get("depths", DEPTHS, depths), args.get("norm_eps", EPS, None) or 1e-6
    return ConvNeXtSpec(
        outputs,
        depths=depths,
        widths=args.per_stage("dims", len(depths), [width << stage for stage in range(4)]),
        patch_size=args.patch_size(4),
        stem_type=args.get("stem_type", one_of(_STEM_NORMS), "patch"),
        norm_type=args.get("norm_layer", one_of(["layernorm", "simplenorm", "rmsnorm2d"]), None) or "layernorm",
        eps=eps,
        head_eps=eps,
        activation=args.get("act_layer", ACTIVATION, "gelu"),
        layer_scale=args.get("ls_init_value", NUMBER, None) is not None,
        response_norm=args.get("use_grn", FLAG, False),
        mlp_as_conv=args.get("conv_mlp", FLAG, False),
        norm_before_pool=args.get("head_norm_first", FLAG, False),
        head_hidden=args.get("head_hidden_size", COUNT, None),
    )


def from_transformers(config: Settings, outputs: int) -> tuple[ConvNeXtSpec, Renames]:
    root = config.get("model_type", TEXT)
    depths = config.get("depths", DEPTHS, None) or (3, 3, 9, 3)
    spec = ConvNeXtSpec(
        outputs,
        depths=depths,
        widths=config.per_stage("hidden_sizes", len(depths), (96, 192, 384, 768)),
        patch_size=config.patch_size(4),
        head_eps=config.get("layer_norm_eps", EPS, 1e-12),
        activation=config.get("hidden_act", ACTIVATION, "gelu"),
        layer_scale=root == "convnext" and config.get("layer_scale_init_value", NUMBER, 1e-6) > 0,
        response_norm=root == "convnextv2",
        response_axes=(1, 1, 1),
    )
    block, layer = r"stages\.(\d+)\.blocks\.(\d+)\.", rf"{root}.encoder.stages.\1.layers.\2."
    return spec, {
        "stem.0": f"{root}.embeddings.patch_embeddings",
        "stem.1": f"{root}.embeddings.layernorm",
        r"stages\.(\d+)\.downsample": rf"{root}.encoder.stages.\1.downsampling_layer",
        block + "conv_dw": layer + "dwconv",
        block + "norm": layer + "layernorm",
        block + r"mlp.fc(\d)": layer + r"pwconv\3",
        block + "mlp.grn": layer + "grn",
        block + "gamma": layer + "layer_scale_parameter",
        "head.norm": f"{root}.layernorm",
        "head.fc": "classifier",
    }


ARCHITECTURE = Architecture(
    timm_names=rf"convnext(?:v2)?_(?P<size>{'|'.join(_SIZES)})(?:_rms)?(?:_ols|_hnf|_mlp)?",
    from_timm=from_timm,
    model_types=("convnext", "convnextv2"),
    from_transformers=from_transformers,
    processor={"image_processor_type": "ConvNextImageProcessor", "size": 224} | IMAGENET,
)

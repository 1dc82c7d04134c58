"""ConvNeXt, with timm's parameter names."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from dptta_jax.models.layers import LayerNorm, Linear, Mlp, PatchConv, precision_for, weight_init


@dataclasses.dataclass(frozen=True)
class ConvNeXtSpec:
    num_classes: int
    depths: tuple[int, ...]
    widths: tuple[int, ...]
    patch_size: int = 4
    eps: float = 1e-6

    def build(self, dtype: Any = jnp.float32) -> nn.Module:
        return ConvNeXt(self, dtype)

    def depth_of(self, name: str) -> float:
        """No norm counts as a late one: every method adapts all of a ConvNeXt's norms, as in the paper."""
        return 0.0


class ConvNeXt(nn.Module):
    spec: ConvNeXtSpec
    dtype: Any

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """Logits for normalised [batch, height, width, channels] images."""
        spec = self.spec
        x = PatchConv(spec.widths[0], spec.patch_size, self.dtype, name="stem.0")(images)
        x = LayerNorm(spec.eps, name="stem.1")(x)
        for stage, (depth, width) in enumerate(zip(spec.depths, spec.widths, strict=True)):
            if stage:
                x = LayerNorm(spec.eps, name=f"stages.{stage}.downsample.0")(x)
                x = PatchConv(width, 2, self.dtype, name=f"stages.{stage}.downsample.1")(x)
            for index in range(depth):
                x = Block(spec.eps, self.dtype, name=f"stages.{stage}.blocks.{index}")(x)
        return Linear(spec.num_classes, name="head.fc")(LayerNorm(spec.eps, name="head.norm")(x.mean((1, 2))))


class Block(nn.Module):
    eps: float
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        mixed = jax.lax.conv_general_dilated(
            x.astype(self.dtype),
            self.param("conv_dw.weight", weight_init, (width, 1, 7, 7)).astype(self.dtype),
            window_strides=(1, 1),
            padding="SAME",
            dimension_numbers=("NHWC", "OIHW", "NHWC"),
            feature_group_count=width,
            precision=precision_for(self.dtype),
        )
        mixed += self.param("conv_dw.bias", nn.initializers.zeros, (width,))
        mixed = Mlp(4 * width, "gelu", self.dtype, name="mlp")(LayerNorm(self.eps, name="norm")(mixed))
        return x + mixed * self.param("gamma", nn.initializers.ones, (width,))

"""The Vision Transformer, with timm's parameter names."""

import dataclasses
import re
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from dptta_jax.models.attention import Attention
from dptta_jax.models.layers import LayerNorm, Linear, Mlp, PatchConv, weight_init


@dataclasses.dataclass(frozen=True)
class ViTSpec:
    num_classes: int
    patch_size: int = 16
    width: int = 768
    depth: int = 12
    heads: int = 12
    hidden: int = 3072
    eps: float = 1e-6
    activation: str = "gelu"
    qkv_bias: bool = True
    class_token: bool = True
    class_token_has_position: bool = True  # not in DeiT-III
    layer_scale: bool = False
    average_pool: bool = False
    norm_after_pool: bool = False
    fused_attention: bool = False

    def build(self, dtype: Any = jnp.float32) -> nn.Module:
        return ViT(self, dtype)

    def depth_of(self, name: str) -> float:
        """The share of the blocks that come before this parameter's own."""
        block = re.match(r"blocks\.(\d+)\.", name)
        return int(block[1]) / self.depth if block else 1.0


class ViT(nn.Module):
    spec: ViTSpec
    dtype: Any

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """Logits for normalised [batch, height, width, channels] images."""
        spec = self.spec
        x = self._tokens(images)
        for index in range(spec.depth):
            # When the head reads the class token alone, the last block need not compute the others.
            queries = 1 if index == spec.depth - 1 and not spec.average_pool else x.shape[1]
            x = Block(spec, self.dtype, name=f"blocks.{index}")(x, queries)
        if not spec.norm_after_pool:
            x = LayerNorm(spec.eps, name="norm")(x)
        x = x[:, int(spec.class_token) :].mean(1) if spec.average_pool else x[:, 0]
        if spec.norm_after_pool:
            x = LayerNorm(spec.eps, name="fc_norm")(x)
        return Linear(spec.num_classes, name="head")(x)

    def _tokens(self, images: jax.Array) -> jax.Array:
        spec = self.spec
        x = PatchConv(spec.width, spec.patch_size, self.dtype, name="patch_embed.proj")(images)
        x = x.reshape(len(images), -1, spec.width)
        if not spec.class_token:
            return x + self.param("pos_embed", weight_init, (1, *x.shape[1:]))
        token = jnp.broadcast_to(self.param("cls_token", weight_init, (1, 1, spec.width)), x[:, :1].shape)
        positions = self.param("pos_embed", weight_init, (1, x.shape[1] + spec.class_token_has_position, spec.width))
        if spec.class_token_has_position:
            return jnp.concatenate([token, x], axis=1) + positions
        return jnp.concatenate([token, x + positions], axis=1)


class Block(nn.Module):
    spec: ViTSpec
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array, queries: int) -> jax.Array:
        spec = self.spec
        attention = Attention(spec.heads, spec.qkv_bias, self.dtype, spec.fused_attention, name="attn")
        mlp = Mlp(spec.hidden, spec.activation, self.dtype, name="mlp")
        x = x[:, :queries] + self._scaled("ls1.gamma", attention(LayerNorm(spec.eps, name="norm1")(x), queries))
        return x + self._scaled("ls2.gamma", mlp(LayerNorm(spec.eps, name="norm2")(x)))

    def _scaled(self, name: str, x: jax.Array) -> jax.Array:
        return x * self.param(name, nn.initializers.ones, x.shape[-1:]) if self.spec.layer_scale else x

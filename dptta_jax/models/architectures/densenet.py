"""DenseNet, whose tensors have the same names in torchvision and timm."""

import dataclasses
import re
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from dptta_jax.inputs import InputSpec
from dptta_jax.models.architectures.interface import Architecture, Spec
from dptta_jax.models.convolutions import Conv, max_pool
from dptta_jax.models.layers import FrozenBatchNorm, Linear, call_block
from dptta_jax.models.settings import COUNT, DEPTHS, Settings, one_of
from dptta_jax.output import Output

_SIZES = {"121": (32, 24, 16), "161": (48, 36, 24), "169": (32, 32, 32), "201": (32, 48, 32)}  # growth, last depths
_EPS = 1e-5


@dataclasses.dataclass(frozen=True)
class DenseNetSpec(Spec):
    growth: int  # the channels that each layer adds
    depths: tuple[int, ...]
    inner_width: int

    stem = "features.conv0.weight"
    head = "classifier"

    def build(self, dtype: Any) -> nn.Module:
        return DenseNet(self, dtype)

    def norm_depth(self, layer: str) -> float | None:
        """Each stage takes an equal share, as in a ResNet."""
        if found := re.fullmatch(r"features\.denseblock(\d+)\.denselayer(\d+)\.norm[12]", layer):
            stage = int(found[1]) - 1
            return (stage + (int(found[2]) - 1) / self.depths[stage]) / len(self.depths)
        if found := re.fullmatch(r"features\.transition(\d+)\.norm", layer):
            return int(found[1]) / len(self.depths)
        return {"features.norm0": 0.0, "features.norm5": 1.0}.get(layer)

    def fault(self, inputs: InputSpec) -> str | None:
        least = 2 << len(self.depths)
        return f"it cannot take images of under {least} pixels" if min(inputs.height, inputs.width) < least else None


class DenseNet(nn.Module):
    spec: DenseNetSpec
    dtype: Any

    @nn.compact
    def __call__(self, images: jax.Array) -> Output:
        spec = self.spec
        x = Conv(2 * spec.growth, 7, self.dtype, stride=2, name="features.conv0")(images)
        x = max_pool(_activated("features.norm0", x)).astype(jnp.float32)
        for stage, depth in enumerate(spec.depths):
            if stage:  # the mean comes first: it commutes with a 1 × 1 convolution, and leaves it a quarter of the work
                x = _halved(_activated(f"features.transition{stage}.norm", x))
                x = Conv(x.shape[-1] // 2, 1, self.dtype, name=f"features.transition{stage}.conv")(x)
            for index in range(depth):
                name = f"features.denseblock{stage + 1}.denselayer{index + 1}"
                x = call_block(self, name, Layer(spec.inner_width, spec.growth, self.dtype, parent=None), x)
        features = _activated("features.norm5", x).mean((1, 2))
        return Output(Linear(spec.outputs, name="classifier")(features), features)


class Layer(nn.Module):
    inner_width: int
    growth: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = Conv(self.inner_width, 1, self.dtype, name="conv1")(_activated("norm1", x))
        return jnp.concatenate([x, Conv(self.growth, 3, self.dtype, name="conv2")(_activated("norm2", y))], axis=-1)


def _activated(norm: str, x: jax.Array) -> jax.Array:
    return jax.nn.relu(FrozenBatchNorm(_EPS, name=norm)(x))


def _halved(x: jax.Array) -> jax.Array:
    """The mean of each 2 × 2. An odd last row is dropped."""
    rows, columns = x.shape[1] // 2 * 2, x.shape[2] // 2 * 2
    x = x[:, 0:rows:2] + x[:, 1:rows:2]
    return (x[:, :, 0:columns:2] + x[:, :, 1:columns:2]) / 4


def from_timm(name: re.Match[str], args: Settings, outputs: int) -> DenseNetSpec:
    growth, *depths = _SIZES[name["layers"]]
    args.get("global_pool", one_of(["avg"]), None)
    growth = args.get("growth_rate", COUNT, growth)
    depths = args.get("block_config", DEPTHS, (6, 12, *depths))
    return DenseNetSpec(outputs, growth, tuple(depths), growth * args.get("bn_size", COUNT, 4))


ARCHITECTURE = Architecture(timm_names=rf"densenet(?P<layers>{'|'.join(_SIZES)})", from_timm=from_timm)

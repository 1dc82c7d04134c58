"""A loaded classifier."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.models.layers import FROZEN_STATISTICS, NormInput, apply_recording
from dptta_jax.models.layout import Layout
from dptta_jax.models.shards import Shards
from dptta_jax.output import Output
from dptta_jax.trees import PyTree, named_leaves


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    layout: Layout
    params: PyTree = dataclasses.field(repr=False)
    dtype: str
    shards: Shards
    sha256: str

    @property
    def config_sha256(self) -> str:
        """Of the architecture, the preprocessing and the label names."""
        return hashlib.sha256(json.dumps(self.layout.files, sort_keys=True).encode()).hexdigest()

    @property
    def num_classes(self) -> int:
        """A head with one output z has two classes, with the logits 0 and z."""
        return max(self.layout.spec.outputs, 2)

    @property
    def folder(self) -> Path:
        return self.shards.folder

    @property
    def tag(self) -> str | None:
        return self.layout.tag

    @property
    def stem(self) -> str:
        """The name of the first convolution's weight, of shape [out, channels, height, width]."""
        return self.layout.spec.stem

    @property
    def head(self) -> str:
        """The name of the final linear layer, which has a `.weight` of shape [outputs, features] and a `.bias`."""
        return self.layout.spec.head

    @property
    def trainable(self) -> list[str]:
        """The names of all tensors that may adapt."""
        return [name for name in named_leaves(self.params) if not name.endswith(FROZEN_STATISTICS)]

    def predictor(self, classes: Sequence[int] | None = None) -> Callable[[PyTree, jax.Array], Output]:
        """`predict(params, images)` for pixels from 0 to 255, with the logits of `classes` (default: all)."""
        return functools.partial(_predict, self.layout, self.dtype, classes)

    def norm_inputs(self, params: PyTree, images: jax.Array) -> dict[str, jax.Array]:
        """Each norm's input, [batch, ..., channels] in float32, by the layer's name. Pixels go from 0 to 255."""
        return {name: record.value for name, record in self._norm_records(params, images).items()}

    @functools.cached_property
    def batch_norms(self) -> dict[str, float]:
        """Each BatchNorm layer's name and eps, in the order in which they run."""
        images = jax.ShapeDtypeStruct((1, *self.layout.inputs.shape), jnp.float32)
        records = jax.eval_shape(self._norm_records, self.params, images)
        return {name: record.batch_norm_eps for name, record in records.items() if record.batch_norm_eps is not None}

    def _norm_records(self, params: PyTree, images: jax.Array) -> dict[str, NormInput]:
        return apply_recording(self.layout.spec.build(self.dtype), params, _normalised(self.layout, images))[1]

    def norm_names(self, adapts: Callable[[float], bool]) -> list[str]:
        """The scale and bias of each norm whose depth `adapts` accepts. Saved states rely on this order."""
        leaves = named_leaves(self.params)
        layers = dict.fromkeys(name.rpartition(".")[0] for name in leaves)
        depths = {layer: self.layout.spec.norm_depth(layer) for layer in layers}
        chosen = [layer for layer, depth in depths.items() if depth is not None and adapts(depth)]
        return [name for layer in chosen for name in (f"{layer}.weight", f"{layer}.bias") if name in leaves]


def _normalised(layout: Layout, images: jax.Array) -> jax.Array:
    mean, std = np.array(layout.inputs.mean, np.float32), np.array(layout.inputs.std, np.float32)
    return (images.astype(jnp.float32) / 255 - mean) / std


def _predict(layout: Layout, dtype: str, classes: Sequence[int] | None, params: PyTree, images: jax.Array) -> Output:
    output: PyTree = layout.spec.build(dtype).apply({"params": params}, _normalised(layout, images))
    logits = jnp.pad(output.logits, ((0, 0), (1, 0))) if layout.spec.outputs == 1 else output.logits
    return Output(logits if classes is None else logits[:, np.asarray(classes)], output.features)

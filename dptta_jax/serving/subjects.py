"""The two kinds of model that an `Adapter` takes: a checkpoint, and a user's own `predict(params, images)`."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from dptta_jax.adapt.network import Network
from dptta_jax.data.preprocess import preprocess
from dptta_jax.errors import UserError, first_line, listed
from dptta_jax.experiment.task import Task
from dptta_jax.methods.records import Method
from dptta_jax.trees import PyTree, named_leaves


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    task: Task
    preprocessing: str

    @property
    def params(self) -> PyTree:
        return self.task.model.params

    def sha256(self) -> str:
        return self.task.model.sha256 + self.task.model.config_sha256

    def network(self, method: Method) -> Network:
        return self.task.network(method)

    def num_classes(self, example: jax.ShapeDtypeStruct) -> int:
        return self.task.num_classes

    def prepare(self, images: Any) -> np.ndarray:
        inputs = self.task.model.layout.inputs
        if isinstance(images, np.ndarray | jax.Array) and images.ndim < 4:
            is_grey_batch = images.ndim == 3 and inputs.shape[2] == 1 and images.shape[2] > 4
            images = images if is_grey_batch else [images]
        prepared = []
        for position, image in enumerate([images] if isinstance(images, Image.Image) else _several(images)):
            try:
                prepared.append(preprocess(_checked_image(image), inputs, self.preprocessing))
            except Exception as error:  # decoders raise all sorts
                raise UserError(
                    f"Image {position} is refused: {first_line(error)}. None of this call was used."
                ) from error
        return np.stack(prepared) if prepared else np.zeros((0, *inputs.shape), np.uint8)


@dataclasses.dataclass(frozen=True, eq=False)
class OwnModel:
    predict: Callable[[PyTree, jax.Array], jax.Array]
    params: PyTree = dataclasses.field(repr=False)
    names: list[str]  # of the adapted leaves

    @classmethod
    def of(cls, predict: Callable[..., jax.Array], params: PyTree, adapts: Callable[[str], bool]) -> "OwnModel":
        leaves = named_leaves(params)
        names = [name for name in leaves if adapts(name)]
        if not names:
            raise UserError(f"adapts accepts none of the parameters. It is given their names: {listed(leaves)}.")
        if len(leaves) < len(jax.tree.leaves(params)):
            raise UserError("Two parameters have the same dotted name. Rename one.")
        if whole := [name for name in names if not jnp.issubdtype(jnp.result_type(leaves[name]), jnp.floating)]:
            raise UserError(f"{listed(whole)} cannot adapt: only floats have gradients. Leave it out in adapts.")
        return cls(predict, params, names)

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for name, leaf in named_leaves(self.params).items():
            digest.update(name.encode() + np.asarray(jnp.asarray(leaf)).tobytes())
        return digest.hexdigest()

    def network(self, method: Method) -> Network:
        return Network.of(self.predict, self.params, self.names)

    def num_classes(self, example: jax.ShapeDtypeStruct) -> int:
        one = jax.ShapeDtypeStruct((1, *example.shape), example.dtype)
        try:
            shape = jax.eval_shape(self.predict, self.params, one).shape
        except Exception as error:  # it is the user's own code
            raise UserError(f"predict fails on a batch of shape {one.shape}: {first_line(error)}") from error
        if len(shape) != 2 or shape[0] != 1 or shape[1] < 2:
            raise UserError(f"predict gives shape {shape} for one image. It must give logits [images, classes].")
        return shape[1]

    def prepare(self, images: Any) -> np.ndarray:
        """The arrays go to `predict` as they are, floats as float32."""
        try:
            stacked = np.asarray(images if hasattr(images, "shape") else [np.asarray(x) for x in _several(images)])
        except (ValueError, OSError) as error:
            raise UserError("The images must be readable and of one shape. None of this call was used.") from error
        if not jnp.issubdtype(stacked.dtype, jnp.number) or (stacked.ndim < 2 and stacked.size):
            raise UserError("The images must be numeric arrays, stacked or in a list. None of this call was used.")
        return stacked.astype(np.float32) if jnp.issubdtype(stacked.dtype, jnp.floating) else stacked


def _several(images: Any) -> Iterable[Any]:
    if isinstance(images, str | bytes) or not isinstance(images, Iterable):
        raise UserError(f"Expected a list or an array of images, not {type(images).__name__}. Open files with PIL.")
    return images


def _checked_image(image: Any) -> Image.Image | np.ndarray:
    if isinstance(image, Image.Image):
        return image
    if not hasattr(image, "shape"):
        raise ValueError(f"it is a {type(image).__name__}, not a PIL image or a uint8 array")
    array = np.asarray(image)
    if array.dtype != np.uint8:
        raise ValueError(f"it is {array.dtype}; give uint8 pixels from 0 to 255, not normalised")
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))):
        raise ValueError(f"its shape is {array.shape}; give [height, width, channels]")
    return array

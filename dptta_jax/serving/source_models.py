"""The two kinds of model that an `Adapter` takes: a checkpoint, and a user's own `predict(params, images)`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from dptta_jax.adapt.network import Predict
from dptta_jax.classifier import Classifier, class_index
from dptta_jax.config.schema import Config
from dptta_jax.data.images.decode import OpenImage, as_displayed, decoded_bytes, with_all_bits
from dptta_jax.data.images.depth import DeepImage, Depth, declared
from dptta_jax.data.images.preprocess import preprocess
from dptta_jax.data.labels.classes import SORTED, ClassIndex
from dptta_jax.errors import UserError, first_line
from dptta_jax.models.loading import load_model
from dptta_jax.models.model import Model
from dptta_jax.output import Output
from dptta_jax.serving.images import is_file, opened, several
from dptta_jax.storage.digests import digest_of
from dptta_jax.trees import PyTree, named_leaves

_NEARLY_BLACK = 64  # of 255: what 14 bits reach in 16


@dataclasses.dataclass(frozen=True)
class CheckpointModel:
    model: Model
    classes: tuple[int, ...] | None
    preprocessing: str
    white_level: int | None
    index: ClassIndex

    @classmethod
    def of(cls, config: Config) -> "CheckpointModel":
        assert config.model is not None
        model, data = load_model(config.model, *config.model_options), config.data
        if data.class_names == SORTED:
            raise UserError("An Adapter has no folders to sort. Give class_names as a list or a file.")
        index = class_index(model).with_names(data.class_names) if data.class_names else class_index(model)
        classes = None if data.classes is None or data.classes == "all" else index.subset(data.classes)
        return cls(model, classes, data.preprocess, data.white_level, index)

    @property
    def params(self) -> PyTree:
        return self.model.params

    @property
    def adaptable(self) -> list[str]:
        return self.model.trainable

    @property
    def class_names(self) -> tuple[str, ...]:
        """Of the classes in play."""
        return tuple(self.index.names[number] for number in self.classes or range(self.index.num_classes))

    def sha256(self) -> str:
        return self.model.sha256 + self.model.config_sha256

    def classifier(self, image: jax.ShapeDtypeStruct | None = None) -> Classifier:
        return Classifier.of(self.model, self.classes)

    def prepare(self, images: Any) -> np.ndarray:
        inputs, images = self.model.layout.inputs, several(images)
        if isinstance(images, np.ndarray | jax.Array) and images.ndim < 4:
            is_grey_batch = images.ndim == 3 and inputs.shape[2] == 1 and images.shape[2] > 4
            images = images if is_grey_batch else [images]
        prepared = []
        for position, given in enumerate(images):
            with opened(given, position) as image:
                image = _checked_image(image)
                scale_is_unknown = self.white_level is None and _has_no_scale(image)
                prepared.append(preprocess(image, inputs, self.preprocessing, self.white_level))
                if scale_is_unknown and 0 < prepared[-1].max() <= _NEARLY_BLACK:
                    raise ValueError(
                        "as 16-bit pixels it is nearly black; give the Adapter white_level, which is 4095 for 12 bits "
                        "and 65535 for 16"
                    )
        return np.stack(prepared) if prepared else np.zeros((0, *inputs.shape), np.uint8)


@dataclasses.dataclass(frozen=True, eq=False)
class OwnModel:
    predict: Predict
    params: PyTree = dataclasses.field(repr=False)
    class_names = index = None

    def __post_init__(self) -> None:
        if len(self.adaptable) < len(jax.tree.leaves(self.params)):
            raise UserError("Two parameters have the same dotted name. Rename one.")

    @property
    def adaptable(self) -> list[str]:
        return list(named_leaves(self.params))

    def leaves(self) -> dict[str, np.ndarray]:
        """In the types that JAX gives them."""
        return {name: np.asarray(jnp.asarray(leaf)) for name, leaf in named_leaves(self.params).items()}

    def sha256(self) -> str:
        return digest_of(self.leaves())

    def classifier(self, image: jax.ShapeDtypeStruct | None) -> Classifier:
        if image is None:  # nothing is known of it yet, so the fewest classes stand in
            return Classifier(self.predict, self.params, None, 2)
        one = jax.ShapeDtypeStruct((1, *image.shape), image.dtype)
        try:
            answer = jax.eval_shape(self.predict, self.params, one)
            shape = (answer.logits if isinstance(answer, Output) else answer).shape
        except Exception as error:  # it is the user's own code
            raise UserError(f"predict fails on a batch of shape {one.shape}: {first_line(error)}") from error
        if len(shape) != 2 or shape[0] != 1 or shape[1] < 2:
            raise UserError(f"predict gives shape {shape} for one image. It must give logits [images, classes].")
        return Classifier(self.predict, self.params, image, shape[1])

    def prepare(self, images: Any) -> np.ndarray:
        """The arrays go to `predict` as they are, floats as float32. A file gives upright uint8 pixels."""
        if not hasattr(images := several(images), "shape"):
            images = [_as_array(image, position) for position, image in enumerate(images)]
            if len({image.shape for image in images}) > 1:
                raise UserError("The images must be of one shape. None of this call was used.")
        stacked = np.asarray(images)
        if not jnp.issubdtype(stacked.dtype, jnp.number) or (stacked.ndim < 2 and stacked.size):
            raise UserError("The images must be numeric arrays, stacked or in a list. None of this call was used.")
        return stacked.astype(np.float32) if jnp.issubdtype(stacked.dtype, jnp.floating) else stacked


SourceModel = CheckpointModel | OwnModel


def _as_array(given: Any, position: int) -> np.ndarray:
    with opened(given, position) as image:
        if is_file(given) and not isinstance(image, np.ndarray):
            decoded_bytes(image := with_all_bits(image))
            image = as_displayed(image)
        return np.asarray(image)


def _has_no_scale(image: OpenImage) -> bool:
    """Whether it has 16 bits a value, and does not say how many of them are used."""
    if isinstance(image, DeepImage):
        return image.depth == Depth()
    return declared(image) == Depth() and image.mode != "F" if isinstance(image, Image.Image) else image.itemsize > 1


def _checked_image(image: Any) -> OpenImage:
    if isinstance(image, Image.Image | DeepImage):
        return image
    if not hasattr(image, "shape"):
        raise ValueError(f"it is a {type(image).__name__}, not a path, a file's bytes, a PIL image or a uint8 array")
    array = np.asarray(image)
    if array.dtype.kind != "u" or array.dtype.itemsize > 2:
        raise ValueError(f"it is {array.dtype}; give uint8 pixels from 0 to 255, or uint16, not normalised")
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))):
        raise ValueError(f"its shape is {array.shape}; give [height, width, channels]")
    return array

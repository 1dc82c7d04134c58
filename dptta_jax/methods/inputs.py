"""What a method is given: one image of the stream, the public images, and the model's parts."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax

from dptta_jax.output import Output
from dptta_jax.trees import PyTree


class Example(NamedTuple):
    """One image of the stream, and all that a method may know beside it.

    Attributes:
        image: float32 [height, width, channels] from 0 to 255, resized and cropped but not normalised. With a
            `predict` of your own, it is the array that you passed, as float32.
        output: the model's answer for it, with gradient.
        model: `model(image)` answers for any other view, with gradient.
        key: a JAX key for this image and step. It follows `seed`, and is no secret.
        public: what the objective's `prepare` returned.
        released: the state of the objective's `statistic`, from earlier steps alone.
        teacher: `teacher(image)` answers at the moving average of θ, with no gradient.
        blank: the mean logits of synthetic images, which show nothing, over the last few steps. It is None unless the
            objective has a guard and the images are uint8.
    """

    image: jax.Array
    output: Output
    model: Callable[[jax.Array], Output]
    key: jax.Array
    public: PyTree
    released: PyTree
    teacher: Callable[[jax.Array], Output]
    blank: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Anatomy:
    """The parts that all architectures share. A `predict` of your own has none but `tensors`.

    Attributes:
        tensors: all of the model's, by name.
        stem: the name of the first convolution's kernel, [out, channels, height, width].
        head: the name of the last linear layer, which has a `.weight` [outputs, features] and a `.bias`.
        mean, std: what the model normalises its pixels with, on a scale of 0 to 1.
    """

    tensors: dict[str, jax.Array] = dataclasses.field(default_factory=dict, repr=False)
    stem: str | None = None
    head: str | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()


FEW = 16  # images: enough to measure a scale
# Of `(model, image)`. `model(image)` is the source model, and `model(image, adapted)` takes other adapted tensors.
OfOneImage = Callable[[Callable[..., Output], jax.Array], PyTree]


@dataclasses.dataclass(frozen=True)
class Public:
    """Public images, and the source model to look at them with.

    Attributes:
        batch_means: `batch_means(function)` yields, for each batch, the mean of `function(model, image)` over the
            images for which it is finite, and their count.
        adapted: the tensors that adapt, by name, at their source values.
        synthetic: no public images were named, so these are random shapes with the spectrum of photos.
        first: `first(count)` gives that many of the images, or all if there are fewer.
    """

    batch_means: Callable[[OfOneImage], Iterator[tuple[PyTree, int]]]
    adapted: dict[str, jax.Array] = dataclasses.field(repr=False)
    anatomy: Anatomy
    synthetic: bool
    first: Callable[[int], np.ndarray]

    def mean(self, function: OfOneImage, enough: float = math.inf) -> PyTree:
        """The mean of `function(model, image)` over all the images, or over the first batches that hold `enough`."""
        mean, seen = None, 0
        for batch, count in self.batch_means(function):
            seen += count
            mean = batch if mean is None else optax.incremental_update(batch, mean, count / seen)
            if seen >= enough:
                break
        return mean

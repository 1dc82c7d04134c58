"""What a recipe and its phases are given: facts, one image of the stream, releases, public images, and the model."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dptta_jax.output import Output
from dptta_jax.trees import PyTree

Tensors = Mapping[str, Any]  # arrays by their dotted names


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


@dataclasses.dataclass(frozen=True, eq=False)
class Anatomy:
    """The parts that all architectures share. A `predict` of your own has none but `tensors`.

    Attributes:
        tensors: all of the model's, by name.
        stem: the name of the first convolution's kernel, [out, channels, height, width].
        head: the name of the last linear layer, which has a `.weight` [outputs, features] and a `.bias`.
        mean, std: what the model normalises its pixels with, on a scale of 0 to 1.
        classes: the model's classes that are in play; None for all.
        batch_norms: `batch_norms()` gives each BatchNorm layer's name and eps, in the order in which they run.
    """

    tensors: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    stem: str | None = None
    head: str | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    classes: tuple[int, ...] | None = None
    batch_norms: Callable[[], Mapping[str, float]] = dict

    def logits_of(self, outputs: jax.Array) -> jax.Array:
        """From the head's outputs to the logits in play. One output z stands for the two logits 0 and z."""
        logits = jnp.concatenate([jnp.zeros_like(outputs), outputs], -1) if outputs.shape[-1] == 1 else outputs
        return logits if self.classes is None else logits[..., np.asarray(self.classes)]


@dataclasses.dataclass(frozen=True)
class Facts:
    """What a recipe may choose its phases by. All of it is public.

    Attributes:
        image: the shape and type of one image, as the model takes it.
        images: how many the recipe will be run on; None in an `Adapter`.
        online: rounds take the next arrivals, each with the whole budget. Otherwise they reread a folder.
        noise_multiplier: σ for one release of each image; 0 without noise.
        has_public_data: the public images are real ones of the model's own kind, and not synthetic.
        class_names: of the classes in play; None for a `predict` of your own.
        version: of the recipe: its latest, or the one that a stored run or `Adapter` began with.
        class_mix: the share of each class in play, as the user has stated it; None if it is unknown.
    """

    anatomy: Anatomy
    image: jax.ShapeDtypeStruct | None
    images: int | None
    online: bool
    noise_multiplier: float
    batch_size: int
    has_public_data: bool
    class_names: tuple[str, ...] | None = None
    version: int = 1
    class_mix: tuple[float, ...] | None = None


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
        first: `first(count)` gives that many of the images, or all if there are fewer.
    """

    batch_means: Callable[[OfOneImage], Iterator[tuple[PyTree, int]]]
    adapted: dict[str, jax.Array] = dataclasses.field(repr=False)
    anatomy: Anatomy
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


def is_blank(pixels: jax.Array) -> jax.Array:
    """Whether an image, from 0 to 255, is of one colour; or is black or white but for a sensor's noise."""
    pixels = pixels.astype(jnp.float32)
    contrast, is_extreme = pixels.std(range(min(pixels.ndim, 2))).mean(), jnp.abs(pixels.mean() - 127.5) > 119
    return contrast < jnp.where(is_extreme, 4.0, 0.5)


class Observation(Protocol):
    """One image, as a query's `measure` sees it. What it does not read is not computed.

    The three outputs are cached between rounds, also when the head has changed. A query that reads nothing else costs
    no further pass through the model.
    """

    @property
    def image(self) -> jax.Array:
        """As `Example.image`."""

    @property
    def output(self) -> Output:
        """The candidate model's logits and features."""

    @property
    def kept_output(self) -> Output:
        """The kept model's."""

    @property
    def source_output(self) -> Output:
        """The source model's."""

    @property
    def is_blank(self) -> jax.Array:
        """Whether it shows nothing, as a black or a white frame does. Cached too."""

    @property
    def key(self) -> jax.Array:
        """A JAX key for this image and round. It follows `seed`, and is no secret."""

    def model(self, image: jax.Array, tensors: Tensors | None = None) -> Output:
        """The candidate's answer for any view, with `tensors` laid over it."""

    def kept_model(self, image: jax.Array) -> Output:
        """The kept model's answer for any view."""

    def norm_inputs(self, tensors: Tensors | None = None) -> dict[str, jax.Array]:
        """The input of each of the candidate's norms, by layer, with the channels last."""


class Release(NamedTuple):
    """What a round found.

    Attributes:
        mean: of the clipped measures, with noise. An unreadable image counts as zeros, and each of k copies as 1/k.
        noise: the standard deviation of the noise in each value.
        images: what the sum was divided by.
    """

    mean: PyTree
    noise: float
    images: int


@dataclasses.dataclass(frozen=True, eq=False)
class Context:
    """What a phase knows on the host. All of it is public, or follows from releases.

    Attributes:
        anatomy: its `tensors` are the source model's.
        candidate, kept: all the tensors of each model, by name.
        reports: the latest `report` of each phase that has run, by its name, with its `outcome`.
        public_images: `public_images(count)` gives up to 64 of `public_data`, or else synthetic ones.
        predict: `predict(images, tensors)` gives the `Output` for public images, with `tensors` laid over the
            candidate. It needs no further compilation.
    """

    anatomy: Anatomy
    num_classes: int
    candidate: Tensors = dataclasses.field(repr=False)
    kept: Tensors = dataclasses.field(repr=False)
    reports: Mapping[str, Mapping[str, Any]]
    public_images: Callable[[int], np.ndarray]
    predict: Callable[..., Output]

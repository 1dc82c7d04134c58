"""Runs an objective's `prepare`, and starts its statistics, on public images or on synthetic ones."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh

from dptta_jax.adapt.adaptation import Adaptation, Current, Prepared
from dptta_jax.adapt.dynamics import dynamics_of
from dptta_jax.adapt.guard import GUARD_IMAGES, Reference, logits_at
from dptta_jax.adapt.network import Network
from dptta_jax.calibration.synthetic import dead_leaves
from dptta_jax.devices.mesh import BY_IMAGE, DATA_AXIS, REPLICATED
from dptta_jax.devices.microbatch import map_in_slices
from dptta_jax.devices.programs import Batch, compile_sharded, put_batch
from dptta_jax.errors import UserError
from dptta_jax.methods.inputs import FEW, OfOneImage, Public
from dptta_jax.methods.records import Objective
from dptta_jax.output import Output
from dptta_jax.privacy.devices import psum_once
from dptta_jax.trees import PyTree

Batches = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]  # images, and which are real
_UNUSABLE = "None of the public images could be used. Give readable, clean images as public_data."


def synthetic_images(image: jax.ShapeDtypeStruct, count: int = FEW) -> np.ndarray:
    """From 0 to 255. Any shape that is no picture's gets random textures, whose amplitude falls with the frequency."""
    if len(image.shape) == 3 and image.shape[2] in (1, 3):
        return dead_leaves(*image.shape[:2], count)[..., : image.shape[2]].astype(image.dtype)
    rng, axes = np.random.default_rng(0), tuple(range(1, min(len(image.shape), 2) + 1))
    grids = np.meshgrid(*(np.fft.fftfreq(image.shape[axis - 1]) for axis in axes), indexing="ij")
    falloff = 1 / np.maximum(np.linalg.norm(grids, axis=0), 1 / image.shape[0])
    grey = rng.standard_normal((count, *falloff.shape, *[1] * (len(image.shape) - len(axes))))
    spectrum = np.fft.fftn(grey + 0.3 * rng.standard_normal((count, *image.shape)), axes=axes)
    textures = np.fft.ifftn(spectrum * falloff.reshape(grey.shape[1:]), axes=axes).real
    return (115 + 60 * textures / textures.std()).clip(0, 255).astype(image.dtype)


def in_batches(images: np.ndarray, size: int) -> Batches:
    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(images), size):
            slots = np.arange(start, start + size)
            yield images[np.minimum(slots, len(images) - 1)], slots < len(images)

    return batches


def first_images(batches: Batches, count: int) -> np.ndarray:
    if not (found := list(itertools.islice((one for images, real in batches() for one in images[real]), count))):
        raise UserError(_UNUSABLE)
    return np.stack(found)


def public_view(
    network: Network, params: PyTree, image: jax.ShapeDtypeStruct, batches: Batches | None, microbatch: int, mesh: Mesh
) -> Public:
    """`params` are on `mesh`. Without `batches`, the images are made up."""

    read = batches or (lambda: in_batches(synthetic_images(image), FEW)())

    def batch_means(function: OfOneImage) -> Iterator[tuple[PyTree, int]]:
        summed, found = _compile_sum(network, function, microbatch, mesh), False
        for images, real in read():
            total, count = jax.device_get(summed(params, put_batch(images, real, mesh)))
            if count:
                found = True
                yield jax.tree.map(functools.partial(np.multiply, 1 / count), total), int(count)
        if not found:
            raise UserError(_UNUSABLE)

    return Public(
        batch_means,
        jax.device_put(network.tensors(network.source)),
        network.anatomy_of(params, {}),
        functools.partial(first_images, read),
    )


def prepare(
    objective: Objective, public: Public, network: Network, params: PyTree, image: jax.ShapeDtypeStruct
) -> Prepared:
    starts = tuple(statistic.init(public) if statistic.init else None for statistic in objective.statistics)
    reference = _guards_reference(public, network, params, image) if objective.guard else None
    return jax.device_get(Prepared(objective.prepare(public) if objective.prepare else None, starts, reference))


def joined(
    network: Network, objective: Objective, prepared: Prepared, params: PyTree, image: jax.ShapeDtypeStruct
) -> Adaptation:
    """Finds the shape of each statistic, and starts at zeros those that have no `init`."""
    dynamics = dynamics_of(objective)
    if not objective.statistics:
        return Adaptation(network, objective, dynamics, prepared)

    def measure(params: PyTree, image: jax.Array) -> list[PyTree]:
        starts = tuple(jnp.float32(0) if start is None else start for start in prepared.starts)
        unstarted = Adaptation(network, objective, dynamics, prepared._replace(starts=starts))
        output = network.output(params, {}, image)
        return Current(unstarted, params, unstarted.start()).measure(image, jax.random.key(0), output)

    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), jax.eval_shape(measure, params, image))
    starts = tuple(zero if start is None else start for zero, start in zip(zeros, prepared.starts, strict=True))
    return Adaptation(network, objective, dynamics, prepared._replace(starts=starts), tuple(zeros))


def _guards_reference(public: Public, network: Network, params: PyTree, image: jax.ShapeDtypeStruct) -> Reference:
    """Its images are public ones only where the range of the pixels is not known, so that none can be synthesised."""
    images = synthetic_images(image)[:GUARD_IMAGES] if image.dtype == np.uint8 else public.first(GUARD_IMAGES)
    return Reference(images, jax.jit(functools.partial(logits_at, network))(params, network.source, images))


def _compile_sum(network: Network, function: OfOneImage, microbatch: int, mesh: Mesh) -> Callable[..., PyTree]:
    def summed(params: PyTree, batch: Batch) -> tuple[PyTree, jax.Array]:
        def model(image: jax.Array, adapted: dict[str, jax.Array] | None = None) -> Output:
            return network.output(params, adapted or {}, image)

        def one(image: jax.Array, real: jax.Array) -> tuple[PyTree, jax.Array]:
            value = jax.tree.map(jnp.float32, function(model, image))
            usable = real & jnp.isfinite(ravel_pytree(value)[0]).all()
            return jax.tree.map(lambda leaf: jnp.where(usable, leaf, 0), value), jnp.float32(usable)

        values = map_in_slices(one, (batch.images, batch.real), microbatch)
        return psum_once(jax.tree.map(lambda leaf: leaf.sum(0), values), DATA_AXIS)

    return compile_sharded(summed, mesh, (REPLICATED, BY_IMAGE), REPLICATED)

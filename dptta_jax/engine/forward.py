"""The model's answers under any overlay, from one compiled program, and cached for a folder that is read again.

The cache is as sensitive as the images. It is never written anywhere, so a run that resumes fills it again.
"""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from dptta_jax.adapt.network import output_of
from dptta_jax.classifier import Classifier
from dptta_jax.devices.mesh import BY_IMAGE, REPLICATED, fetch, place
from dptta_jax.devices.programs import Batch, compile_predict, compile_sharded, put_batch
from dptta_jax.engine.state import Arrivals, Overlay, differing
from dptta_jax.methods.inputs import Tensors, is_blank
from dptta_jax.output import Output
from dptta_jax.trees import PyTree, map_named

_BACKBONES = 3  # cached at once: the source's, the kept one and the candidate's
_MOST_BYTES = 256 * 2**20  # for each. The batches beyond are computed in every round


class Seen(NamedTuple):
    """Of a batch."""

    output: Output
    is_blank: jax.Array
    weight: jax.Array


class _Backbone(NamedTuple):
    """All of an overlay but its head."""

    tensors: Tensors
    params: PyTree
    cache: dict[int, Seen]


class Forward:
    def __init__(self, classifier: Classifier, mesh: Mesh, params: PyTree, microbatch: int, batch_size: int) -> None:
        """`params` are the classifier's, on `mesh`."""
        self.classifier, self.mesh, self.microbatch, self.batch_size = classifier, mesh, microbatch, batch_size
        self._source, anatomy = params, classifier.anatomy
        self._head = [f"{anatomy.head}.{name}" for name in ("weight", "bias")] if anatomy.head else []
        self._folder: Hashable = None
        self._backbones: list[_Backbone] = []
        self._batches: dict[int, Batch] = {}

        def answer(params: PyTree, image: jax.Array) -> tuple[Output, jax.Array]:
            blank = is_blank(image) if image.dtype == np.uint8 else image.min() == image.max()
            return output_of(classifier.predict, params, image), blank

        def with_head(change: list[jax.Array], output: Output) -> Output:
            weight, bias = change
            added = jnp.dot(output.features, weight.reshape(len(weight), -1).T, precision="highest") + bias
            return output._replace(logits=output.logits + anatomy.logits_of(added))

        self._answer = compile_predict(answer, microbatch, mesh)
        self._with_head = compile_sharded(with_head, mesh, (REPLICATED, BY_IMAGE), BY_IMAGE)
        self.params = functools.lru_cache(maxsize=4)(lambda overlay: self.laid_over(overlay.tensors))
        self._parts = functools.lru_cache(maxsize=4)(self._split)

    def laid_over(self, tensors: Tensors) -> PyTree:
        """All the parameters. Those that are the source's are not copied."""
        on_host = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, np.ndarray)}
        return map_named(({**tensors} | place(on_host, self.mesh, REPLICATED)).get, self._source)

    def seen(self, overlay: Overlay, arrivals: Arrivals) -> Seen:
        if arrivals.place is None:
            return self._computed(self.params(overlay), arrivals)
        tensors, head = self._parts(overlay)
        _, params, cache = self._backbone(tensors)
        seen = cache.get(arrivals.place) or self._computed(params, arrivals)
        if len(cache) * sum(leaf.nbytes for leaf in jax.tree.leaves(seen)) < _MOST_BYTES:
            cache[arrivals.place] = seen
        return seen if head is None else seen._replace(output=self._with_head(head, seen.output))

    def decoded_once(self, arrivals: Arrivals, folder: int | None) -> Arrivals:
        """With the pixels cached too, if a folder of so many batches fits."""
        image, place = self.classifier.image, arrivals.place
        if place is None or not folder or folder * self.batch_size * image.size * image.dtype.itemsize > _MOST_BYTES:
            return arrivals
        return arrivals._replace(
            load=lambda: self._batches.get(place) or self._batches.setdefault(place, arrivals.load())
        )

    def predict(self, images: np.ndarray, tensors: Tensors) -> Any:
        """An `Output` of NumPy arrays, with nothing cached."""
        params, outputs = self.laid_over(tensors), []
        for start in range(0, len(images), self.batch_size):
            slots = np.arange(start, start + self.batch_size)
            batch = put_batch(images[slots % len(images)], slots < len(images), self.mesh)
            outputs.append([part[: self.batch_size] for part in fetch(self._answer(params, batch.images)[0])])
        return Output._make(np.concatenate(parts)[: len(images)] for parts in zip(*outputs, strict=True))

    def cache_for(self, folder: Hashable) -> None:
        """Says whose batches the numbers are from now on. What is cached of another folder goes."""
        if folder != self._folder:
            self._folder, self._backbones, self._batches = folder, [], {}

    def _computed(self, params: PyTree, arrivals: Arrivals) -> Seen:
        batch = arrivals.load()
        output, blank = self._answer(params, batch.images)
        return Seen(output, blank, batch.weight)

    def _split(self, overlay: Overlay) -> tuple[Tensors, Any]:
        """The overlay without the head, and what it adds to the head, which is linear in the cached features."""
        source, tensors = self.classifier.anatomy.tensors, dict(overlay.tensors)
        if not any(name in tensors for name in self._head):
            return tensors, None
        change = [np.float32(tensors.pop(name, source[name])) - np.float32(source[name]) for name in self._head]
        return tensors, place(change, self.mesh, REPLICATED)

    def _backbone(self, tensors: Tensors) -> _Backbone:
        def is_same(other: Tensors) -> bool:
            return other is tensors or (other.keys() == tensors.keys() and not differing(tensors, other))

        found = next((known for known in reversed(self._backbones) if is_same(known.tensors)), None)
        latest = found._replace(tensors=tensors) if found else _Backbone(tensors, self.laid_over(tensors), {})
        known = [*(one for one in self._backbones if one is not found), latest]
        # The source's stays, since a run ends by comparing with it.
        self._backbones = sorted(known, key=lambda one: not one.tensors)[-_BACKBONES:]
        return latest

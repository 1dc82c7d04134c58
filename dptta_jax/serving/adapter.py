"""`Adapter`: a classifier that adapts privately to the images that it is asked about."""

import copy
import os
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from dptta_jax.adapt.network import Predict
from dptta_jax.errors import UserError
from dptta_jax.health.assessment import assess
from dptta_jax.health.sampling import NO_SAMPLE
from dptta_jax.methods.phases import Recipe
from dptta_jax.methods.records import Method
from dptta_jax.serving.adapted_model import log_notes
from dptta_jax.serving.calls import Call
from dptta_jax.serving.forks import check_not_forked
from dptta_jax.serving.images import file_id, label_columns, several
from dptta_jax.serving.opening import new_model, restored_model
from dptta_jax.serving.options import Adapts
from dptta_jax.serving.saved import read_saved
from dptta_jax.trees import PyTree, map_named
from dptta_jax.verdict.answers import Answers
from dptta_jax.verdict.comparison import compare


class Adapter:
    """Answers each call at once, and takes one step each time `batch_size` images have arrived. Thread-safe.

    In mode `dp`, the default, the adapted parameters are (ε, δ)-DP for replacing any one image, however long the
    stream and however often it comes, provided that any `ids` are true. An image's own logits are not.

    >>> adapter = Adapter(model="demo", method="tent", epsilon=10)
    >>> adapter(np.zeros((3, 28, 28, 1), np.uint8), ids=["a.png", "b.png", "a.png"]).shape
    (3, 10)
    >>> adapter.counts
    {'images': 2, 'repeats': 1, 'steps': 0}

    Args:
        model: a file of weights, a folder, a hub id, or "demo". The default is the paper's ViT-B/16.
        method: a method's name, or a `Method` or `Recipe` of your own.
        predict, params: in place of `model`, any JAX model: `predict(params, images)` gives logits, or an `Output`.
        adapts: which tensors adapt: names and patterns, as the config's field, or a function that is asked about
            each dotted name in `params`. A `predict` of your own needs it.
        **options: these fields of the command line, without `data.` or `method.`: mode, epsilon, delta,
            noise_multiplier, noise, noise_seed, max_appearances, learning_rate, clip_norm, pull, equaliser, presets,
            public_data, batch_size, seed, dtype, image_size, microbatch, backward_tokens, preprocess, classes,
            class_names, white_level, architecture, input_mean, input_std, input_resize, class_mix (also as a dict),
            and the method's own. `public_data` (or `fisher_data`) may also be a list of public images.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        method: str | Method | Recipe = "tent",
        *,
        predict: Predict | None = None,
        params: PyTree = None,
        adapts: Adapts | None = None,
        **options: Any,
    ) -> None:
        check_not_forked()
        self._model = new_model(model, method, predict, params, adapts, options)
        log_notes(self._model.notes)

    def __call__(self, images: Any, ids: Any = None) -> np.ndarray:
        """Logits [images, classes] for paths, files' bytes, PIL images or HWC arrays, which then join the stream.

        `ids` names each image's record. One that has been learnt from `max_appearances` times is answered, takes no
        slot and teaches nothing. Without `ids`, a picture is known by its pixels and learnt from once, which costs
        some more noise. If any image is bad, or the call is interrupted, none of its images is used.
        """
        check_not_forked()
        images = several(images)
        files = [] if ids is not None or hasattr(images, "shape") else list(map(file_id, images))
        prepared = self._model.source.prepare(images)
        call = Call(prepared, self._model.hashes(prepared, ids, files))
        return self._model.session_for(prepared).calls.answer(call) if len(prepared) else self._no_logits()

    def predict(self, images: Any, *, source: bool = False) -> np.ndarray:
        """Logits, with no update and no privacy spent. With `source`, those of the model as it was given."""
        check_not_forked()
        if not len(prepared := self._model.source.prepare(images)):
            return self._no_logits()
        session = self._model.session_for(prepared)
        return session.feeder.predict(session.calls.current().at, prepared, source)

    def compare(self, images: Any, labels: Iterable[Any]) -> dict[str, Any]:
        """Whether the adapted model is `better` than its source on labelled images, `worse`, or that is `unclear`.

        It gives the `comparison` record of `results.json`, which is not private, and learns nothing. `labels` has a
        name or a column of the logits for each image. Use images that the `Adapter` has not learnt from.
        """
        check_not_forked()
        if not len(prepared := self._model.source.prepare(images)):
            raise UserError("There are no images to compare the models on. Give some, with their labels.")
        session = self._model.session_for(prepared)
        names = self.label_names or list(map(str, range(session.classifier.num_classes)))
        columns, at = label_columns(labels, names, len(prepared)), session.calls.current().at
        source, adapted = (Answers.of(session.feeder.predict(at, prepared, source)) for source in (True, False))
        return compare(columns, source, adapted, names)

    def flush(self) -> None:
        """Learns from the pending images now, if there are any. That adds a whole release's noise."""
        if session := self._model.session:
            session.flush()

    def reset(self) -> None:
        """Goes back to the source model, with fresh noise, and forgets the pending images. Other counts stay."""
        if session := self._model.session:
            session.reset()

    @property
    def pending(self) -> int:
        """How many images are waiting for their batch, or their round, to fill."""
        return session.calls.current().at.pending if (session := self._model.session) else 0

    @property
    def counts(self) -> dict[str, int]:
        """The `images` that took a slot, the `repeats` that `ids=` kept out, and the `steps`, over its whole life."""
        return self._model.counts

    @property
    def health(self) -> dict[str, Any]:
        """As in `results.json`, from a sample of the latest images. It needs no labels, and is not private."""
        if session := self._model.session:
            return session.health(session.calls.current(), self._model.source.class_names)
        return assess(NO_SAMPLE, 0.0)

    @property
    def phases(self) -> list[dict[str, Any]]:
        """What each phase of the recipe did when it last ran, as in `results.json`."""
        return copy.deepcopy(list(session.calls.current().at.state.reports)) if (session := self._model.session) else []

    @property
    def params(self) -> PyTree:
        """All the model's parameters, as they are now."""
        return map_named(self._model.tensors.get, self._model.source.params)

    @property
    def privacy(self) -> dict[str, Any] | None:
        """The statement of the model's whole history, as in `results.json`; None without a guarantee."""
        return copy.deepcopy(self._model.provenance.privacy)

    @property
    def history(self) -> dict[str, Any]:
        """The stages that the model has been through, this one included, as in `results.json`."""
        return copy.deepcopy(self._model.provenance.history)

    @property
    def notes(self) -> list[str]:
        """What the command line would print of this model and these options. Each was also logged as a warning."""
        return list(self._model.notes)

    @property
    def config(self) -> dict[str, Any]:
        """The resolved config, as in `results.json`."""
        return self._model.recipe.config.model_dump()

    @property
    def label_names(self) -> list[str] | None:
        """The name of each column of the logits; None for your own `predict`."""
        return list(names) if (names := self._model.source.class_names) else None

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Writes the adapted model in the layout that it came in, with its privacy statement, to a folder or URL."""
        self._model.export(os.fspath(folder))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves the adapted state and the counts into the folder `path`, without pending images or noise state.

        It replaces only a save that this `Adapter` made, or that it descends from.
        """
        self._model.save(path)

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        *,
        model: str | os.PathLike[str] | None = None,
        method: str | Method | Recipe | None = None,
        predict: Predict | None = None,
        params: PyTree = None,
        learning_rate: float | None = None,
    ) -> "Adapter":
        """Carries on from `save`, in a new noise epoch, and at a new `learning_rate` if one is given.

        Code is not saved: give your own `method`, or your own `predict` and source `params`, again. Give `model` if
        the checkpoint has moved.
        """
        check_not_forked()
        adapter = cls.__new__(cls)
        adapter._model = restored_model(read_saved(path), model, method, predict, params, learning_rate)
        log_notes(adapter._model.notes)
        return adapter

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Adapter cannot be copied or pickled: both would add the same noise. Use save and restore.")

    def _no_logits(self) -> np.ndarray:
        return np.zeros((0, session.classifier.num_classes if (session := self._model.session) else 0), np.float32)

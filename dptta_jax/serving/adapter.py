"""`Adapter`: a classifier that adapts privately to the images that it is asked about."""

import copy
import dataclasses
import logging
import os
import threading
from typing import Any, NoReturn

import jax
import numpy as np

from dptta_jax import build
from dptta_jax.adapt.network import Predict
from dptta_jax.classifier import chosen_tensors
from dptta_jax.config.method import method_for
from dptta_jax.config.recipe import Recipe, Survey
from dptta_jax.config.unread import unread_fields
from dptta_jax.errors import UserError
from dptta_jax.health import assessment as health
from dptta_jax.methods.records import Method
from dptta_jax.models.hub import PAPER_MODEL
from dptta_jax.privacy.history import describe_history
from dptta_jax.privacy.statement import with_count
from dptta_jax.serving.desk import Books, Call
from dptta_jax.serving.forks import check_not_forked
from dptta_jax.serving.ledger import Ledger
from dptta_jax.serving.lineage import Lineage
from dptta_jax.serving.options import Adapts, adapter_config, adapter_recipe, with_adapts
from dptta_jax.serving.restoring import restored
from dptta_jax.serving.saved import Saved, read_saved, write_saved
from dptta_jax.serving.session import Session, public_batches
from dptta_jax.serving.subjects import Checkpoint, OwnModel
from dptta_jax.storage.exports import Provenance, earlier_stages, export_into
from dptta_jax.trees import PyTree, map_named

_log = logging.getLogger("dptta_jax")


class Adapter:
    """Answers each call at once, and takes one step each time `batch_size` images have arrived. Thread-safe.

    In mode `dp`, the default, the adapted parameters are (ε, δ)-DP for replacing any one image, however long the
    stream, provided that no record is learnt from more than `max_appearances` times. An image's own logits are not.

    >>> adapter = Adapter(model="demo", method="tent", epsilon=10)
    >>> adapter(np.zeros((3, 28, 28, 1), np.uint8), ids=["a.png", "b.png", "a.png"]).shape
    (3, 10)
    >>> adapter.counts
    {'images': 2, 'repeats': 1, 'steps': 0}

    Args:
        model: a hub id, a folder, or "demo". The default is the paper's ViT-B/16.
        method: a method's name ("auto" has nothing to tune), or a `Method` of your own.
        predict, params: in place of `model`, any JAX model: `predict(params, images)` gives logits, or an `Output`.
        adapts: which tensors adapt: names and patterns, as the config's field, or a function that is asked about
            each dotted name in `params`. A `predict` of your own needs it.
        **options: these fields of the command line, without `data.` or `method.`: mode, epsilon, delta,
            noise_multiplier, noise, noise_seed, max_appearances, learning_rate, clip_norm, pull, equaliser, presets,
            public_data, batch_size, seed, dtype, image_size, microbatch, backward_tokens, preprocess, classes,
            class_names, white_level, and the method's own. `public_data` (or `fisher_data`) may also be a list of
            public images.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        method: str | Method = "tent",
        *,
        predict: Predict | None = None,
        params: PyTree = None,
        adapts: Adapts | None = None,
        **options: Any,
    ) -> None:
        check_not_forked()
        is_own = predict is not None or params is not None
        if is_own and (model is not None or predict is None or params is None or adapts is None):
            raise UserError("Give either model=, or all of predict=, params= and adapts=.")
        public = None
        for name in ("fisher_data", "public_data"):
            if not isinstance(options.get(name), str | os.PathLike | None):
                public, options[name] = options[name], "images given in the call"
        config = adapter_config(None if is_own else model or PAPER_MODEL, method, options)
        subject = OwnModel(predict, params) if predict else Checkpoint.of(config)
        own = method if isinstance(method, Method) else None
        public = None if public is None else subject.prepare(public)
        num_classes, survey = _surveyed(subject, own, public)
        recipe = adapter_recipe(with_adapts(config, adapts, subject.adaptable), num_classes, own, survey)
        if isinstance(subject, OwnModel):
            chosen_tensors(method_for(recipe.config, num_classes, own).objective, params, None)
        if recipe.is_borrowed:
            _log.warning("Using %s.", recipe.describe_steps())
        elif recipe.by_rule:
            _log.info("Using %s.", recipe.describe_steps())
        self._set_up(subject, recipe, own, public, None)
        self._note(*unread_fields(config, recipe.config))

    def _set_up(
        self, subject: Checkpoint | OwnModel, recipe: Recipe, own: Method | None, public: Any, saved: Saved | None
    ) -> None:
        self._subject, self._recipe, self._own, self._public = subject, recipe, own, public
        self._lock, self._epoch = threading.Lock(), saved.about["epoch"] + 1 if saved else 0
        self._ledger = Ledger(saved.ledger if saved else None)
        self._started: Session | None = None  # a user's own model has none until its first images show their shape
        self._lineage, self._saving = Lineage(saved.about["lineage"] if saved else None), threading.Lock()
        earlier = saved.about.get("earlier") if saved else None
        if earlier is None and isinstance(subject, Checkpoint) and recipe.config.model:
            earlier = earlier_stages(recipe.config.model, subject.model.sha256)
        self._earlier, self._notes = tuple(earlier or ()), list[str]()
        self._note(*(subject.model.layout.notes if isinstance(subject, Checkpoint) else ()))
        self._note(*(self._provenance.privacy or {}).get("caveats", ()))
        if earlier:
            self._note(describe_history(self._provenance.history))
        if saved and saved.about["example"]:
            classifier = subject.classifier(jax.ShapeDtypeStruct(*saved.about["example"]))
            self._started = Session(classifier, recipe, own, None, self._ledger, saved, self._epoch)
        elif isinstance(subject, Checkpoint) or public is not None:
            self._session_for(subject.prepare([]) if public is None else public)

    def _note(self, *notes: str) -> None:
        for note in notes:
            _log.warning("%s", note)
        self._notes += notes

    def __call__(self, images: Any, ids: Any = None) -> np.ndarray:
        """Logits [images, classes] for uint8 or uint16 HWC arrays or PIL images, which then join the stream.

        `ids` names each image's record. One that has been learnt from `max_appearances` times is answered, takes no
        slot and teaches nothing. If any image is bad, or the call is interrupted, none of its images is used.
        """
        check_not_forked()
        prepared = self._subject.prepare(images)
        call = Call(prepared, [None] * len(prepared) if ids is None else self._ledger.hashes(ids, len(prepared)))
        return self._session_for(prepared).desk.answer(call) if len(prepared) else self._no_logits()

    def predict(self, images: Any, *, source: bool = False) -> np.ndarray:
        """Logits, with no update and no privacy spent. With `source`, those of the model as it was given."""
        check_not_forked()
        if not len(prepared := self._subject.prepare(images)):
            return self._no_logits()
        session = self._session_for(prepared)
        return session.online.predict(session.desk.books().at, prepared, source)

    def flush(self) -> None:
        """Takes a padded step on the pending images, if there are any."""
        if session := self._session:
            session.desk.change(lambda books: books._replace(at=session.online.flush(books.at)))

    def reset(self) -> None:
        """Goes back to the source model, with fresh noise, and forgets the pending images. Other counts stay."""
        if session := self._session:
            session.reset()

    @property
    def pending(self) -> int:
        """How many images are waiting for their batch to fill."""
        return session.desk.books().at.filled if (session := self._session) else 0

    @property
    def counts(self) -> dict[str, int]:
        """The `images` that took a slot, the `repeats` that `ids=` kept out, and the `steps`, over its whole life."""
        return _counts(session.desk.books() if (session := self._session) else None)

    @property
    def health(self) -> dict[str, Any]:
        """As in `results.json`, from a sample of the latest images. It needs no labels, and is not private."""
        if session := self._session:
            return session.health(session.desk.books())
        return health.assess(health.Sample(*np.zeros((3, 0), int)), 0.0)

    @property
    def params(self) -> PyTree:
        """All the model's parameters, as they are now."""
        return map_named(self._adapted().get, self._subject.params)

    @property
    def privacy(self) -> dict[str, Any] | None:
        """The statement of the model's whole history, as in `results.json`; None without a guarantee."""
        return copy.deepcopy(self._provenance.privacy)

    @property
    def history(self) -> dict[str, Any]:
        """The stages that the model has been through, this one included, as in `results.json`."""
        return copy.deepcopy(self._provenance.history)

    @property
    def notes(self) -> list[str]:
        """What the command line would print of this model and these options. Each was also logged as a warning."""
        return list(self._notes)

    @property
    def config(self) -> dict[str, Any]:
        """The resolved config, as in `results.json`."""
        return self._recipe.config.nested()

    @property
    def label_names(self) -> list[str] | None:
        """The name of each column of the logits; None for your own `predict`."""
        if isinstance(self._subject, OwnModel):
            return None
        names = self._subject.names
        return [names[index] for index in self._subject.classes or range(len(names))]

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Writes the adapted model in the layout that it came in, with its privacy statement, to a folder or URL."""
        if isinstance(self._subject, OwnModel):
            raise UserError("Only a model given as model= can be exported. Save adapter.params your own way.")
        export_into(os.fspath(folder), self._subject.model, self._adapted(), self._provenance)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves the adapted state and the counts into the folder `path`, without pending images or noise state.

        It replaces only a save that this `Adapter` made, or that it descends from.
        """
        check_not_forked()
        with self._saving:  # so that saves are numbered in the order of their content
            write_saved(path, self._snapshot, self._provenance.is_releasable)

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        *,
        model: str | os.PathLike[str] | None = None,
        method: str | Method | None = None,
        predict: Predict | None = None,
        params: PyTree = None,
        learning_rate: float | None = None,
    ) -> "Adapter":
        """Carries on from `save`, in a new noise epoch, and at a new `learning_rate` if one is given.

        Code is not saved: give your own `method`, or your own `predict` and source `params`, again. Give `model` if
        the checkpoint has moved.
        """
        check_not_forked()
        saved, adapter = read_saved(path), cls.__new__(cls)
        subject, recipe = restored(saved, model, method, predict, params, learning_rate)
        adapter._set_up(subject, recipe, method if isinstance(method, Method) else None, None, saved)
        return adapter

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Adapter cannot be copied or pickled: both would add the same noise. Use save and restore.")

    @property
    def _provenance(self) -> Provenance:
        privacy = with_count(self._recipe.privacy, self.counts["images"])
        return Provenance(dataclasses.replace(self._recipe, privacy=privacy), self._earlier)

    @property
    def _session(self) -> Session | None:
        check_not_forked()
        return self._started

    def _session_for(self, images: np.ndarray) -> Session:
        image = jax.ShapeDtypeStruct(images.shape[1:], images.dtype)
        with self._lock:
            if self._started is None:
                classifier = self._subject.classifier(image)
                self._started = Session(
                    classifier, self._recipe, self._own, self._public, self._ledger, None, self._epoch
                )
                self._public = None
        known = self._started.classifier.image
        if (image.shape, image.dtype) != (known.shape, known.dtype):
            raise UserError(
                f"These images are {image.dtype}{list(image.shape)}, and earlier ones were "
                f"{known.dtype}{list(known.shape)}. Keep to one type and shape. None of this call was used."
            )
        return self._started

    def _no_logits(self) -> np.ndarray:
        return np.zeros((0, self._started.classifier.num_classes if self._started else 0), np.float32)

    def _adapted(self) -> dict[str, np.ndarray]:
        session = self._session
        return jax.tree.map(np.array, session.online.tensors(session.desk.books().at)) if session else {}

    def _snapshot(self) -> Saved:
        session, recipe = self._session, self._recipe
        books, ledger = session.desk.books_and_ledger() if session else (None, {})
        image = session.classifier.image if session else None
        about = {
            "settings": recipe.config.flat(),
            "origin": recipe.origin,
            "privacy": recipe.privacy,
            "earlier": self._earlier,
            "weights_sha256": self._subject.sha256(),
            "method_is_object": self._own is not None,
            "example": [image.shape, np.dtype(image.dtype).name] if image else None,
            "epoch": self._epoch,
            "lineage": self._lineage.next_save(),
            "counts": _counts(books),
            "piled_up_noise": session.piled_up_noise(books) if session and books else 0.0,
        }
        return Saved(about, session.arrays(books) if session and books else {}, ledger)


def _surveyed(subject: Checkpoint | OwnModel, own: Method | None, public: np.ndarray | None) -> tuple[int, Survey]:
    """Its count of classes, too. Of a user's own `predict` nothing is known without an image."""
    if isinstance(subject, Checkpoint):
        classifier = subject.classifier()
    elif public is not None:
        classifier = subject.classifier(jax.ShapeDtypeStruct(public.shape[1:], public.dtype))
    else:
        return 2, Survey()
    return classifier.num_classes, build.survey(
        classifier, lambda config: public_batches(classifier, config, public), own
    )


def _counts(books: Books | None) -> dict[str, int]:
    found = (books.images, books.repeats, books.at.steps) if books else (0, 0, 0)
    return dict(zip(("images", "repeats", "steps"), found, strict=True))

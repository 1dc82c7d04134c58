"""`Adapter`: a classifier that adapts privately to the images that it is asked about."""

import copy
import dataclasses
import logging
import os
import threading
from typing import Any, NoReturn

import jax
import numpy as np

from dptta_jax.adapt.network import Predict
from dptta_jax.config.recipe import ResolvedRecipe
from dptta_jax.config.resolve import Setup, reopened
from dptta_jax.config.schema import Config
from dptta_jax.config.unread import unread_fields
from dptta_jax.errors import UserError
from dptta_jax.health import assessment as health
from dptta_jax.methods.phases import Recipe
from dptta_jax.methods.records import Method
from dptta_jax.models.hub import PAPER_MODEL
from dptta_jax.privacy.history import describe_history
from dptta_jax.privacy.statement import with_count
from dptta_jax.serving.desk import Books, Call
from dptta_jax.serving.forks import check_not_forked
from dptta_jax.serving.ledger import Ledger
from dptta_jax.serving.lineage import Lineage
from dptta_jax.serving.options import Adapts, adapter_config, adapter_recipe, setup_for, with_adapts
from dptta_jax.serving.restoring import restored
from dptta_jax.serving.saved import Saved, read_saved, write_saved
from dptta_jax.serving.session import Session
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
        method: a method's name, or a `Method` or `Recipe` of your own.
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
        method: str | Method | Recipe = "tent",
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
        config, public = (
            with_adapts(config, adapts, subject.adaptable),
            None if public is None else subject.prepare(public),
        )
        image = None if public is None else jax.ShapeDtypeStruct(public.shape[1:], public.dtype)
        setup = setup_for(subject, image, None if isinstance(method, str) else method, public)
        recipe = adapter_recipe(config, setup)
        _log.log(logging.WARNING if recipe.choice.is_borrowed else logging.INFO, "Steps: %s.", recipe.describe_steps())
        self._set_up(subject, config, setup, recipe, None)
        self._note(*unread_fields(config, recipe.config))

    def _set_up(
        self, subject: Checkpoint | OwnModel, given: Config, setup: Setup, recipe: ResolvedRecipe, saved: Saved | None
    ) -> None:
        self._subject, self._given, self._own, self._recipe = subject, given, setup.own, recipe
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
        if setup.classifier.image:
            self._start(setup, recipe, saved)

    def _start(self, setup: Setup, recipe: ResolvedRecipe, saved: Saved | None) -> None:
        public = None if saved else setup.public(recipe.config)
        self._started = Session(setup.classifier, recipe, public, self._ledger, saved, self._epoch)
        self._recipe = recipe
        self._note(*recipe.notes)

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
        """Learns from the pending images now, if there are any. That adds a whole release's noise."""
        if session := self._session:
            session.flush()

    def reset(self) -> None:
        """Goes back to the source model, with fresh noise, and forgets the pending images. Other counts stay."""
        if session := self._session:
            session.reset()

    @property
    def pending(self) -> int:
        """How many images are waiting for their batch, or their round, to fill."""
        return session.desk.books().at.pending if (session := self._session) else 0

    @property
    def counts(self) -> dict[str, int]:
        """The `images` that took a slot, the `repeats` that `ids=` kept out, and the `steps`, over its whole life."""
        return _counts(session.desk.books() if (session := self._session) else None)

    @property
    def health(self) -> dict[str, Any]:
        """As in `results.json`, from a sample of the latest images. It needs no labels, and is not private."""
        if session := self._session:
            return session.health(session.desk.books())
        return health.assess(health.NO_SAMPLE, 0.0)

    @property
    def phases(self) -> list[dict[str, Any]]:
        """What each phase of the recipe did when it last ran, as in `results.json`."""
        return copy.deepcopy(list(session.desk.books().at.state.reports)) if (session := self._session) else []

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
        return self._recipe.config.model_dump()

    @property
    def label_names(self) -> list[str] | None:
        """The name of each column of the logits; None for your own `predict`."""
        return list(names) if (names := self._subject.class_names) else None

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
        saved, adapter = read_saved(path), cls.__new__(cls)
        subject, config = restored(saved, model, method, predict, params, learning_rate)
        image = saved.about["example"] and jax.ShapeDtypeStruct(*saved.about["example"])
        setup = setup_for(subject, image, None if isinstance(method, str) else method)
        adapter._set_up(subject, config, setup, reopened(config, setup, saved.about, saved.about["privacy"]), saved)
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
                setup = setup_for(self._subject, image, self._own)
                self._start(setup, adapter_recipe(self._given, setup), None)
        assert self._started is not None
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
        return session.tensors(session.desk.books()) if session else {}

    def _snapshot(self) -> Saved:
        session, recipe = self._session, self._recipe
        books, ledger = session.to_save() if session else (None, {})
        image = session.classifier.image if session else None
        about = {
            "settings": recipe.config.flat(),
            **recipe.stored(),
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


def _counts(books: Books | None) -> dict[str, int]:
    found = (books.images, books.repeats, books.at.state.at.steps) if books else (0, 0, 0)
    return dict(zip(("images", "repeats", "steps"), found, strict=True))

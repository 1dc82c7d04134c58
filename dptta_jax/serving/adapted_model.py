"""All that an `Adapter` holds: a source model, its recipe and history, the ledger, and a session on the devices."""

import dataclasses
import itertools
import logging
import os
import threading
from typing import Any

import jax
import numpy as np

from dptta_jax.classifier import with_class_names
from dptta_jax.config.recipe import ResolvedRecipe
from dptta_jax.config.resolve import Setup
from dptta_jax.config.schema import Config
from dptta_jax.errors import UserError
from dptta_jax.privacy.history import describe_history
from dptta_jax.privacy.statement import with_count
from dptta_jax.serving.calls import AdapterState
from dptta_jax.serving.forks import check_not_forked
from dptta_jax.serving.ledger import ARRAYS, Ledger, picture_key
from dptta_jax.serving.lineage import Lineage
from dptta_jax.serving.options import adapter_recipe, setup_for
from dptta_jax.serving.saved import Saved, write_saved
from dptta_jax.serving.session import Session
from dptta_jax.serving.source_models import CheckpointModel, SourceModel
from dptta_jax.storage.exports import Provenance, earlier_stages, export_into


class AdaptedModel:
    def __init__(
        self, source: SourceModel, given: Config, setup: Setup, recipe: ResolvedRecipe, saved: Saved | None = None
    ) -> None:
        self.source, self.recipe, self._given, self._own = source, recipe, given, setup.own
        self._lock, self._epoch = threading.Lock(), saved.about["epoch"] + 1 if saved else 0
        self.ledger = Ledger(saved.ledger if saved else None)
        # What `--state` keeps in a save: that which ε covers, and then the pictures that wait.
        self.nights: dict[str, Any] | None = saved.about.get("nights") if saved else None
        self.waiting = {name: one for name, one in saved.ledger.items() if name not in ARRAYS} if saved else {}
        self._session: Session | None = None  # a user's own model has none until its first images show their shape
        self._lineage, self._saving = Lineage(saved.about["lineage"] if saved else None), threading.Lock()
        earlier = saved.about.get("earlier") if saved else None
        if earlier is None and isinstance(source, CheckpointModel) and recipe.config.model:
            earlier = earlier_stages(recipe.config.model, source.model.sha256)
        self._earlier = tuple(earlier or ())
        self.notes = list(source.model.layout.notes if isinstance(source, CheckpointModel) else ())
        self.notes += (self.provenance.privacy or {}).get("caveats", ())
        if earlier:
            self.notes.append(describe_history(self.provenance.history))
        if setup.classifier.image:
            self._start(setup, recipe, saved)

    @property
    def session(self) -> Session | None:
        check_not_forked()
        return self._session

    def session_for(self, images: np.ndarray) -> Session:
        image = jax.ShapeDtypeStruct(images.shape[1:], images.dtype)
        with self._lock:
            if self._session is None:
                setup, noted = setup_for(self.source, image, self._own), len(self.notes)
                self._start(setup, adapter_recipe(self._given, setup), None)
                log_notes(self.notes[noted:])
        assert self._session is not None
        known = self._session.classifier.image
        if (image.shape, image.dtype) != (known.shape, known.dtype):
            raise UserError(
                f"These images are {image.dtype}{list(image.shape)}, and earlier ones were "
                f"{known.dtype}{list(known.shape)}. Keep to one type and shape. None of this call was used."
            )
        return self._session

    def hashes(self, images: np.ndarray, ids: Any, files: list[str | None]) -> list[tuple[int | None, int | None]]:
        """For a `Call`. Without `ids` a file is its own id, and under a guarantee a picture is known by its pixels."""
        if ids is not None:
            return [(named, None) for named in self.ledger.hashes(ids, len(images))]

        def hashed(key: str | None) -> int | None:
            return self.ledger.hashes(key, 1)[0] if key else None

        pictures = [picture_key(image) if self.recipe.privacy else None for image in images]
        return [(hashed(file), hashed(picture)) for file, picture in itertools.zip_longest(files, pictures)]

    @property
    def counts(self) -> dict[str, int]:
        return _counts(session.calls.current() if (session := self.session) else None)

    @property
    def tensors(self) -> dict[str, np.ndarray]:
        """Those that differ from the source model's."""
        return session.tensors(session.calls.current()) if (session := self.session) else {}

    @property
    def provenance(self) -> Provenance:
        now = session.calls.current() if (session := self.session) else None
        images = now.images - now.at.pending if now else 0
        recipe = dataclasses.replace(self.recipe, privacy=with_count(self.recipe.privacy, images))
        return Provenance(recipe, self._earlier, images)

    def export(self, folder: str) -> None:
        if not isinstance(self.source, CheckpointModel):
            raise UserError("Only a model given as model= can be exported. Save adapter.params your own way.")
        tensors = self.tensors  # first, so that the statement is of no fewer images than they are
        export_into(folder, with_class_names(self.source.model, self.source.index), tensors, self.provenance)

    def save(self, path: str | os.PathLike[str]) -> None:
        check_not_forked()
        with self._saving:  # so that saves are numbered in the order of their content
            write_saved(path, self._snapshot, self.provenance.is_releasable)

    def _start(self, setup: Setup, recipe: ResolvedRecipe, saved: Saved | None) -> None:
        public = None if saved else setup.public(recipe.config)
        self._session = Session(setup.classifier, recipe, public, self.ledger, saved, self._epoch)
        self.recipe = recipe
        self.notes += recipe.notes

    def _snapshot(self) -> Saved:
        session, recipe = self.session, self.recipe
        now, ledger = session.to_save() if session else (None, {})
        image = session.classifier.image if session else None
        about: dict[str, Any] = {
            "settings": recipe.config.flat(),
            **recipe.stored(),
            "privacy": recipe.privacy,
            "earlier": self._earlier,
            "weights_sha256": self.source.sha256(),
            "method_is_object": self._own is not None,
            "example": [image.shape, np.dtype(image.dtype).name] if image else None,
            "epoch": self._epoch,
            "lineage": self._lineage.next_save(),
            "counts": _counts(now),
            "nights": self.nights,
            "piled_up_noise": session.piled_up_noise(now) if session and now else 0.0,
        }
        return Saved(about, session.arrays(now) if session and now else {}, ledger | self.waiting)


def log_notes(notes: list[str]) -> None:
    for note in notes:
        logging.getLogger("dptta_jax").warning("%s", note)


def _counts(now: AdapterState | None) -> dict[str, int]:
    found = (now.images, now.repeats, now.at.state.at.steps) if now else (0, 0, 0)
    return dict(zip(("images", "repeats", "steps"), found, strict=True))

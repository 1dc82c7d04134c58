"""`Adapter`: a classifier that adapts privately to the images that it is asked about."""

import copy
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np

from dptta_jax.errors import UserError
from dptta_jax.experiment.config import default_settings, nested
from dptta_jax.experiment.recipe import Recipe, make_recipe
from dptta_jax.experiment.summary import describe_steps
from dptta_jax.experiment.task import Task, class_index
from dptta_jax.methods.records import Method
from dptta_jax.methods.registry import METHODS
from dptta_jax.models.export import export_model
from dptta_jax.models.hub import PAPER_MODEL
from dptta_jax.models.loading import load_model
from dptta_jax.serving.options import adapter_settings
from dptta_jax.serving.saved import Saved, read_saved, write_saved
from dptta_jax.serving.session import Session
from dptta_jax.serving.subjects import Checkpoint, OwnModel
from dptta_jax.trees import PyTree, map_named

Predict = Callable[[PyTree, jax.Array], jax.Array]


class Adapter:
    """Answers each call at once, and takes one step each time `batch_size` images have arrived. Thread-safe.

    In mode `dp`, the default, the adapted parameters are (ε, δ)-DP for replacing any one image, however long the
    stream, provided that no image is submitted more than `max_appearances` times. An image's own logits are not.

    >>> adapter = Adapter(model="demo", method="tent", epsilon=10)
    >>> adapter(np.zeros((3, 28, 28, 1), np.uint8)).shape
    (3, 10)

    Args:
        model: a hub id, a folder, or "demo". The default is the paper's ViT-B/16.
        method: a method's name, or a `Method` of your own.
        predict, params, adapts: in place of `model`, any JAX model: `predict(params, images)` gives logits, and
            `adapts(name)` says whether the leaf of `params` with that dotted name adapts.
        **options: the command line's fields, without `data.` or `method.`: mode, epsilon, delta, noise_multiplier,
            noise, noise_seed, max_appearances, learning_rate, clip_norm, presets, batch_size, seed, dtype, image_size,
            microbatch, preprocess, classes, and the method's own. `fisher_data` may also be a list of public images.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        method: str | Method = "tent",
        *,
        predict: Predict | None = None,
        params: PyTree = None,
        adapts: Callable[[str], bool] | None = None,
        **options: Any,
    ) -> None:
        own = [value is not None for value in (predict, params, adapts)]
        if any(own) and (model is not None or not all(own)):
            raise UserError("Give either model=, or all of predict=, params= and adapts=.")
        if not isinstance(method, str | Method):
            raise UserError("method must be a name such as 'tent', or Method(Objective(loss)).")
        public_images = None
        if not isinstance(options.get("fisher_data"), str | os.PathLike | None):
            public_images, options["fisher_data"] = options["fisher_data"], "images given in the call"
        name = method if isinstance(method, str) else "tent"  # whose presets a `Method` borrows
        recipe = make_recipe(adapter_settings(None if predict else model or PAPER_MODEL, name, options))
        if "No preset fits" in recipe.origin:
            logging.getLogger("dptta_jax").warning("Using %s.", describe_steps(recipe))
        subject = OwnModel.of(predict, params, adapts) if predict and adapts else _checkpoint(recipe)
        self._set_up(subject, recipe, method if isinstance(method, Method) else None, public_images, None)

    def _set_up(
        self, subject: Checkpoint | OwnModel, recipe: Recipe, method: Method | None, public: Any, saved: Saved | None
    ) -> None:
        self._subject, self._recipe, self._method, self._public = subject, recipe, method, public
        self._lock, self._epoch = threading.Lock(), saved.about["epoch"] + 1 if saved else 0
        self._session: Session | None = None  # a user's own model has none until its first images show their shape
        if saved and saved.about["example"]:
            example = jax.ShapeDtypeStruct(*saved.about["example"])
            self._session = Session(subject, recipe, method, example, saved=saved.arrays, epoch=self._epoch)
        elif isinstance(subject, Checkpoint):
            self._session_for(subject.prepare([]))
        elif public is not None:
            self._session_for(subject.prepare(public))

    def __call__(self, images: Any) -> np.ndarray:
        """Logits [images, classes] for uint8 HWC arrays or PIL images, which then join the stream.

        If any image is bad, the call raises `UserError` and none of its images is used.
        """
        return self._answer(images, learn=True)

    def predict(self, images: Any) -> np.ndarray:
        """Logits, with no update and no privacy spent."""
        return self._answer(images, learn=False)

    def flush(self) -> None:
        """Takes a padded step on the pending images, if there are any."""
        with self._lock:
            if self._session:
                self._session.online.flush()

    def reset(self) -> None:
        """Goes back to the source model, with fresh noise, and forgets the pending images."""
        with self._lock:
            if self._session:
                self._session.online.reset()

    @property
    def pending(self) -> int:
        """How many images are waiting for their batch to fill."""
        with self._lock:
            return len(self._session.online.pending) if self._session else 0

    @property
    def params(self) -> PyTree:
        """All the model's parameters, as they are now."""
        adapted = self._adapted()
        return map_named(lambda name, leaf: adapted.get(name, leaf), self._subject.params)

    @property
    def privacy(self) -> dict[str, Any] | None:
        """The privacy statement, as in `results.json`; None without a guarantee."""
        return copy.deepcopy(self._recipe.privacy)

    @property
    def config(self) -> dict[str, Any]:
        """The resolved settings, as in `results.json`."""
        return nested(self._recipe.settings)

    @property
    def label_names(self) -> list[str] | None:
        """The name of each column of the logits; None for your own `predict`."""
        if isinstance(self._subject, OwnModel):
            return None
        names = class_index(self._subject.task.model).names
        return [names[index] for index in self._subject.task.classes or range(len(names))]

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Writes the adapted model in the layout that it came in, with its privacy statement."""
        if isinstance(self._subject, OwnModel):
            raise UserError("Only a model given as model= can be exported. Save adapter.params your own way.")
        model, target = self._subject.task.model, Path(folder).expanduser()
        if target.resolve() == model.folder.resolve():
            raise UserError(f"{folder} holds the source model, which would be lost. Export to another folder.")
        export_model(model, self._adapted(), self._recipe.privacy, target)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves the adapted state into the folder `path`, without the pending images and without any noise state."""
        with self._lock:
            example = self._session.example if self._session else None
            about = {
                "settings": self._recipe.settings,
                "origin": self._recipe.origin,
                "privacy": self._recipe.privacy,
                "weights_sha256": self._subject.sha256(),
                "adapted": self._subject.names if isinstance(self._subject, OwnModel) else None,
                "method_is_object": self._method is not None,
                "example": [example.shape, np.dtype(example.dtype).name] if example else None,
                "epoch": self._epoch,
            }
            write_saved(path, Saved(about, self._session.arrays() if self._session else {}))

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        *,
        model: str | os.PathLike[str] | None = None,
        method: str | Method | None = None,
        predict: Predict | None = None,
        params: PyTree = None,
    ) -> "Adapter":
        """Carries on from `save`, in a new noise epoch. An image that is submitted again is a repeat.

        Code is not saved: give your own `method`, or your own `predict` and source `params`, again. Give `model` if
        the checkpoint has moved.
        """
        saved = read_saved(path)
        about, settings = saved.about, default_settings() | saved.about["settings"]
        if about["method_is_object"] and not isinstance(method, Method):
            raise UserError("This Adapter had a Method of your own. Give it again as method=.")
        name = settings["method.name"]
        # A user's own method must be named again, so that a saved file never decides which code runs.
        if not about["method_is_object"] and method not in ((name, None) if name in METHODS else (name,)):
            raise UserError(f"This Adapter's method was {name}. Give that as method=.")
        recipe = Recipe(settings | ({"model": os.fspath(model)} if model else {}), about["origin"], about["privacy"])
        subject: Checkpoint | OwnModel
        if about["adapted"] is None:
            subject = _checkpoint(recipe)
        elif predict is None or params is None:
            raise UserError("This Adapter had a model of your own. Give predict= and the source params= again.")
        else:
            subject = OwnModel.of(predict, params, about["adapted"].__contains__)
        if subject.sha256() != about["weights_sha256"]:
            raise UserError(f"The model's weights or config are not those that {path} began with. Give the same.")
        adapter = cls.__new__(cls)
        adapter._set_up(subject, recipe, method if isinstance(method, Method) else None, None, saved)
        return adapter

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Adapter cannot be copied or pickled: both would add the same noise. Use save and restore.")

    def _answer(self, images: Any, learn: bool) -> np.ndarray:
        prepared = self._subject.prepare(images)
        with self._lock:
            if not len(prepared):
                return np.zeros((0, self._session.num_classes if self._session else 0), np.float32)
            online = self._session_for(prepared).online
            return online.submit(prepared) if learn else online.predict(prepared)

    def _session_for(self, images: np.ndarray) -> Session:
        example = jax.ShapeDtypeStruct(images.shape[1:], images.dtype)
        if self._session is None:
            self._session = Session(self._subject, self._recipe, self._method, example, self._public, epoch=self._epoch)
            self._public = None
        known = self._session.example
        if (example.shape, example.dtype) != (known.shape, known.dtype):
            raise UserError(
                f"These images are {example.dtype}{list(example.shape)}, and earlier ones were "
                f"{known.dtype}{list(known.shape)}. Keep to one type and shape. None of this call was used."
            )
        return self._session

    def _adapted(self) -> dict[str, np.ndarray]:
        with self._lock:
            return self._session.adapted() if self._session else {}


def _checkpoint(recipe: Recipe) -> Checkpoint:
    settings = recipe.settings
    model, mask = load_model(settings["model"], settings["dtype"], settings["image_size"]), settings["data.classes"]
    classes = None if mask in (None, "all") else class_index(model).subset(mask)
    return Checkpoint(Task(model, classes), settings["data.preprocess"])

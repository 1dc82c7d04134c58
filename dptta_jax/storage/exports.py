"""An exported model's `privacy.json`. It covers the model's whole history, so each stage hands its statement on."""

import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dptta_jax.config.recipe import Recipe
from dptta_jax.errors import UserError, first_line
from dptta_jax.models.export import FORMAT_VERSION, STATEMENT, export_model
from dptta_jax.models.hub import WEIGHTS, find_file, read_json
from dptta_jax.models.model import Model
from dptta_jax.privacy.history import history_of
from dptta_jax.privacy.statement import upgraded
from dptta_jax.storage.workdir import Workdir

Stages = tuple[dict[str, Any], ...]


@dataclasses.dataclass(frozen=True)
class Provenance:
    """A recipe, and the stages that its source model had already been through."""

    recipe: Recipe
    earlier: Stages = ()

    @functools.cached_property
    def history(self) -> dict[str, Any]:
        config = self.recipe.config
        own = {"mode": config.mode, "method": config.method.name, "privacy": self.recipe.privacy}
        return history_of([*self.earlier, *[own] * (config.mode != "source")])

    @property
    def privacy(self) -> dict[str, Any] | None:
        """This stage's statement, with the history if there is any."""
        return self.recipe.privacy and self.recipe.privacy | ({"history": self.history} if self.earlier else {})


def earlier_stages(model_name: str) -> Stages:
    if (path := find_file(model_name, STATEMENT)) is None:
        return ()
    stored = read_json(path)
    if stored.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise UserError(f"{path} has format version {stored['format_version']}. Upgrade dptta_jax.")
    try:
        # Release 0.1.0 stated the last stage alone, and not its mode.
        found = stored["history"]["stages"] if "history" in stored else [{"privacy": stored["privacy"]}]
        stages = tuple({"mode": None, "method": None} | s | {"privacy": upgraded(s["privacy"])} for s in found)
        history_of(stages)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise UserError(
            f"{path} should say how the model was adapted before, but is damaged ({first_line(error)}). Restore it."
        ) from error
    return stages


def write_export(model: Model, adapted: Mapping[str, Any], provenance: Provenance, folder: Path) -> None:
    tensors = {name: np.asarray(tensor) for name, tensor in adapted.items()}
    export_model(model, tensors, provenance.privacy, folder, history=provenance.history)


def export_into(location: str, model: Model, adapted: Mapping[str, Any], provenance: Provenance) -> None:
    """Into a folder or bucket that may hold other files, or an earlier export. Each file appears whole."""
    workdir = Workdir(location)
    if workdir.is_local and Path(location).expanduser().resolve() == model.folder.resolve():
        raise UserError(f"{location} holds the source model, which would be lost. Export to another folder.")
    if not all(np.isfinite(tensor).all() for tensor in adapted.values()):
        raise UserError("The adapted weights are not finite, so nothing was exported. Reset, and lower learning_rate.")
    with tempfile.TemporaryDirectory() as staging, workdir.locked(wait=True):
        write_export(model, adapted, provenance, Path(staging))
        # The statement goes first, so that new weights never stand beside an old one.
        names = sorted((file.name for file in Path(staging).iterdir()), key=lambda name: name != STATEMENT)
        for name in names:
            with workdir.writing(name) as path:
                shutil.move(Path(staging, name), path)
        if WEIGHTS not in names:  # an earlier export's, which every loader would prefer to these shards
            workdir.remove(WEIGHTS)

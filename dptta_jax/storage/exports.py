"""An exported model's `privacy.json`. It covers the model's whole history, so each stage hands its statement on."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dptta_jax import __version__
from dptta_jax.config.recipe import ResolvedRecipe
from dptta_jax.errors import UserError, first_line
from dptta_jax.models.export import FORMAT_VERSION, STATEMENT, export_model
from dptta_jax.models.hub import find_file, read_json
from dptta_jax.models.model import Model
from dptta_jax.privacy.history import history_of, whole_statement
from dptta_jax.storage import migrations
from dptta_jax.storage.export_folder import files_to_replace, publish_folder
from dptta_jax.storage.statement_page import PAGE, statement_page
from dptta_jax.storage.workdir import LOCK, Workdir

Stages = tuple[dict[str, Any], ...]


@dataclasses.dataclass(frozen=True)
class Provenance:
    """A recipe, and the stages that its source model had already been through."""

    recipe: ResolvedRecipe
    earlier: Stages = ()
    images: int | None = None  # that this stage has read. Like the next, it must be public or noised
    owners: int | None = None  # of those images, if `data.ids` names them

    @functools.cached_property
    def history(self) -> dict[str, Any]:
        config = self.recipe.config
        own: dict[str, Any] = {"mode": config.mode, "method": config.method.name, "privacy": self.recipe.privacy}
        records = self.owners or (self.images if config.max_appearances == 1 else None)
        own |= {"images": self.images, "records": records, "version": __version__}
        return history_of([*self.earlier, *[own] * (config.mode != "source")])

    @property
    def privacy(self) -> dict[str, Any] | None:
        """True of the model over its whole history. None if any stage has no guarantee, or this one does not adapt."""
        return self.recipe.privacy and whole_statement(self.history)

    @property
    def is_releasable(self) -> bool:
        return self.history["epsilon_in_all_stages"] is not None


def earlier_stages(model_name: str, sha256: str) -> Stages:
    """`sha256` is that of the weights in hand. If the statement is about others, they count as a stage of their own."""
    if (path := find_file(model_name, STATEMENT)) is None:
        return ()
    stored = read_json(path)
    if stored.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise UserError(f"{path} has format version {stored['format_version']}. Upgrade dptta_jax.")
    try:
        stages = migrations.export_stages(stored)
        history_of(stages)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise UserError(
            f"{path} should say how the model was adapted before, but is damaged ({first_line(error)}). Restore it."
        ) from error
    if stored.get("weights_sha256", sha256) != sha256:
        return (*stages, {"mode": None, "method": None, "privacy": None, "weights_replaced": True})
    # The hash tells `total_epsilon` that two models share this stage.
    return (*stages[:-1], stages[-1] | {"weights_sha256": sha256}) if stages else ()


def publish_model(
    workdir: Workdir, folder: str, model: Model, adapted: Mapping[str, Any], provenance: Provenance
) -> None:
    def write(path: Path) -> None:
        tensors = {name: np.asarray(tensor) for name, tensor in adapted.items()}
        export_model(model, tensors, provenance.privacy, path, history=provenance.history)
        stored = read_json(path / STATEMENT)
        stored["files"] = sorted([*stored["files"], PAGE])
        (path / STATEMENT).write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")
        (path / PAGE).write_text(statement_page(stored), encoding="utf-8")

    publish_folder(workdir, folder, write, provenance.is_releasable)


def export_into(location: str, model: Model, adapted: Mapping[str, Any], provenance: Provenance) -> None:
    """Into a folder or bucket that may hold other files, or an earlier export."""
    workdir, sources = Workdir(location), [model.folder, *(path.resolve().parent for path in model.shards.paths)]
    if workdir.local and workdir.exists("") and any(map(workdir.local.samefile, filter(Path.exists, sources))):
        raise UserError(f"{location} holds the source model, which would be lost. Export to another folder.")
    if not all(np.isfinite(tensor).all() for tensor in adapted.values()):
        raise UserError("The adapted weights are not finite, so nothing was exported. Reset, and lower learning_rate.")
    if not workdir.exists(LOCK):
        files_to_replace(workdir, "")  # so that a refusal does not even leave a lock
    with workdir.locked(wait=True):
        publish_model(workdir, "", model, adapted, provenance)

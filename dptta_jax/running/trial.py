"""A trial: one run, ready to start. A single run is a sweep of one."""

import dataclasses
import functools
import json
from typing import Any, NamedTuple

from dptta_jax.build import batches_of
from dptta_jax.calibration.public import Batches
from dptta_jax.classifier import Classifier
from dptta_jax.config.options import Role
from dptta_jax.config.recipe import ResolvedRecipe
from dptta_jax.config.schema import Config
from dptta_jax.data.catalog import Catalog
from dptta_jax.data.identity import counts
from dptta_jax.data.order import Stream
from dptta_jax.engine.state import SOURCE, Overlay
from dptta_jax.methods.registry import source_hash
from dptta_jax.models.model import Model
from dptta_jax.privacy.statement import with_caveat
from dptta_jax.storage.exports import Provenance, Stages
from dptta_jax.storage.manifest import THE_DATA_SETS
from dptta_jax.verdict.check_data import CheckData


class Adapted(NamedTuple):
    """What a trial ends with."""

    tensors: dict[str, Any]  # those that differ from the source model's
    rollbacks: int  # the guard's, since the last reset
    phases: tuple[dict[str, Any], ...] | None = None  # what each did, where there is more than one pass


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    name: str  # its folder in the workdir; empty for a single run
    recipe: ResolvedRecipe
    classifier: Classifier
    catalog: Catalog
    stream: Stream
    data_hash: str
    public: Stream | None = None
    public_hash: str = ""
    earlier: Stages = ()  # of the model's history
    unread: tuple[str, ...] = ()  # notes on the fields that were given and do nothing
    copies: str | None = None  # a warning from the images' content: for their owner, and never for `model/`
    check: CheckData | None = None
    start: Overlay = SOURCE  # the model that a recipe of phases begins from

    @property
    def config(self) -> Config:
        return self.recipe.config

    @property
    def model(self) -> Model:
        assert self.classifier.model is not None
        return self.classifier.model

    @property
    def names(self) -> list[str]:
        """Of the classes in play."""
        names = self.stream.labelling.classes.names
        return [names[number] for number in self.classifier.classes or range(len(names))]

    @property
    def public_batches(self) -> Batches | None:
        return batches_of(self.public, self.model, self.config.data) if self.public else None

    @functools.cached_property
    def provenance(self) -> Provenance:
        return Provenance(self.recipe, self.earlier, *counts(self.stream))

    @property
    def notes(self) -> list[str]:
        """What the user should know. The screen and `results.json` both have all of it."""
        caveats = (self.provenance.privacy or {}).get("caveats", ())
        notes = [*self.model.layout.notes, *self.catalog.notes, *self.stream.notes, self.copies, *self.unread]
        notes += [*(self.check.notes if self.check else ()), *self.recipe.notes, *caveats]
        return list(dict.fromkeys(filter(None, notes)))

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """All that must be the same for this trial to be resumed."""
        hashes: dict[str, Any] = {"weights": self.model.sha256, "model_config": self.model.config_sha256}
        hashes |= {"data": self.data_hash + self.public_hash}
        hashes |= {"data.classes": (self.config.data.classes or THE_DATA_SETS) if self.classifier.classes else "all"}
        hashes |= {"code": source_hash(self.config.method.name)}
        return self.config.without(Role.OPERATIONAL).flat() | hashes | self.recipe.stored()

    @property
    def key(self) -> str:
        """Equal for two trials that are the same run. The source model is the same under every method."""
        unused = ("choice", "method.", "code") if self.config.mode == "source" else ("choice",)
        return json.dumps({n: value for n, value in self.identity.items() if not n.startswith(unused)}, sort_keys=True)

    def with_caveat(self, caveat: str) -> "Trial":
        recipe = dataclasses.replace(self.recipe, privacy=with_caveat(self.recipe.privacy, caveat))
        return dataclasses.replace(self, recipe=recipe)

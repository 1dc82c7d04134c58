"""One night: read what is new, learn from it if there is enough, save, and only then publish anything."""

import dataclasses
import math
from typing import Any

import numpy as np

from dptta_jax.config.recipe import ResolvedRecipe
from dptta_jax.config.schema import Config
from dptta_jax.config.unread import unread_fields
from dptta_jax.data.order import PADDING
from dptta_jax.errors import UserError
from dptta_jax.nightly import release, settings
from dptta_jax.nightly.arrivals import arrivals_in, pictures_of, tallied
from dptta_jax.nightly.backlog import Backlog
from dptta_jax.running.plan import Planner
from dptta_jax.running.trial import Trial
from dptta_jax.serving.adapted_model import AdaptedModel
from dptta_jax.serving.options import setup_for
from dptta_jax.serving.source_models import CheckpointModel
from dptta_jax.storage.workdir import Workdir
from dptta_jax.verdict.check_data import CheckData

_IMAGES_A_SIGMA = 64  # in a release, so that the noise in a mean over it is at most 1/64 of the clip norm
_AMPLE_A_SIGMA = 256
_MOST_WAITING = 20_000
_MOST_BYTES = 2**30  # of pixels in memory. A larger night makes several releases


def next_fewest(fewest: int, phases: list[dict[str, Any]] | None, sigma: float) -> int:
    """A check drops what is too noisy, and its pictures are then spent for nothing. So the next release gets more."""
    outcomes = {phase["outcome"] for phase in phases or ()}
    if not outcomes or ("kept" in outcomes and "dropped" not in outcomes):
        return fewest
    return max(fewest, min(2 * fewest, math.ceil(_AMPLE_A_SIGMA * sigma)))


class Night:
    """Making one finds every mistake in the settings, and changes nothing.

    Attributes:
        trial: tonight's images under the state's recipe, for the screen and the predictions.
        fewest: how many pictures are worth a release.
    """

    def __init__(self, given: Config, state: Workdir) -> None:
        settings.check_suits(given)
        planner = Planner()
        listed = planner.trial(given.updated({"mode": "source"}), True)
        self._state, self._given = state, (given := settings.completed(given, listed))
        self._settings = settings.settings_of(given, listed)
        self._saved = settings.saved_in(state, self._settings)
        data, index = given.data, listed.stream.labelling.classes
        self._source = CheckpointModel(
            listed.model, listed.classifier.classes, data.preprocess, data.white_level, index
        )
        self._setup = setup_for(self._source, None, None)
        recipe = settings.lasting_recipe(given, listed, self._setup, self._saved)
        planner.public_stream(given, listed.model, listed.stream)
        unread = (*listed.unread, *(unread_fields(given, recipe.config) if recipe.is_one_pass else ()))
        self._recipe, self._sigma = recipe, recipe.config.noise_multiplier or 0.0
        self.trial = dataclasses.replace(listed, recipe=dataclasses.replace(recipe, notes=()), unread=unread)
        self.fewest = self._saved.about["nights"]["fewest"] if self._saved else self._fewest()

    def run(self) -> tuple[AdaptedModel, dict[str, Any]]:
        """Gives the saved model, and what happened, which is not private. The caller holds the state's lock."""
        model = AdaptedModel(self._source, self._given, self._setup, self._recipe, self._saved)
        first = {"settings": self._settings, "fewest": self.fewest, "images": 0, "draws": 0, "backlog": {}}
        nights: dict[str, Any] = model.nights or first
        model.nights = nights
        limit, trial = self._given.max_appearances, self.trial
        backlog = Backlog(model.ledger, limit, nights["backlog"], model.waiting)
        self.trial = dataclasses.replace(trial, check=trial.check and self._never_adapted_on(trial, backlog))
        arrivals, before = arrivals_in(trial, model.ledger), nights["images"]
        most = max(2 * self.fewest, _MOST_BYTES // math.prod(trial.classifier.image.shape))
        parts, told = math.ceil(len(arrivals) / most), dict[str, Any](phases=None, notes=[])
        for part in range(parts):
            some = arrivals[len(arrivals) * part // parts : len(arrivals) * (part + 1) // parts]
            for picture in filter(None, pictures_of(trial, [(one.domain, one.item, one.owner) for one in some])):
                backlog.add(picture)
            backlog.note_arrivals(tallied(some, model.ledger, limit))
            if count := backlog.count(self.fewest, self._sigma, self._key(nights)):
                told = self._release(model, backlog, count)
                nights["fewest"] = self.fewest = next_fewest(self.fewest, told["phases"], self._sigma)
            nights["backlog"], nights["images"] = backlog.public, model.counts["images"]
            model.waiting = backlog.private()
            model.save(self._state.location)
        counts = {"learnt": nights["images"] - before, "learnt_in_all": nights["images"]}
        counts["is_adapted"] = bool(nights["images"] and model.tensors)
        return model, told | backlog.tonight | counts | {"waiting": len(backlog.pictures), "fewest": self.fewest}

    def _fewest(self) -> int:
        """A recipe that has no phases for a count finds it too small."""
        count = max(self._given.batch_size, math.ceil(_IMAGES_A_SIGMA * self._sigma))
        while not (recipe := self._recipe_for(count)).phases:
            if count >= _MOST_WAITING:
                raise UserError(
                    f"{self._given.method.name} would learn nothing from {count:,} images. {' '.join(recipe.notes)}"
                )
            count = math.ceil(1.25 * count)
        return count

    def _recipe_for(self, count: int) -> ResolvedRecipe:
        return release.recipe_for(count, self._given, self._setup, self._recipe, self.trial.stream.visits[0].domain)

    def _release(self, model: AdaptedModel, backlog: Backlog, count: int) -> dict[str, Any]:
        session, recipe = model.session, self._recipe_for(count)
        assert session is not None and model.nights is not None
        engine, kept = release.engine_for(recipe, count, self._setup, session.engine), session.kept
        ended = release.learn(engine, self._key(model.nights), kept, backlog.pictures, count, self._given.mode == "dp")
        session.carry_on_from(ended, count)
        backlog.clear()
        return {"phases": None if recipe.is_one_pass else list(ended.reports), "notes": list(recipe.notes)}

    def _key(self, nights: dict[str, Any]) -> np.ndarray:
        nights["draws"] += 1
        return self._recipe.noise_key(-nights["draws"])  # under noise_seed, the Adapter's own epochs count upward

    @staticmethod
    def _never_adapted_on(trial: Trial, backlog: Backlog) -> CheckData:
        assert trial.check is not None
        stream, known = trial.check.stream, np.zeros(trial.check.stream.visit.shape, bool)
        files = [(visit.domain, item, None) for visit, item in stream.items_at(stream.visit != PADDING)]
        known[stream.visit != PADDING] = [bool(one and backlog.knows(one)) for one in pictures_of(trial, files)]
        return trial.check.without(known, "were in data.source on an earlier night")

"""A sweep's first stage: each trial that has `tuning_rates` tries them all on the tuning data, and takes the best."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from dptta_jax.config.schema import Config, DataConfig
from dptta_jax.data.identity import shared_photo
from dptta_jax.data.labels.classes import NO_LABEL
from dptta_jax.data.sources.demo import is_demo
from dptta_jax.data.sources.folders import corruption_folders
from dptta_jax.data.visits import check_exists
from dptta_jax.errors import UserError
from dptta_jax.privacy.statement import TUNED_ON_THE_STREAM
from dptta_jax.running import hosts
from dptta_jax.running.job import as_stored, run_job
from dptta_jax.running.plan import Planner, plan_trials
from dptta_jax.running.trial import Trial
from dptta_jax.running.tuning import merit, source_name
from dptta_jax.storage import manifest
from dptta_jax.storage.workdir import Workdir

FOLDER = "tuning"
# All seeds of an arm share one search.
_FOR_TUNING = {"data.corruptions": "tuning", "data.clean": None, "seed": 0, "tuning_rates": None, "tuning_data": None}
_NO_EXTRA_FILES = {"diagnostics": False, "export_model": False, "check_data": None, "source_limit": 0}


class RateSearch:
    def __init__(self, configs: Sequence[Config], stored: manifest.Identities | None = None) -> None:
        if any(config.tuning_rates and config.learning_rate is not None for config in configs):
            raise UserError("learning_rate and tuning_rates are both set. Set one of them to None.")
        self._configs, self._planner = configs, Planner(stored)
        self._candidates = [self._candidates_for(config) for config in configs]
        self.trials = self._plan_search([one for candidates in self._candidates for one in candidates])
        # With stand-in rates, so that a mistake in the second stage shows before the first has run.
        self.planned = self._with_rates(self._candidates)

    def tuned_trials(self, workdir: Workdir, say: Callable[[str], None]) -> list[Trial]:
        """Runs or resumes the search, and returns the sweep's own trials."""
        if not self.trials:
            return self.planned
        if hosts.from_leader(lambda: workdir.exists(manifest.MANIFEST) and not workdir.exists(FOLDER)):
            raise UserError(f"{workdir.location} holds another job. Use a new workdir.")
        own = Workdir(f"{workdir.location.rstrip('/')}/{FOLDER}")
        results = run_job(as_stored(self.trials, own), own, say)
        merits = {trial.key: merit(result) for trial, result in zip(self.trials, results, strict=True)}
        # Of equal rates the first wins, which is the smallest.
        ranked = [sorted(some, key=lambda one: -merits[self._planner.trial(one).key]) for some in self._candidates]
        pairs = zip(ranked, self._candidates, strict=True)
        if at_an_end := sum(len(some) > 2 and order[0] in (some[0], some[-1]) for order, some in pairs):
            say(f"Note     For {at_an_end} trials the best rate is at an end of tuning_rates. Widen the list.")
        return self._with_rates(ranked)

    def _candidates_for(self, config: Config) -> list[Config]:
        # Planning it finds its own mistakes first, and whether it has a learning rate at all.
        trial = self._planner.trial(config.updated({"learning_rate": 0})) if config.rates else None
        if trial is None or not trial.config.tuning_rates:
            return []
        tuning = _on_tuning_data(config, trial)
        return [tuning.updated({"learning_rate": rate}) for rate in config.rates]

    def _with_rates(self, ranked: Sequence[Sequence[Config]]) -> list[Trial]:
        pairs = zip(self._configs, ranked, strict=True)
        configs = [one.updated({"learning_rate": order[0].learning_rate}) if order else one for one, order in pairs]
        trials = plan_trials(configs, True, self._planner)
        return list(map(self._with_warning, trials))

    def _with_warning(self, trial: Trial) -> Trial:
        """If its search used the stream's photos, under whatever corruption."""
        if not (trial.config.tuning_rates and trial.recipe.privacy):
            return trial
        search = self._planner.trial(_on_tuning_data(trial.config, trial))
        same_source = source_name(search.config.data.source) == source_name(trial.config.data.source)
        if same_source or shared_photo(search.stream, trial.stream, by_content=False):
            return trial.with_caveat(TUNED_ON_THE_STREAM)
        # What is found from pixels is told to their owner, and stays out of `model/`.
        has_copies = self._planner.shared_photo(search.stream, trial.stream)
        return dataclasses.replace(trial, unread=(*trial.unread, TUNED_ON_THE_STREAM)) if has_copies else trial

    def _plan_search(self, candidates: Sequence[Config]) -> list[Trial]:
        try:
            trials = plan_trials(candidates, True, self._planner) if candidates else []
        except UserError as error:
            raise UserError(
                f"tuning_rates needs a labelled public folder as tuning_data, the demo, or ImageNet-C's four tuning "
                f"corruptions. {error}"
            ) from None
        if any((trial.stream.labels == NO_LABEL).all() for trial in trials):
            raise UserError("tuning_rates needs labels to compare the rates by. Set tuning_data, or learning_rate.")
        return trials


def _on_tuning_data(config: Config, trial: Trial) -> Config:
    tuning = config.updated(_FOR_TUNING | _NO_EXTRA_FILES)
    if not (source := config.tuning_data):
        return tuning
    check_exists(source)
    is_tree = (
        not is_demo(source) and Path(source).expanduser().is_dir() and corruption_folders(Path(source).expanduser())
    )
    # How the stream's own files are laid out and labelled says nothing of these.
    kept = config.data.model_dump(include={"severity", "classes", "generate", "tfds_dir", "limit", "preprocess"})
    kept |= config.data.model_dump(include={"class_names", "white_level"})  # these are the model's
    data = DataConfig(source=source, corruptions="tuning" if is_tree or config.data.generate else "all", **kept)
    return tuning.model_copy(update={"data": data, "model": trial.config.model})

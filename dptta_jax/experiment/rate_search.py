"""A sweep's first stage: each trial that has `tuning_rates` tries them all on the tuning data, and takes the best."""

from collections.abc import Callable, Sequence

from dptta_jax.data.catalog import NO_LABEL
from dptta_jax.errors import UserError
from dptta_jax.experiment import hosts, manifest
from dptta_jax.experiment.config import Settings
from dptta_jax.experiment.fields import rates_in
from dptta_jax.experiment.job import run_job
from dptta_jax.experiment.plan import Planner, Trial, plan_trials
from dptta_jax.experiment.tuning import merit
from dptta_jax.experiment.workdir import Workdir

FOLDER = "tuning"
# All seeds of an arm share one search.
_FOR_TUNING = {"data.corruptions": "tuning", "data.clean": None, "seed": 0, "tuning_rates": None}
_NO_EXTRA_FILES = {"diagnostics": False, "export_model": False}


class RateSearch:
    def __init__(self, all_settings: Sequence[Settings]) -> None:
        if any(settings["tuning_rates"] and settings["learning_rate"] is not None for settings in all_settings):
            raise UserError("learning_rate and tuning_rates are both set. Set one of them to None.")
        self._all_settings, self._planner = all_settings, Planner()
        self._candidates = [_candidates(settings) for settings in all_settings]
        # With stand-in rates, so that a mistake in the second stage shows before the first has run.
        self.planned = self._with_rates([candidates[:1] for candidates in self._candidates])
        self.trials = self._plan_search([one for candidates in self._candidates for one in candidates])

    def tuned_trials(self, workdir: Workdir, say: Callable[[str], None]) -> list[Trial]:
        """Runs or resumes the search, and returns the sweep's own trials."""
        if not self.trials:
            return self.planned
        if hosts.from_leader(lambda: workdir.exists(manifest.MANIFEST) and not workdir.exists(FOLDER)):
            raise UserError(f"{workdir.location} holds another job. Use a new workdir.")
        results = run_job(self.trials, Workdir(f"{workdir.location.rstrip('/')}/{FOLDER}"), say)
        merits = {trial.key: merit(result) for trial, result in zip(self.trials, results, strict=True)}
        # Of equal rates the first wins, which is the smallest.
        ranked = [sorted(some, key=lambda one: -merits[self._planner.trial(one).key]) for some in self._candidates]
        pairs = zip(ranked, self._candidates, strict=True)
        if at_an_end := sum(len(some) > 2 and order[0] in (some[0], some[-1]) for order, some in pairs):
            say(f"Note     For {at_an_end} trials the best rate is at an end of tuning_rates. Widen the list.")
        return self._with_rates(ranked)

    def _with_rates(self, ranked: Sequence[Sequence[Settings]]) -> list[Trial]:
        rates = [{"learning_rate": order[0]["learning_rate"]} if order else {} for order in ranked]
        return plan_trials(
            [one | rate for one, rate in zip(self._all_settings, rates, strict=True)], True, self._planner
        )

    def _plan_search(self, candidates: Sequence[Settings]) -> list[Trial]:
        try:
            trials = plan_trials(candidates, True, self._planner) if candidates else []
        except UserError as error:
            raise UserError(f"tuning_rates needs the demo, or ImageNet-C's four tuning corruptions. {error}") from None
        if any((trial.stream.labels == NO_LABEL).all() for trial in trials):
            raise UserError("tuning_rates needs labels to compare the rates by. Set data.labels, or learning_rate.")
        return trials


def _candidates(settings: Settings) -> list[Settings]:
    rates = rates_in(settings["tuning_rates"] or "") if settings["mode"] != "source" else []
    return [settings | _FOR_TUNING | _NO_EXTRA_FILES | {"learning_rate": rate} for rate in rates]

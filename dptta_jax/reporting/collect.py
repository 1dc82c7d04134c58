"""Reads finished trials, and groups those that may be compared and those that may be averaged."""

import dataclasses
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from dptta_jax.config.schema import LIMITS
from dptta_jax.errors import UserError
from dptta_jax.reporting.protocol import predictions_of, protocol_of, variant_of
from dptta_jax.storage import manifest
from dptta_jax.storage.results import Results, is_finished, read_results
from dptta_jax.storage.workdir import Workdir


class Arm(NamedTuple):
    """The runs of one arm differ only in their seeds."""

    method: str  # empty for the source model. It says online or final where a comparison has both
    mode: str
    noise: str  # empty outside dp
    epsilon: float  # infinite without noise
    variant: str  # what else sets it apart from another arm of the same cell

    @property
    def column(self) -> str:
        if self.mode != "dp":
            return self.mode
        return "dp, σ = 0" if math.isinf(self.epsilon) else f"ε = {self.epsilon:.6g}"

    @property
    def name(self) -> str:
        return ", ".join(part for part in (self.method, self.column, self.noise, self.variant) if part)

    @property
    def mode_name(self) -> str:
        return self._replace(method="", variant="").name


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Runs under one protocol: the same weights, images, stream and scoring."""

    arms: dict[Arm, list[Results]]

    @property
    def sample(self) -> Results:
        return next(iter(self.arms.values()))[0]

    @property
    def runs(self) -> list[Results]:
        return [run for runs in self.arms.values() for run in runs]

    @property
    def source(self) -> list[Results]:
        return [run for run in self.runs if run["config"]["mode"] == "source"]

    @property
    def has_labels(self) -> bool:
        return self.sample["mean_top1"] is not None

    @property
    def predictions(self) -> list[str]:
        return _kinds_of_predictions(self.runs)

    def by_rising_accuracy(self) -> list[tuple[Arm, list[Results]]]:
        return sorted(self.arms.items(), key=lambda item: statistics.mean(run["mean_top1"] or 0 for run in item[1]))

    def best_variants(self) -> dict[Arm, list[Results]]:
        """Leaves out runs with a filter of the user's, which would pass for their mode's own."""
        best = {
            arm._replace(variant=""): runs
            for arm, runs in self.by_rising_accuracy()
            if all(runs[0]["config"][name] is None for name in LIMITS)
        }
        return {arm: best[arm] for arm in sorted(best)}


def read_workdirs(locations: Sequence[str]) -> tuple[list[Results], int]:
    """The finished trials, and how many are not."""
    results: dict[str, Results] = {}
    unfinished = 0
    for location in locations:
        workdir = Workdir(location)
        if workdir.exists(manifest.MANIFEST):
            names = list(workdir.read_json(manifest.MANIFEST, manifest.FORMAT_VERSION)["trials"])
        elif is_finished(workdir, ""):
            names = [""]
        else:
            raise UserError(f"{location} is not the workdir of a run or a sweep. Give the folder that --workdir named.")
        finished = [read_results(workdir, name) for name in names if is_finished(workdir, name)]
        unfinished += len(names) - len(finished)
        results |= {json.dumps(result): result for result in finished}  # a run that is named twice counts once
    if not results:
        raise UserError("No trial has finished yet. Wait for the job, or resume it.")
    return list(results.values()), unfinished


def comparisons(results: Sequence[Results]) -> list[Comparison]:
    protocols = defaultdict(list)
    for result in results:
        protocols[json.dumps(protocol_of(result))].append(result)
    return [Comparison(_arms(runs)) for runs in protocols.values()]


def _arms(runs: Sequence[Results]) -> dict[Arm, list[Results]]:
    cells, is_mixed = defaultdict(list), len(_kinds_of_predictions(runs)) > 1
    for run in runs:
        config = run["config"]
        method = config["method"]["name"] + f" ({predictions_of(run)})" * is_mixed
        method = "" if config["mode"] == "source" else method
        noise = config["noise"] if config["mode"] == "dp" else ""
        cells[Arm(method, config["mode"], noise, config["epsilon"] or float("inf"), "")].append(run)
    arms = defaultdict(list)
    for cell, members in sorted(cells.items()):
        details = [variant_of(run) for run in members]
        names = dict.fromkeys(name for detail in details for name in detail)
        differing = [name for name in names if _count_kinds(details, [name]) > 1]
        others = [name for name in differing if name != "learning_rate"]
        all_tuned = all(run["config"]["tuning_rates"] for run in members)
        if all_tuned and _count_kinds(details, others) == _count_kinds(details, differing):
            differing = others  # a tuned rate follows from them, and would keep like runs off one row of a table
        for run, detail in zip(members, details, strict=True):
            shown = [name for name in names if (name in detail if name in LIMITS else name in differing)]
            arms[cell._replace(variant=", ".join(f"{name}={detail.get(name)}" for name in shown))].append(run)
    return dict(arms)


def _kinds_of_predictions(runs: Sequence[Results]) -> list[str]:
    """The source model's are of either kind."""
    return sorted({predictions_of(run) for run in runs if run["config"]["mode"] != "source"})


def _count_kinds(details: Sequence[dict[str, Any]], names: Sequence[str]) -> int:
    return len({tuple(str(detail.get(name)) for name in names) for detail in details})

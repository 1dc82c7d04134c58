"""Reads finished trials, and groups those that may be compared and those that may be averaged."""

import dataclasses
import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dptta_jax.errors import UserError
from dptta_jax.experiment import manifest
from dptta_jax.experiment.config import flattened
from dptta_jax.experiment.recipe import LIMITS
from dptta_jax.experiment.results import Results, is_finished, read_results
from dptta_jax.experiment.workdir import Workdir

_PROTOCOL = (
    "setting", "batch_size", "dtype", "image_size", "data.severity", "data.preprocess", "data.order", "data.shuffle",
    "data.concentration", "data.classes", "data.generate",
)  # fmt: skip


class Arm(NamedTuple):
    """The runs of one arm differ only in their seeds."""

    method: str  # empty for the source model
    mode: str
    noise: str  # empty outside dp
    epsilon: float  # infinite without noise
    variant: str  # what else sets it apart from another arm of the same cell


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Runs under one protocol: the same weights, images, stream and scoring."""

    arms: dict[Arm, list[Results]]

    @property
    def sample(self) -> Results:
        return next(iter(self.arms.values()))[0]

    def by_rising_accuracy(self) -> list[tuple[Arm, list[Results]]]:
        return sorted(self.arms.items(), key=lambda item: statistics.mean(run["mean_top1"] or 0 for run in item[1]))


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
        config, domains = flattened(result["config"]), [(d["name"], d["images"]) for d in result["domains"]]
        hashes = [result[f"{part}_sha256"] for part in ("weights", "model_config", "data")]
        key = [hashes, domains, [config[name] for name in _PROTOCOL]]
        protocols[json.dumps(key)].append(result)
    return [Comparison(_arms(runs)) for runs in protocols.values()]


def mean_and_spread(values: Sequence[float]) -> tuple[float, float | None]:
    return statistics.mean(values), statistics.stdev(values) if len(values) > 1 else None


def mean_curve(runs: Sequence[Results], points: int | None = None) -> tuple[list[int], list[float]]:
    """Images seen, and top-1 in the window that ends there. Windows are joined so as to leave `points` at most."""
    images, top1 = runs[0]["curve"]["images"], np.array([run["curve"]["top1"] for run in runs], float).mean(0)
    groups = np.array_split(np.arange(len(images)), min(points or len(images), len(images)))
    return [images[group[-1]] for group in groups], [float(top1[group].mean()) for group in groups]


def _arms(runs: Sequence[Results]) -> dict[Arm, list[Results]]:
    cells = defaultdict(list)
    for run in runs:
        config = run["config"]
        method = "" if config["mode"] == "source" else config["method"]["name"]
        noise = config["noise"] if config["mode"] == "dp" else ""
        cells[Arm(method, config["mode"], noise, config["epsilon"] or float("inf"), "")].append(run)
    arms = defaultdict(list)
    for cell, members in sorted(cells.items()):
        details = [_details(run) for run in members]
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


def _count_kinds(details: Sequence[dict[str, Any]], names: Sequence[str]) -> int:
    return len({tuple(str(detail.get(name)) for name in names) for detail in details})


def _details(run: Results) -> dict[str, Any]:
    config = run["config"]
    if config["mode"] == "source":
        return {}
    shared = {name: config[name] for name in ("learning_rate", "clip_norm", "delta", "max_appearances")}
    shared |= {name: config[name] for name in LIMITS if config[name] is not None}
    return shared | config["method"] | {"seeded_noise": config["noise_seed"] is not None}

"""What is measured of an arm's runs: a mean with its spread."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dptta_jax.reporting.collect import Comparison
from dptta_jax.storage.results import Results


class Score(NamedTuple):
    mean: float
    spread: float | None = None  # the standard deviation over runs
    runs: int | None = None
    diverged: int = 0
    is_count: bool = False


def averaged(values: Iterable[float | None], diverged: int = 0) -> Score | None:
    """Over the values that there are."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    return Score(statistics.mean(known), statistics.stdev(known) if len(known) > 1 else None, len(known), diverged)


def score(runs: Sequence[Results], domain: int | None = None) -> Score | None:
    """A diverged run counts, with its failures as wrong answers: leaving it out would flatter its arm."""
    return averaged((_top1(run, domain) for run in runs), _count_diverged(runs))


def gain(runs: Sequence[Results], source: Sequence[Results], domain: int | None = None) -> Score | None:
    """Each run's top-1 less the source model's on the same images: from a run at its seed, or as it recorded itself."""
    by_seed = defaultdict(list)
    for run in source:
        if (top1 := _top1(run, domain)) is not None:
            by_seed[run["config"]["seed"]].append(top1)

    def of(run: Results) -> float | None:
        if run["config"]["seed"] in by_seed and (top1 := _top1(run, domain)) is not None:
            return top1 - statistics.mean(by_seed[run["config"]["seed"]])
        return run.get("mean_gain") if domain is None else run["domains"][domain].get("gain")

    return averaged(map(of, runs), _count_diverged(run for run in runs if of(run) is not None))


def check_gain(runs: Sequence[Results]) -> Score | None:
    return averaged(run["comparison"]["gain"] for run in _checked(runs))


def has_one_check(comparison: Comparison) -> bool:
    """Whether there are gains on check images, and all on the same ones."""
    runs = _checked(comparison.runs)
    return len({(run["config"].get("check_data"), run["comparison"]["images"]) for run in runs}) == 1


def counted(values: Iterable[int]) -> Score | None:
    return (found := averaged(values)) and found._replace(is_count=True)


def recorded(runs: Sequence[Results], part: str, name: str) -> Score | None:
    """A figure of `diagnostics`, `health` or `timing`, over the runs that have it."""
    values = [value for run in runs if (value := (run.get(part) or {}).get(name)) is not None]
    return counted(values) if all(isinstance(value, int) for value in values) else averaged(values)


def step_time(runs: Sequence[Results]) -> Score:
    found = recorded(runs, "timing", "ms_per_step")
    assert found, "only where times can be compared"
    return found


def can_compare_times(comparison: Comparison) -> bool:
    """Whether there are several arms, and each run had the same devices to itself."""
    runs = comparison.runs
    alone = all(run["timing"]["trials_in_wave"] == 1 and run["timing"]["ms_per_step"] for run in runs)
    return alone and len(comparison.arms) > 1 and len({json.dumps(run["devices"]) for run in runs}) == 1


def mean_curve(runs: Sequence[Results], points: int | None = None) -> tuple[list[int], list[float]]:
    """Images seen, and top-1 in the window that ends there. Windows are joined so as to leave `points` at most."""
    images, top1 = runs[0]["curve"]["images"], np.array([run["curve"]["top1"] for run in runs], float).mean(0)
    groups = np.array_split(np.arange(len(images)), min(points or len(images), len(images)))
    return [images[group[-1]] for group in groups], [float(top1[group].mean()) for group in groups]


def _checked(runs: Sequence[Results]) -> list[Results]:
    return [run for run in runs if (run.get("comparison") or {}).get("scored_on") == "check_data"]


def _top1(run: Results, domain: int | None) -> float | None:
    return run["mean_top1"] if domain is None else run["domains"][domain]["top1"]


def _count_diverged(runs: Iterable[Results]) -> int:
    return sum(run["status"] == "diverged" for run in runs)

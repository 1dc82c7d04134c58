"""The report's tables, as cells that any format can write."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

from dptta_jax.experiment.recipe import LIMITS
from dptta_jax.experiment.results import Results
from dptta_jax.reporting import paper
from dptta_jax.reporting.collect import Arm, Comparison, mean_and_spread

_BASELINES = ("source", "plain", "batch_clip", "clip")


class Score(NamedTuple):
    mean: float
    spread: float | None = None  # the standard deviation over runs
    runs: int | None = None
    diverged: int = 0


class Table(NamedTuple):
    labels: list[str]  # the headers of the columns that name a row
    columns: list[str]
    rows: list[tuple[list[str], list[Score | None]]]
    quantity: str = "top1"
    digits: int = 1


def score(runs: Sequence[Results], domain: int | None = None) -> Score | None:
    """A diverged run counts, with its failures as wrong answers: leaving it out would flatter its arm."""
    values = [run["mean_top1"] if domain is None else run["domains"][domain]["top1"] for run in runs]
    if None in values:
        return None
    return Score(*mean_and_spread(values), len(runs), sum(run["status"] == "diverged" for run in runs))


def diagnostic(runs: Sequence[Results], name: str) -> Score | None:
    values = [run["diagnostics"][name] for run in runs if run["diagnostics"] and run["diagnostics"][name] is not None]
    return Score(*mean_and_spread(values), len(values)) if values else None


def step_time(runs: Sequence[Results]) -> Score:
    return Score(*mean_and_spread([run["timing"]["ms_per_step"] for run in runs]), len(runs))


def can_compare_times(comparison: Comparison) -> bool:
    """Whether there are several arms, and each run had the same devices to itself."""
    runs = [run for some in comparison.arms.values() for run in some]
    alone = all(run["timing"]["trials_in_wave"] == 1 and run["timing"]["ms_per_step"] for run in runs)
    return alone and len(comparison.arms) > 1 and len({json.dumps(run["devices"]) for run in runs}) == 1


def best_variants(comparison: Comparison) -> dict[Arm, list[Results]]:
    """Leaves out runs with a filter of the user's, which would pass for their mode's own."""
    best = {
        arm._replace(variant=""): runs
        for arm, runs in comparison.by_rising_accuracy()
        if all(runs[0]["config"][name] is None for name in LIMITS)
    }
    return {arm: best[arm] for arm in sorted(best)}


def column_of(arm: Arm) -> str:
    if arm.mode != "dp":
        return arm.mode
    return "dp, σ = 0" if math.isinf(arm.epsilon) else f"ε = {arm.epsilon:.6g}"


def arm_name(arm: Arm) -> str:
    return ", ".join(part for part in (arm.method, column_of(arm), arm.noise, arm.variant) if part)


def mode_name(arm: Arm) -> str:
    return arm_name(arm._replace(method="", variant=""))


def accuracy_table(comparison: Comparison) -> Table:
    """Method × ε. A method's baselines stand on each of its rows."""
    cells = {arm: score(runs) for arm, runs in comparison.arms.items()}
    if paper.follows_the_paper(comparison):
        cells |= {arm._replace(method=f"{arm.method} (paper)"): Score(value) for arm, value in paper.FIGURES.items()}
    in_order = sorted(cells, key=lambda arm: ((*_BASELINES, "dp").index(arm.mode), arm.epsilon))
    columns = list(dict.fromkeys(map(column_of, in_order)))
    keys = {(arm.method, arm.noise, arm.variant) for arm in cells}
    covered = {("", "", "")} | {(method, "", "") for method, noise, variant in keys if noise or variant}
    rows = []
    for method, noise, variant in sorted(keys - covered or keys):
        shown = [(method, noise, variant), (method, "", "")] + [("", "", "")] * (not method.endswith("(paper)"))
        found = {column_of(arm): cell for arm, cell in cells.items() if (arm.method, arm.noise, arm.variant) in shown}
        name = f"{method} ({variant})" if variant else method or "none"
        rows.append(([name, noise], [found.get(column) for column in columns]))
    return Table(["method", "noise"], columns, rows)


def corruption_table(comparison: Comparison) -> Table:
    names = [domain["name"] for domain in comparison.sample["domains"]]
    rows = [
        ([arm_name(arm)], [*(score(runs, number) for number in range(len(names))), score(runs)])
        for arm, runs in comparison.arms.items()
    ]
    return Table(["run"], [*names, "mean"], rows)


def diagnostics_table(comparison: Comparison) -> Table | None:
    names = {"kept, %": "percent_kept", "clipped, %": "percent_clipped", "rank correlation": "rank_correlation"}
    rows = [([arm_name(arm)], [diagnostic(runs, n) for n in names.values()]) for arm, runs in comparison.arms.items()]
    rows = [row for row in rows if any(row[1])]
    return Table(["run"], list(names), rows, "value", 2) if rows else None


def time_table(comparison: Comparison) -> Table | None:
    if not can_compare_times(comparison):
        return None
    times = {arm: step_time(runs) for arm, runs in comparison.arms.items()}
    plain = {arm.method: step_time(runs).mean for arm, runs in best_variants(comparison).items() if arm.mode == "plain"}
    rows = [
        ([arm_name(arm)], [found, Score(found.mean / plain[arm.method]) if arm.method in plain else None])
        for arm, found in times.items()
    ]
    return Table(["run"], ["ms a batch", "against plain"], rows, "value", 2)

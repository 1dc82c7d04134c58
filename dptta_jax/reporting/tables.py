"""The report's tables, as cells that any format can write."""

import math
from collections.abc import Sequence
from typing import NamedTuple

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


def score(runs: Sequence[Results], domain: int | None = None) -> Score | None:
    """A diverged run counts, with its failures as wrong answers: leaving it out would flatter its arm."""
    values = [run["mean_top1"] if domain is None else run["domains"][domain]["top1"] for run in runs]
    if None in values:
        return None
    return Score(*mean_and_spread(values), len(runs), sum(run["status"] == "diverged" for run in runs))


def column_of(arm: Arm) -> str:
    if arm.mode != "dp":
        return arm.mode
    return "dp, σ = 0" if math.isinf(arm.epsilon) else f"ε = {arm.epsilon:.6g}"


def arm_name(arm: Arm) -> str:
    return ", ".join(part for part in (arm.method, column_of(arm), arm.noise, arm.variant) if part)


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

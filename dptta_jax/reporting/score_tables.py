"""The report's tables, as cells that any format can write."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dptta_jax.reporting import paper
from dptta_jax.reporting.collect import Arm, Comparison
from dptta_jax.reporting.scores import (
    Score,
    can_compare_times,
    check_gain,
    counted,
    gain,
    has_one_check,
    recorded,
    score,
    step_time,
)
from dptta_jax.storage.results import Results

_MODES = ("source", "plain", "batch_clip", "clip", "dp")
_VERDICTS = ("better", "unclear", "worse")


class Table(NamedTuple):
    labels: list[str]  # the headers of the columns that name a row
    columns: list[str]
    rows: Sequence[tuple[list[str], Sequence[Score | None]]]
    quantity: str = "top1"
    style: str = ".1f"  # of the means
    notes: Sequence[str] = ()  # to read under it


def accuracy_table(comparison: Comparison) -> Table:
    cells = {arm: score(runs) for arm, runs in comparison.arms.items()}
    if not paper.follows_the_paper(comparison):
        return _method_by_budget(cells)
    cells |= {arm._replace(method=f"{arm.method} (paper)"): Score(value) for arm, value in paper.FIGURES.items()}
    return _method_by_budget(cells)._replace(notes=[paper.CAVEAT])


def gain_table(comparison: Comparison) -> Table | None:
    source = comparison.source
    cells = {arm: gain(runs, source) for arm, runs in comparison.arms.items() if arm.mode != "source"}
    return _method_by_budget(cells)._replace(quantity="gain", style="+z.1f") if any(cells.values()) else None


def check_gain_table(comparison: Comparison) -> Table | None:
    cells = {arm: check_gain(runs) for arm, runs in comparison.arms.items() if arm.mode != "source"}
    is_shown = has_one_check(comparison) and any(cells.values())
    return _method_by_budget(cells)._replace(quantity="gain", style="+z.1f") if is_shown else None


def domain_table(comparison: Comparison) -> Table:
    return _arm_by_domain(comparison, comparison.arms, score)


def domain_gain_table(comparison: Comparison) -> Table | None:
    source = comparison.source
    arms = {arm: runs for arm, runs in comparison.arms.items() if arm.mode != "source" and gain(runs, source)}
    table = _arm_by_domain(comparison, arms, lambda runs, domain: gain(runs, source, domain))
    return table._replace(quantity="gain", style="+z.1f") if arms and len(comparison.sample["domains"]) > 1 else None


def verdict_table(comparison: Comparison) -> Table | None:
    """How many of an arm's runs were better than the source model, and how many worse, beyond chance."""
    rows = []
    for arm, runs in comparison.arms.items():
        found = [run["comparison"] for run in runs if run.get("comparison") and arm.mode != "source"]
        for images in sorted({one["scored_on"] for one in found}):
            verdicts = [one["verdict"] for one in found if one["scored_on"] == images]
            rows.append(([arm.name, images], [Score(verdicts.count(name), is_count=True) for name in _VERDICTS]))
    return Table(["run", "scored on"], list(_VERDICTS), rows, "runs") if rows else None


def phase_table(comparison: Comparison) -> Table | None:
    """How often a run kept what each phase proposed."""
    kept = {
        arm: [(phase["name"], phase["times_kept"]) for run in runs for phase in run.get("phases") or ()]
        for arm, runs in comparison.arms.items()
    }
    names = list(dict.fromkeys(name for pairs in kept.values() for name, _ in pairs))
    rows = [
        ([arm.name], [counted(times for own, times in pairs if own == name) for name in names])
        for arm, pairs in kept.items()
        if pairs
    ]
    return Table(["run"], names, rows, "times_kept") if rows else None


def health_table(comparison: Comparison) -> Table | None:
    """Every figure that the runs' `health` has. Under it stand the reasons of each arm's first run with a warning."""
    arms = {arm: some for arm, runs in comparison.arms.items() if (some := [run for run in runs if run.get("health")])}
    figures = (item for runs in arms.values() for run in runs for item in run["health"].items())
    names = list(dict.fromkeys(name for name, value in figures if type(value) in (int, float)))
    rows, notes = [], []
    for arm, runs in arms.items():
        warned = [run for run in runs if run["health"]["status"] == "warning"]
        counts = Counter(run["health"]["status"] for run in runs if run["health"]["status"] != "ok")
        status = ", ".join(f"{name} in {n} of {len(runs)}" for name, n in sorted(counts.items(), reverse=True)) or "ok"
        rows.append(([arm.name, status], [recorded(runs, "health", name) for name in names]))
        notes += [
            f"{arm.name}, seed {r['config']['seed']}: {why}" for r in warned[:1] for why in r["health"]["reasons"]
        ]
    return (
        Table(["run", "health"], [name.replace("_", " ") for name in names], rows, "value", ".3f", notes)
        if rows
        else None
    )


def diagnostics_table(comparison: Comparison) -> Table | None:
    names = {"kept, %": "percent_kept", "clipped, %": "percent_clipped", "rank correlation": "rank_correlation"}
    rows = [
        ([arm.name], [recorded(runs, "diagnostics", name) for name in names.values()])
        for arm, runs in comparison.arms.items()
    ]
    rows = [row for row in rows if any(row[1])]
    return Table(["run"], list(names), rows, "value", ".2f") if rows else None


def time_table(comparison: Comparison) -> Table | None:
    if not can_compare_times(comparison):
        return None
    times = {arm: step_time(runs) for arm, runs in comparison.arms.items()}
    plain = {
        arm.method: step_time(runs).mean for arm, runs in comparison.best_variants().items() if arm.mode == "plain"
    }
    rows = [
        ([arm.name], [found, Score(found.mean / plain[arm.method]) if arm.method in plain else None])
        for arm, found in times.items()
    ]
    return Table(["run"], ["ms a batch", "against plain"], rows, "value", ".2f")


def _method_by_budget(cells: dict[Arm, Score | None]) -> Table:
    """A method's baselines stand on each of its rows."""
    in_order = sorted(cells, key=lambda arm: (_MODES.index(arm.mode), arm.epsilon))
    columns = list(dict.fromkeys(arm.column for arm in in_order))
    keys = {(arm.method, arm.noise, arm.variant) for arm in cells}
    covered = {("", "", "")} | {(method, "", "") for method, noise, variant in keys if noise or variant}
    rows = []
    for method, noise, variant in sorted(keys - covered or keys):
        shown = [(method, noise, variant), (method, "", "")] + [("", "", "")] * (not method.endswith("(paper)"))
        found = {arm.column: cell for arm, cell in cells.items() if (arm.method, arm.noise, arm.variant) in shown}
        name = f"{method} ({variant})" if variant else method or "none"
        rows.append(([name, noise], [found.get(column) for column in columns]))
    return Table(["method", "noise"], columns, rows)


def _arm_by_domain(
    comparison: Comparison, arms: dict[Arm, list[Results]], measure: Callable[[list[Results], int | None], Score | None]
) -> Table:
    names = [domain["name"] for domain in comparison.sample["domains"]]
    rows = [([arm.name], [measure(runs, n) for n in [*range(len(names)), None]]) for arm, runs in arms.items()]
    return Table(["run"], [*names, "mean"], rows)

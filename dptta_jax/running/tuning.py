"""Picks the winners of a sweep over η and C, and writes them as presets."""

import dataclasses
import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from dptta_jax.config.preset_table import Preset, presets_csv
from dptta_jax.config.schema import LIMITS
from dptta_jax.data.sources.demo import is_demo
from dptta_jax.privacy.accounting import epsilon_for
from dptta_jax.storage.results import Results
from dptta_jax.storage.workdir import Workdir

_SETUP = ("image_size", "input", "data", "pull", "adapts")  # what a table of presets has no column for


def source_name(source: str) -> str:
    """The same for every way of naming one source of images."""
    return source if is_demo(source) or source.startswith("tfds:") else str(Path(source).expanduser().resolve())


def write_winners(workdir: Workdir, results: Sequence[Results], say: Callable[[str], None]) -> None:
    """Writes `presets.csv` if the sweep compared step sizes on one model and one set of data."""
    setups = {json.dumps([r["weights_sha256"], *map(r["config"].get, _SETUP)]) for r in results}
    contests = _contests(results)
    if len(setups) > 1 or all(len(entries) == 1 for entries in contests.values()):
        return
    winners = [max(entries, key=lambda entry: entry[1]) for entries in contests.values()]
    source = source_name(results[0]["config"]["data"]["source"])
    with workdir.writing("presets.csv") as path:
        path.write_text(
            presets_csv((dataclasses.replace(p, tuned_on=source), score) for p, score in winners), encoding="utf-8"
        )
    say(f"The best settings are in {workdir.location}/presets.csv. Give that to a run as --config.presets.")
    if source != "demo:tuning":
        say(
            f"They were chosen on the images of {source}. If those are private, ε does not cover the choice; "
            "and a score on the same photos, under any corruption, flatters them."
        )


def merit(result: Results) -> float:
    """A run that diverged never wins, however well it began."""
    return result["mean_top1"] * (result["status"] == "finished")


def _contests(results: Sequence[Results]) -> dict[Preset, list[tuple[Preset, float]]]:
    """For each cell of a preset table, its candidates with their mean top-1 over seeds."""
    top1 = defaultdict(list)
    for result in results:
        config, method = result["config"], result["config"]["method"]
        has_a_cell = config["learning_rate"] is not None and (config["mode"] != "dp" or config["epsilon"])
        if result["mean_top1"] is None or not has_a_cell or any(config[name] is not None for name in LIMITS):
            continue
        epsilon = float(f"{epsilon_for(config['noise_multiplier']):.4g}") if config["mode"] == "dp" else None
        shared = {
            name: config[name] for name in ("setting", "mode", "learning_rate", "clip_norm", "noise", "batch_size")
        }
        own = {"method": method["name"], "rho": method["rho"], "fisher_alpha": method["fisher_alpha"]}
        top1[Preset(**shared, **own, epsilon=epsilon)].append(merit(result))
    contests = defaultdict(list)
    for preset, values in top1.items():
        cell = dataclasses.replace(preset, learning_rate=0.0, clip_norm=None, rho=None, fisher_alpha=None)
        contests[cell].append((preset, statistics.mean(values)))
    return contests

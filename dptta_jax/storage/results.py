"""`results.json`. It is written last, and marks a trial as finished."""

from collections.abc import Sequence
from typing import Any

from dptta_jax.privacy.accounting import composed_epsilon
from dptta_jax.privacy.history import total_epsilon
from dptta_jax.privacy.statement import rounded_up
from dptta_jax.storage import migrations
from dptta_jax.storage.workdir import Workdir

FORMAT_VERSION = 1
Results = dict[str, Any]


def is_finished(workdir: Workdir, trial_name: str) -> bool:
    return workdir.exists(f"{trial_name}/results.json")


def read_results(workdir: Workdir, trial_name: str) -> Results:
    return migrations.results(workdir.read_json(f"{trial_name}/results.json", FORMAT_VERSION))


def write_results(workdir: Workdir, trial_name: str, results: Results) -> None:
    workdir.write_json(f"{trial_name}/results.json", {"format_version": FORMAT_VERSION} | results)


def composition(results: Sequence[Results]) -> str:
    """What releasing all the models of these runs would cost, if they all saw the same images."""
    private = [result["privacy"] for result in results if result["privacy"]]
    exposed = sum(not result["privacy"] and result["config"]["mode"] != "source" for result in results)
    if not private:
        return "No run here has a privacy guarantee."
    delta = min(statement["delta"] for statement in private)
    total = rounded_up(total_epsilon(private, delta))
    text = f"Releasing these {len(private)} private models would compose to ε = {total} per image at δ = {delta:g}"
    if all(statement["mu_per_photo"] for statement in private):
        per_photo = composed_epsilon([2 / statement["mu_per_photo"] for statement in private], delta)
        text += f" ({rounded_up(per_photo)} per photo)"
    others = f" The {exposed} other adapted models have no guarantee at all." if exposed else ""
    return f"{text}.{others} Accuracies are not covered."

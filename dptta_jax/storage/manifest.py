"""`run.json`: what a workdir was started for, so that only the same job may carry on in it."""

from collections.abc import Mapping
from typing import Any

from dptta_jax.errors import UserError, listed
from dptta_jax.storage import migrations
from dptta_jax.storage.workdir import Workdir

FORMAT_VERSION = 1
MANIFEST = "run.json"
THE_DATA_SETS = "the data set's own"  # classes
_OUR_NAMES = (
    "results.json", "predictions.csv", "diagnostics.csv", "report.html", "model", "checkpoint", "trials", "presets.csv",
)  # fmt: skip
_HASHED = {
    "weights": "the model's weights have changed",
    "model_config": "the model's config has changed",
    "phases": "the method's phases have changed",
    "class_shares": "the shares of class_mix have changed",
    "code": "the method's file has changed",
    "data": "the data has changed (files, labels or content)",
}
Identities = Mapping[str, dict[str, Any]]  # by trial: its fields, and the hashes above


def read_manifest(workdir: Workdir) -> Identities:
    trials = workdir.read_json(MANIFEST, FORMAT_VERSION)["trials"]
    return {name: migrations.identity(identity, THE_DATA_SETS) for name, identity in trials.items()}


def stored_trials(location: str | None) -> Identities:
    """Those of the job that a workdir was started for, if any."""
    workdir = Workdir(location) if location else None
    return read_manifest(workdir) if workdir and workdir.exists(MANIFEST) else {}


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Between two identities. How the step sizes came about is no part of that."""
    keys = [key for key in now if before.get(key) != now[key] and key != "choice"]
    return [_HASHED.get(key, f"{key} was {before.get(key)}, and is now {now[key]}") for key in keys]


def claim(workdir: Workdir, wanted: Identities) -> None:
    """Records these trials in a new workdir, or checks that a used one has none but these."""
    if not (stored := stored_trials(workdir.location)) and (foreign := list(filter(workdir.exists, _OUR_NAMES))):
        raise UserError(f"{workdir.location} already holds {listed(foreign)}, from elsewhere. Use a new workdir.")
    for name, before in stored.items():
        if name not in wanted or differences(before, wanted[name]):
            others = [now for other, now in wanted.items() if other == name or other not in stored]
            changes = min((differences(before, now) for now in others), key=len, default=[])
            changes = changes or [f"it had {name or 'a single run'}, which is now left out"]
            raise UserError(
                f"{workdir.location} holds another job: {'; '.join(changes[:4])}. "
                "Undo the change to carry on, or use a new workdir."
            )
    if wanted.keys() != stored.keys():
        workdir.write_json(MANIFEST, {"format_version": FORMAT_VERSION, "trials": {**wanted, **stored}})

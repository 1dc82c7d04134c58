"""`run.json`: what a workdir was started for, so that only the same job may carry on in it."""

from collections.abc import Mapping
from typing import Any

from dptta_jax.errors import UserError, listed
from dptta_jax.storage import migrations
from dptta_jax.storage.workdir import Workdir

FORMAT_VERSION = 1
MANIFEST = "run.json"
THE_DATA_SETS = "the data set's own"  # classes
_OUR_NAMES = ("results.json", "predictions.csv", "diagnostics.csv", "model", "checkpoint", "trials", "presets.csv")
_HASHED = {
    "weights": "the model's weights have changed",
    "model_config": "the model's config has changed",
    "code": "the method's file has changed",
    "data": "the data has changed (files, labels or content)",
}
Identities = Mapping[str, dict[str, Any]]  # by trial: its fields, and the hashes above


def read_manifest(workdir: Workdir) -> Identities:
    trials = workdir.read_json(MANIFEST, FORMAT_VERSION)["trials"]
    return {name: migrations.identity(identity, THE_DATA_SETS) for name, identity in trials.items()}


def stored_trials(location: str | None) -> list[dict[str, Any]]:
    """The identities of the job that a workdir was started for, if any."""
    workdir = Workdir(location) if location else None
    return list(read_manifest(workdir).values()) if workdir and workdir.exists(MANIFEST) else []


def claim(workdir: Workdir, wanted: Identities) -> None:
    """Records these trials in a new workdir, or checks that a used one has the same."""
    if not workdir.exists(MANIFEST):
        if foreign := [name for name in _OUR_NAMES if workdir.exists(name)]:
            raise UserError(f"{workdir.location} already holds {listed(foreign)}, from elsewhere. Use a new workdir.")
        workdir.write_json(MANIFEST, {"format_version": FORMAT_VERSION, "trials": wanted})
        return
    stored = read_manifest(workdir)
    changes = [] if len(stored) == len(wanted) else [f"it had {len(stored)} trials, and now {len(wanted)}"]
    for before, now in zip(stored.values(), wanted.values(), strict=False):
        changes = changes or [_change(key, before.get(key), now[key]) for key in now if before.get(key) != now[key]]
    if changes or list(stored) != list(wanted):
        raise UserError(
            f"{workdir.location} holds another job: {'; '.join(changes[:4]) or 'its trials have other names'}. "
            "Undo the change to carry on, or use a new workdir."
        )


def _change(name: str, before: Any, now: Any) -> str:
    return _HASHED.get(name, f"{name} was {before}, and is now {now}")

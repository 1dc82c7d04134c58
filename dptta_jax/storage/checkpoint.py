"""The resume checkpoint of the wave that is running. It holds noise keys, so it is private, and goes when that ends.

`progress.json` is written last, and names the state and the predictions that count. Predictions stay in here until
the wave ends, so no output of a step that might be done again has ever been published.

The state has a group of leaves for each cohort, with a row for each of its trials. Format 2 names them
`COHORT:LEAF`; format 1 numbered them.
"""

import collections
import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dptta_jax.errors import UserError, first_line
from dptta_jax.storage.digests import digest_of
from dptta_jax.storage.workdir import Workdir

FORMAT_VERSION = 2
FOLDER = "checkpoint"
_PROGRESS = f"{FOLDER}/progress.json"
Leaves = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Progress:
    trials: list[str]
    platform: str  # the saved keys may be used again only on the same one
    step: int = 0
    chunks: tuple[int, ...] = ()  # the first step of each file of predictions
    seconds: float = 0.0
    ms_per_step: float | None = None  # of the whole wave, without compilation
    short_tails: bool = False  # release 0.1.0 took some of the steps
    sha256: str | None = None  # of the state and its place in the stream; None in format 1


def read_progress(workdir: Workdir) -> Progress | None:
    if not workdir.exists(_PROGRESS):
        return None
    stored = workdir.read_json(_PROGRESS, FORMAT_VERSION)
    with _if_damaged(workdir):
        stored.setdefault("short_tails", stored.pop("format_version") == 1)
        stored["chunks"] = tuple(stored["chunks"])
        return Progress(**stored)


def save(workdir: Workdir, progress: Progress, cohorts: Sequence[Leaves], outputs: Sequence[np.ndarray]) -> None:
    """`cohorts` is the adapted state; `outputs` has each trial's predictions since the last checkpoint."""
    workdir.make_private_folder(FOLDER)
    with workdir.writing(f"{FOLDER}/outputs/{progress.chunks[-1]}.npz") as path, path.open("wb") as file:
        np.savez(file, *outputs)
        path.chmod(0o600)
    state = f"state-{progress.step}"
    leaves = {f"{number}:{name}": leaf for number, cohort in enumerate(cohorts) for name, leaf in cohort.items()}
    with workdir.writing(f"{FOLDER}/{state}") as path:
        try:
            with _orbax() as checkpointer:
                checkpointer.save(path, leaves)
        except ValueError as error:  # how TensorStore reports a full disk
            raise OSError(first_line(error)) from error
        for inner in (path, *path.rglob("*")):
            inner.chmod(0o700 if inner.is_dir() else 0o600)
    sealed = dataclasses.asdict(progress) | {"sha256": _digest(leaves, progress)}
    workdir.write_json(_PROGRESS, {"format_version": FORMAT_VERSION} | sealed)
    for name in set(workdir.names_in(FOLDER)) - {state, "outputs", "progress.json"}:
        workdir.remove(f"{FOLDER}/{name}")


def restore(workdir: Workdir, progress: Progress, names: Sequence[Sequence[str]]) -> list[Leaves]:
    """Each trial's state. `names` has each trial's leaves, in the order in which format 1 numbered them."""
    with saved_outputs(workdir, progress):  # which checks them now, and not after hours more of work
        pass
    with _if_damaged(workdir):
        with workdir.reading(f"{FOLDER}/state-{progress.step}") as path, _orbax() as checkpointer:
            leaves = {name: np.asarray(leaf) for name, leaf in checkpointer.restore(path).items()}
        if progress.sha256 not in (None, _digest(leaves, progress)):
            raise ValueError("its state is not the one that was saved")
        trials: list[Leaves] = []
        for cohort in _named(leaves) if progress.sha256 else _numbered(leaves, names):
            trials += [dict(zip(cohort, row, strict=True)) for row in zip(*cohort.values(), strict=True)]
        return [{name: trial[name] for name in wanted} for trial, wanted in zip(trials, names, strict=True)]


def _named(leaves: Leaves) -> list[Leaves]:
    cohorts = collections.defaultdict[int, Leaves](dict)
    for key, leaf in leaves.items():
        number, _, name = key.partition(":")
        cohorts[int(number)][name] = leaf
    return [cohorts[number] for number in sorted(cohorts)]


def _numbered(leaves: Leaves, names: Sequence[Sequence[str]]) -> Iterator[Leaves]:
    in_order, trial = iter([leaves[str(number)] for number in range(len(leaves))]), 0
    while trial < len(names):
        yield (cohort := {name: next(in_order) for name in names[trial]})
        trial += len(cohort[names[trial][0]])


def _digest(leaves: Leaves, progress: Progress) -> str:
    return digest_of(leaves, json.dumps([progress.trials, progress.step, progress.chunks]))


@contextlib.contextmanager
def _if_damaged(workdir: Workdir) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax's and NumPy's failures have no common base
        raise UserError(
            f"The checkpoint in {workdir.location} is damaged ({first_line(error)}). Remove {FOLDER}/ to start its "
            "trials again. That costs no privacy, unless you released the model/ of an unfinished trial."
        ) from error


@contextlib.contextmanager
def saved_outputs(workdir: Workdir, progress: Progress) -> Iterator[list[Path]]:
    """Reads them all first, which verifies their checksums, so that nothing is published from a damaged wave."""
    with workdir.reading(f"{FOLDER}/outputs") as folder:
        files = [folder / f"{first}.npz" for first in progress.chunks]
        with _if_damaged(workdir):
            for position in range(len(progress.trials)):
                if sum(len(chunk) for chunk in read_outputs(files, position)) != progress.step:
                    raise ValueError("some of its predictions are missing")
        yield files


def read_outputs(files: Sequence[Path], position: int) -> Iterator[np.ndarray]:
    """The predictions of the trial at `position` in the wave, a chunk [steps, batch, ...] at a time."""
    for file in files:
        with np.load(file) as chunk:
            yield chunk[f"arr_{position}"]


def discard(workdir: Workdir) -> None:
    workdir.remove(_PROGRESS)  # first, so that a half-removed checkpoint is not one
    workdir.remove(FOLDER)


def _orbax() -> Any:
    import orbax.checkpoint as ocp  # slow to import

    logging.getLogger("absl").setLevel(logging.ERROR)
    # The first host alone saves, so Orbax must not wait for the others.
    alone = ocp.options.MultiprocessingOptions(
        primary_host=0, active_processes={0} if jax.process_count() > 1 else None
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return contextlib.closing(ocp.Checkpointer(handler, multiprocessing_options=alone))

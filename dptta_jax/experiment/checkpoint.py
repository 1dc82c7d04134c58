"""The resume checkpoint of the wave that is running. It holds noise keys, so it is private, and goes when that ends.

`progress.json` is written last, and names the state and the predictions that count. Predictions stay in here until
the wave ends, so no output of a step that might be done again has ever been published.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dptta_jax.errors import UserError, first_line
from dptta_jax.experiment.workdir import Workdir

FORMAT_VERSION = 1
FOLDER = "checkpoint"
_PROGRESS = f"{FOLDER}/progress.json"


@dataclasses.dataclass(frozen=True)
class Progress:
    trials: list[str]
    platform: str  # the saved keys may be used again only on the same one
    step: int = 0
    chunks: tuple[int, ...] = ()  # the first step of each file of predictions
    seconds: float = 0.0
    ms_per_step: float | None = None  # of the whole wave, without compilation


def read_progress(workdir: Workdir) -> Progress | None:
    if not workdir.exists(_PROGRESS):
        return None
    stored = workdir.read_json(_PROGRESS, FORMAT_VERSION)
    del stored["format_version"]
    stored["chunks"] = tuple(stored["chunks"])
    return Progress(**stored)


def save(workdir: Workdir, progress: Progress, leaves: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
    """`leaves` is the adapted state; `outputs` has each trial's predictions since the last checkpoint."""
    workdir.make_private_folder(FOLDER)
    with workdir.writing(f"{FOLDER}/outputs/{progress.chunks[-1]}.npz") as path, path.open("wb") as file:
        np.savez(file, *outputs)
        path.chmod(0o600)
    state = f"state-{progress.step}"
    with workdir.writing(f"{FOLDER}/{state}") as path:
        try:
            with _orbax() as checkpointer:
                checkpointer.save(path, {str(number): leaf for number, leaf in enumerate(leaves)})
        except ValueError as error:  # how TensorStore reports a full disk
            raise OSError(first_line(error)) from error
        for inner in (path, *path.rglob("*")):
            inner.chmod(0o700 if inner.is_dir() else 0o600)
    workdir.write_json(_PROGRESS, {"format_version": FORMAT_VERSION} | dataclasses.asdict(progress))
    for name in set(workdir.names_in(FOLDER)) - {state, "outputs", "progress.json"}:
        workdir.remove(f"{FOLDER}/{name}")


def restore(workdir: Workdir, progress: Progress) -> list[np.ndarray]:
    try:
        with workdir.reading(f"{FOLDER}/state-{progress.step}") as path, _orbax() as checkpointer:
            leaves = checkpointer.restore(path)
        with saved_outputs(workdir, progress) as files:  # now, and not after hours more of work
            for file in files:
                np.load(file).close()
    except Exception as error:  # Orbax's failures have no common base
        raise UserError(
            f"The checkpoint in {workdir.location} is damaged ({first_line(error)}). Remove {FOLDER}/ to start again."
        ) from error
    return [np.asarray(leaves[str(number)]) for number in range(len(leaves))]


@contextlib.contextmanager
def saved_outputs(workdir: Workdir, progress: Progress) -> Iterator[list[Path]]:
    with workdir.reading(f"{FOLDER}/outputs") as folder:
        yield [folder / f"{first}.npz" for first in progress.chunks]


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

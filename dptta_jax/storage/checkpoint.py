"""The resume checkpoint of the wave that is running. It holds noise keys, so it is private, and goes when that ends.

`progress.json` is written last, and names the state and the predictions that count. Predictions stay in here until
the wave ends, so no output of a step that might be done again has ever been published.

The state has a group of leaves for each cohort, with a row for each of its trials. They are named `COHORT:LEAF`.
"""

import collections
import contextlib
import dataclasses
import errno
import json
import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dptta_jax.errors import UserError, first_line
from dptta_jax.storage import migrations
from dptta_jax.storage.digests import digest_of
from dptta_jax.storage.workdir import Workdir

FORMAT_VERSION = 3
FOLDER = "checkpoint"
_PROGRESS = f"{FOLDER}/progress.json"
_SOURCE_ROWS = f"{FOLDER}/outputs/source.npz"
_NAMES = r"state-\d+|(\d+|source)\.npz|progress\.json"
_OURS = re.compile(rf"{_NAMES}|\.({_NAMES})\.partial.*")
Leaves = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Progress:
    trials: list[str]
    platform: str  # the saved keys may be used again only on the same one
    step: int = 0  # batches worked on, over all rounds
    predicted: int = 0  # batches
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
        stored = migrations.progress(stored)
        del stored["format_version"]
        stored["chunks"] = tuple(stored["chunks"])
        return Progress(**stored)


def save(workdir: Workdir, progress: Progress, cohorts: Sequence[Leaves], outputs: Sequence[np.ndarray]) -> None:
    """`cohorts` is the adapted state; `outputs` has each trial's predictions since the last checkpoint."""
    workdir.make_private_folder(FOLDER)
    with workdir.writing(f"{FOLDER}/outputs/{progress.chunks[-1]}.npz") as path, path.open("wb") as file:
        np.savez(file, *outputs)
    state = f"state-{progress.step}"
    leaves = {f"{number}:{name}": leaf for number, cohort in enumerate(cohorts) for name, leaf in cohort.items()}
    with workdir.writing(f"{FOLDER}/{state}") as path:
        try:
            with _plainly_named(path) as plain, _orbax() as checkpointer:
                checkpointer.save(plain, leaves)
        except ValueError as error:  # how TensorStore reports a full disk
            raise OSError(first_line(error)) from error
    sealed = dataclasses.asdict(progress) | {"sha256": _digest(leaves, progress)}
    workdir.write_json(_PROGRESS, {"format_version": FORMAT_VERSION} | sealed)
    _remove_ours(workdir, FOLDER, keep=(state, "progress.json"))


def restore(workdir: Workdir, progress: Progress, like: Sequence[Leaves]) -> list[Leaves]:
    """Each trial's state. `like` has each cohort's leaves, in the state's own order."""
    with saved_outputs(workdir, progress):  # which checks them now, and not after hours more of work
        pass
    with workdir.reading(f"{FOLDER}/state-{progress.step}") as path, _if_damaged(workdir):
        for file in filter(Path.is_file, path.rglob("*")):
            file.read_bytes()  # since TensorStore would report a failing disk as it does bad content
        with _plainly_named(path) as plain, _orbax() as checkpointer:
            leaves = {name: np.asarray(leaf) for name, leaf in checkpointer.restore(plain).items()}
        if progress.sha256 not in (None, _digest(leaves, progress)):
            raise ValueError("its state is not the one that was saved")
        trials: list[Leaves] = []
        for cohort in _named(leaves) if progress.sha256 else migrations.numbered_cohorts(leaves, like):
            trials += [dict(zip(cohort, row, strict=True)) for row in zip(*cohort.values(), strict=True)]
        return trials


def _named(leaves: Leaves) -> list[Leaves]:
    cohorts = collections.defaultdict[int, Leaves](dict)
    for key, leaf in leaves.items():
        number, _, name = key.partition(":")
        cohorts[int(number)][name] = leaf
    return [cohorts[number] for number in sorted(cohorts)]


def _digest(leaves: Leaves, progress: Progress) -> str:
    return digest_of(leaves, json.dumps([progress.trials, progress.step, progress.chunks]))


@contextlib.contextmanager
def _if_damaged(workdir: Workdir) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax's and NumPy's failures have no common base
        # A damaged archive makes its reader seek to a place that is not valid.
        is_disks = isinstance(error, OSError) and error.errno not in (None, errno.ENOENT, errno.EINVAL)
        if is_disks or isinstance(error, MemoryError):
            raise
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
                if sum(len(chunk) for chunk in read_outputs(files, position)) != progress.predicted:
                    raise ValueError("some of its predictions are missing")
        yield files


def read_outputs(files: Sequence[Path], position: int) -> Iterator[np.ndarray]:
    """The predictions of the trial at `position` in the wave, a chunk [steps, batch, ...] at a time."""
    for file in files:
        with np.load(file) as chunk:
            if chunk.files:  # or it was saved between two rounds of learning
                yield chunk[f"arr_{position}"]


def save_source_rows(workdir: Workdir, rows: np.ndarray) -> None:
    """What the source model has predicted so far, after the wave's last step."""
    with workdir.writing(_SOURCE_ROWS) as path, path.open("wb") as file:
        np.savez_compressed(file, rows=rows)


def read_source_rows(workdir: Workdir) -> np.ndarray | None:
    if not workdir.exists(_SOURCE_ROWS):
        return None
    with workdir.reading(_SOURCE_ROWS) as path, _if_damaged(workdir), np.load(path) as saved:
        return saved["rows"]


def unfinished_progress(workdir: Workdir, trials: Sequence[str], finished: Sequence[str]) -> Progress | None:
    """Also discards what is left of a wave that has finished, or that never reached its first checkpoint."""
    all_finished = set(trials) <= set(finished)
    try:
        saved = read_progress(workdir)
    except UserError:
        if all_finished:  # so the folder is the user's own
            return None
        raise
    if saved and not set(saved.trials) <= set(finished):
        return saved
    if saved or not all_finished:
        discard(workdir)
    return None


def discard(workdir: Workdir) -> None:
    """Leaves any file that a user has put there. The progress goes last, as the sign that keys may be left."""
    _remove_ours(workdir, f"{FOLDER}/outputs")
    _remove_ours(workdir, FOLDER, keep=("progress.json",))
    workdir.remove(_PROGRESS)
    for folder in (f"{FOLDER}/outputs", FOLDER):
        if workdir.is_folder(folder) and not workdir.names_in(folder):
            workdir.remove(folder)


def _remove_ours(workdir: Workdir, folder: str, keep: Sequence[str] = ()) -> None:
    for name in workdir.names_in(folder):
        if _OURS.fullmatch(name) and name not in keep:
            workdir.remove(f"{folder}/{name}")


@contextlib.contextmanager
def _plainly_named(path: Path) -> Iterator[Path]:
    """The same place, through a link. Orbax globs its path, and so loses a state that has brackets in it."""
    with tempfile.TemporaryDirectory() as temporary:
        (link := Path(temporary) / "link").symlink_to(path.parent)
        yield link / path.name


def _orbax() -> Any:
    import orbax.checkpoint as ocp  # slow to import

    logging.getLogger("absl").setLevel(logging.ERROR)
    # The first host alone saves, so Orbax must not wait for the others.
    alone = ocp.options.MultiprocessingOptions(
        primary_host=0, active_processes={0} if jax.process_count() > 1 else None
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return contextlib.closing(ocp.Checkpointer(handler, multiprocessing_options=alone))

"""Publishes a model's folder whole or not at all. It replaces an export of ours, and never any other file."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from dptta_jax.errors import UserError, listed
from dptta_jax.models.export import FORMAT_VERSION, STATEMENT, weights_sha256
from dptta_jax.models.hub import CONFIG, PREPROCESSOR, PROCESSOR, SHARD_INDEX, WEIGHTS
from dptta_jax.storage import migrations
from dptta_jax.storage.workdir import Workdir

_NEW, _OLD = ".incoming", ".outgoing"
_READ_BY_LOADERS = (STATEMENT, CONFIG, PREPROCESSOR, PROCESSOR, SHARD_INDEX, WEIGHTS)


def publish_folder(workdir: Workdir, folder: str, write: Callable[[Path], None], releasable: bool) -> None:
    """`write(path)` makes the files. The caller holds the workdir's lock."""
    if workdir.local and not workdir.exists(folder):
        with workdir.writing(folder, releasable) as path:
            write(path)
        return
    old = files_to_replace(workdir, folder)
    _check_weights(workdir, folder, old)
    for leftover in (_NEW, _OLD):
        workdir.remove(f"{folder}/{leftover}")
    with workdir.writing(f"{folder}/{_NEW}", releasable) as path:
        write(path)
        new = _in_order(file.name for file in path.iterdir())
        _refuse(workdir, folder, set(new) & set(workdir.names_in(folder)) - set(old))
    # All old files leave before a new one comes. So even a kill leaves no weights beside another's statement.
    moves = [(f"{folder}/{name}", f"{folder}/{_OLD}/{name}") for name in reversed(old)]
    moves += [(f"{folder}/{_NEW}/{name}", f"{folder}/{name}") for name in new]
    with _signals_deferred():
        with contextlib.ExitStack() as undo:
            for name, to in moves:
                workdir.move(name, to)
                undo.callback(workdir.move, to, name)
            undo.pop_all()
        for leftover in (_NEW, _OLD):
            workdir.remove(f"{folder}/{leftover}")


def files_to_replace(workdir: Workdir, folder: str) -> list[str]:
    """Those of an earlier export. Raises if the folder holds a model that is no export."""
    present, ours = set(workdir.names_in(folder)), set[str]()
    if STATEMENT in present:
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
            stored = workdir.read_json(f"{folder}/{STATEMENT}", FORMAT_VERSION)
            if stored["source_sha256"]:
                ours = {STATEMENT, *migrations.export_files(stored, workdir, folder)}
    _refuse(workdir, folder, present & set(_READ_BY_LOADERS) - ours)
    return _in_order(present & ours)


def _check_weights(workdir: Workdir, folder: str, names: list[str]) -> None:
    """Weights that were put in an export's place are their owner's. An export that was cut short lacks some files."""
    stored = workdir.read_json(f"{folder}/{STATEMENT}", FORMAT_VERSION) if names else {}
    if set(names) == set(stored.get("files", ())) and "weights_sha256" in stored:
        weights = list(filter(_is_weights, names))
        with contextlib.ExitStack() as stack:
            paths = [stack.enter_context(workdir.reading(f"{folder}/{name}")) for name in weights]
            if weights_sha256(paths) != stored["weights_sha256"]:
                _refuse(workdir, folder, set(weights))


def _refuse(workdir: Workdir, folder: str, foreign: set[str]) -> None:
    if foreign:
        place = f"{workdir.location.rstrip('/')}/{folder.strip('/')}".rstrip("/")
        raise UserError(
            f"{place} holds {listed(sorted(foreign))}, which dptta_jax did not export, so nothing was written. "
            "Move that away, or export to another folder."
        )


def _is_weights(name: str) -> bool:
    return not name.endswith((".json", ".md"))


def _in_order(names: Iterable[str]) -> list[str]:
    """The statement first, and the weights last: without them nothing loads."""
    return sorted(names, key=lambda name: (name != STATEMENT, _is_weights(name), name))


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    caught: list[int] = []
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        for one in caught:
            signal.raise_signal(one)

"""The files of a saved `Adapter`. They hold no key, no noise buffer, and nothing of a pending image.

`adapter.safetensors` is covered by the guarantee. The counts of ids and pictures are not, so they have a private file
of their own, which the first names.
"""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from dptta_jax.errors import UserError, first_line
from dptta_jax.serving.lineage import objection
from dptta_jax.storage import migrations
from dptta_jax.storage.digests import digest_of
from dptta_jax.storage.workdir import Workdir

FORMAT_VERSION = 3
FILE = "adapter.safetensors"
_IDS = "ids-"


@dataclasses.dataclass(frozen=True)
class Saved:
    about: dict[str, Any]
    arrays: dict[str, np.ndarray]
    ledger: dict[str, np.ndarray]


def write_saved(folder: str | os.PathLike[str], snapshot: Callable[[], Saved], releasable: bool) -> None:
    """The snapshot is taken once it is this writer's turn, so that an older one never replaces a newer."""
    workdir = Workdir(os.fspath(folder))
    with workdir.locked(wait=True):
        saved = snapshot()
        if not all(
            np.isfinite(a).all() for name, a in saved.arrays.items() if name.endswith("theta") or ".kept." in name
        ):
            raise UserError("The adapted weights are not finite, so nothing was saved. Reset, and lower learning_rate.")
        if workdir.exists(FILE) and (why := objection(saved.about["lineage"], _stored_lineage(workdir))):
            raise UserError(f"{folder} {why}")
        ids = f"{_IDS}{digest_of(saved.ledger)[:32]}.safetensors" if saved.ledger else None
        if ids:
            with workdir.writing(ids) as path:
                path.write_bytes(safetensors.numpy.save(saved.ledger, {"format_version": "1"}))
        about, arrays = (
            json.dumps(saved.about | {"ids": ids}),
            {k: np.array(v, order="C") for k, v in saved.arrays.items()},
        )
        metadata = {"format_version": str(FORMAT_VERSION), "about": about, "sha256": digest_of(arrays, about)}
        with workdir.writing(FILE, releasable) as path:
            path.write_bytes(safetensors.numpy.save(arrays, metadata))
        for name in workdir.names_in(""):
            if re.fullmatch(rf"\.?{_IDS}[0-9a-f]{{32}}\.safetensors(\.partial)?", name) and name != ids:
                workdir.remove(name)


def read_saved(folder: str | os.PathLike[str]) -> Saved:
    workdir = Workdir(os.fspath(folder))
    if not workdir.exists(FILE):
        raise UserError(f"{folder} holds no saved Adapter. Give the path that save had.")
    with _if_damaged(workdir, "Use another save."):
        about, arrays = _read(workdir)
        return Saved(about, arrays, _read_ledger(workdir, Path(about["ids"]).name) if about["ids"] else {})


def _stored_lineage(workdir: Workdir) -> dict[str, int]:
    with _if_damaged(workdir, "It may not be this Adapter's, so nothing was saved. Save to another folder."):
        return _read(workdir)[0]["lineage"]


@contextlib.contextmanager
def _if_damaged(workdir: Workdir, mend: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, IndexError) as error:
        raise UserError(f"The saved Adapter in {workdir.location} is damaged ({first_line(error)}). {mend}") from error


def _read(workdir: Workdir) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with workdir.reading(FILE) as path, safetensors.safe_open(path, "np") as file:
        metadata, arrays = file.metadata(), {name: file.get_tensor(name) for name in list(file.keys())}
    version, about = int(metadata["format_version"]), json.loads(metadata["about"])
    if version > FORMAT_VERSION:
        raise UserError(f"The saved Adapter has format version {version}, not {FORMAT_VERSION}. Upgrade dptta_jax.")
    digest = digest_of(arrays, metadata["about"])
    if metadata.get("sha256") != (digest if version > 1 else None):
        raise ValueError("its checksum does not match")
    return migrations.saved_adapter(version, about, arrays, digest)


def _read_ledger(workdir: Workdir, name: str) -> dict[str, np.ndarray]:
    if not workdir.exists(name):
        raise UserError(f"The saved Adapter's counts of ids, {name}, are missing. Copy the whole folder.")
    ledger = safetensors.numpy.load(workdir.read_bytes(name))
    if digest_of(ledger)[:32] not in name:
        raise ValueError(f"the checksum of {name} does not match")
    return ledger

"""The files of a saved `Adapter`. They hold no key, no noise buffer, and nothing of a pending image.

`adapter.safetensors` is covered by the guarantee. The counts of ids are not, so they have a private file of their
own, which the first names. Format 1 had no checksum, no counts, and a leading axis of length 1 on the state.
"""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from dptta_jax.adapt.network import Network
from dptta_jax.errors import UserError, first_line
from dptta_jax.privacy.statement import upgraded
from dptta_jax.storage.digests import digest_of
from dptta_jax.storage.workdir import Workdir
from dptta_jax.trees import PyTree, map_named

FORMAT_VERSION = 2
FILE = "adapter.safetensors"
_IDS = "ids-"


@dataclasses.dataclass(frozen=True)
class Saved:
    about: dict[str, Any]
    arrays: dict[str, np.ndarray]
    ledger: dict[str, np.ndarray]


def write_saved(folder: str | os.PathLike[str], snapshot: Callable[[], Saved]) -> None:
    """The snapshot is taken once it is this writer's turn, so that an older one never replaces a newer."""
    workdir = Workdir(os.fspath(folder))
    with workdir.locked(wait=True):
        saved = snapshot()
        if not np.isfinite(saved.arrays.get("learner.theta", 0)).all():
            raise UserError("The adapted weights are not finite, so nothing was saved. Reset, and lower learning_rate.")
        ids = f"{_IDS}{digest_of(saved.ledger)[:32]}.safetensors" if saved.ledger else None
        if ids:
            with workdir.writing(ids) as path:
                path.touch(0o600)
                path.write_bytes(safetensors.numpy.save(saved.ledger, {"format_version": "1"}))
        about, arrays = (
            json.dumps(saved.about | {"ids": ids}),
            {k: np.array(v, order="C") for k, v in saved.arrays.items()},
        )
        metadata = {"format_version": str(FORMAT_VERSION), "about": about, "sha256": digest_of(arrays, about)}
        with workdir.writing(FILE) as path:
            path.write_bytes(safetensors.numpy.save(arrays, metadata))
        for name in workdir.names_in(""):
            if name.startswith(_IDS) and name.endswith(".safetensors") and name != ids:
                workdir.remove(name)


def read_saved(folder: str | os.PathLike[str]) -> Saved:
    with Workdir(os.fspath(folder)).reading("") as local:
        if not (local / FILE).is_file():
            raise UserError(f"{folder} holds no saved Adapter. Give the path that save had.")
        try:
            return _read(local)
        except UserError:
            raise
        except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError, IndexError) as error:
            raise UserError(
                f"The saved Adapter in {folder} is damaged ({first_line(error)}). Use another save."
            ) from error


def _read(folder: Path) -> Saved:
    with safetensors.safe_open(folder / FILE, "np") as file:
        metadata, arrays = file.metadata(), {name: file.get_tensor(name) for name in list(file.keys())}
    version, about = int(metadata["format_version"]), json.loads(metadata["about"])
    if version > FORMAT_VERSION:
        raise UserError(f"The saved Adapter has format version {version}, not {FORMAT_VERSION}. Upgrade dptta_jax.")
    if version == 1 and "sha256" not in metadata:
        return _from_format_1(about, arrays)
    if version != FORMAT_VERSION or metadata["sha256"] != digest_of(arrays, metadata["about"]):
        raise ValueError("its checksum does not match")
    if not about["ids"]:
        return Saved(about, arrays, {})
    ids = folder / Path(about["ids"]).name
    if not ids.is_file():
        raise UserError(f"The saved Adapter's counts of ids, {ids.name}, are missing. Copy the whole folder.")
    ledger = safetensors.numpy.load(ids.read_bytes())
    if digest_of(ledger)[:32] not in ids.name:
        raise ValueError(f"the checksum of {ids.name} does not match")
    return Saved(about, arrays, ledger)


def _from_format_1(about: dict[str, Any], arrays: dict[str, np.ndarray]) -> Saved:
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ValueError("its values are not finite")
    arrays = {
        name.replace("learner.momentum.", "learner.optimizer."): array if name == "fisher" else array[0]
        for name, array in arrays.items()
    }
    counts = {"images": 0, "repeats": 0, "steps": 0}
    return Saved(about | {"counts": counts, "piled_up_noise": 0.0, "privacy": upgraded(about["privacy"])}, arrays, {})


def with_named_fisher(arrays: dict[str, np.ndarray], network: Network) -> dict[str, Any]:
    """Format 1 had EATA's Fisher information as one vector, and nothing else that was prepared."""
    if "fisher" not in arrays:
        return arrays
    parts = {"source": network.tensors(network.source), "fisher": network.tensors(arrays["fisher"])}
    return {f"prepared.public.{part}.{name}": tensor for part in parts for name, tensor in parts[part].items()}


def filled(like: PyTree, arrays: Mapping[str, Any]) -> PyTree:
    """`like`, with the saved array of each leaf's name."""

    def saved_leaf(name: str, leaf: Any) -> np.ndarray:
        if name not in arrays or np.shape(arrays[name]) != np.shape(leaf):
            raise UserError(f"The saved Adapter's {name} does not fit this method and model. Give the same ones.")
        return np.asarray(arrays[name])

    return map_named(saved_leaf, like)

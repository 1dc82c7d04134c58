"""Writes an adapted model in the layout that it came in, so that timm or transformers loads it as it is."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from dptta_jax.errors import UserError, listed
from dptta_jax.models.hub import SHARD_INDEX, WEIGHTS
from dptta_jax.models.model import Model
from dptta_jax.models.shards import Shards, opened
from dptta_jax.trees import named_leaves

FORMAT_VERSION = 1
STATEMENT = "privacy.json"


def export_model(
    model: Model, adapted: dict[str, np.ndarray], privacy: dict[str, Any] | None, folder: Path, **more: Any
) -> None:
    """Writes `model` with any of its tensors replaced by `adapted`. `more` are further keys of the statement.

    Frozen tensors are copied bit for bit. Adapted ones are float32: half precision would round the change away.
    """
    leaves, shards = named_leaves(model.params), model.shards
    if misfits := [name for name in adapted if name not in leaves or np.shape(adapted[name]) != leaves[name].shape]:
        raise ValueError(f"The model has no tensors of these names and shapes: {listed(misfits)}")
    if not all(path.is_file() for path in shards.paths) or shards.sha256() != model.sha256:
        raise UserError(f"The weights in {model.folder} changed after loading. Put the original back, and try again.")
    folder.mkdir(parents=True, exist_ok=True)
    files, size = dict(model.layout.files), 0
    for path in shards.paths:
        tensors = dict(_tensors(model, adapted, path))
        size += sum(tensor.nbytes for tensor in tensors.values())
        try:
            safetensors.numpy.save_file(tensors, folder / path.name, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
    if shards.indexed:
        homes = {key: path.name for key, path in shards.keys().items()}
        files[SHARD_INDEX] = {"metadata": {"total_size": size}, "weight_map": homes}
        (folder / WEIGHTS).unlink(missing_ok=True)  # an earlier export's, which every loader would prefer
    weights = [folder / path.name for path in shards.paths]
    names = sorted([STATEMENT, *files, *(path.name for path in weights)])
    hashes = {"weights_sha256": weights_sha256(weights), "source_sha256": model.sha256}
    files[STATEMENT] = {"format_version": FORMAT_VERSION, "privacy": privacy} | more | hashes | {"files": names}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    for path in shards.paths:
        (folder / path.name).chmod((folder / STATEMENT).stat().st_mode)  # safetensors writes for the owner alone


def weights_sha256(paths: Sequence[Path]) -> str:
    """The `sha256` of the model that is loaded from these files."""
    return Shards(tuple(paths), indexed=len(paths) > 1).sha256()


def _tensors(model: Model, adapted: dict[str, np.ndarray], path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Those of one file."""
    in_memory: dict[str, tuple[str, np.ndarray, bool]] = {}
    for name, loaded in named_leaves(model.params).items():
        keys = model.layout.stored_as(name)
        parts = model.layout.spec.parts(name, np.asarray(adapted.get(name, loaded)), len(keys))
        in_memory |= {key: (name, part, len(keys) == 1) for key, part in zip(keys, parts, strict=True)}
    with opened(path) as file:
        for key in file.keys():  # noqa: SIM118
            stored = file.get_slice(key)
            if key in in_memory:
                name, part, is_whole = in_memory[key]
                changed = name in adapted or tuple(stored.get_shape()) != part.shape
                # What is in memory exactly as it was stored is not read again, which would double the peak.
                if changed or (is_whole and stored.get_dtype() == "F32" and part.dtype == np.float32):
                    yield key, np.ascontiguousarray(part, np.float32)
                    continue
            yield key, file.get_tensor(key)

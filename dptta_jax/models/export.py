"""Writes an adapted model as safetensors, under the keys that it came with, so that its own library loads it."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from dptta_jax.errors import UserError, listed
from dptta_jax.models.hub import SHARD_INDEX, WEIGHTS
from dptta_jax.models.model import Model
from dptta_jax.models.shards import Shards
from dptta_jax.models.torch_files import Tensor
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
    files, size, stored = dict(model.layout.files), 0, shards.contents().tensors
    homes = {path: path.name.replace("pytorch_model", "model").removesuffix(path.suffix) for path in shards.paths}
    homes = {path: f"{stem}.safetensors" if shards.indexed else WEIGHTS for path, stem in homes.items()}
    for path, name in homes.items():
        tensors = dict(_tensors(model, adapted, {key: each for key, each in stored.items() if each.path == path}))
        size += sum(tensor.nbytes for tensor in tensors.values())
        try:
            safetensors.numpy.save_file(tensors, folder / name, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
    if shards.indexed:
        weight_map = {key: homes[each.path] for key, each in stored.items()}
        files[SHARD_INDEX] = {"metadata": {"total_size": size}, "weight_map": weight_map}
    weights = [folder / name for name in sorted(homes.values())]
    names = sorted([STATEMENT, *files, *(path.name for path in weights)])
    hashes = {"weights_sha256": weights_sha256(weights), "source_sha256": model.sha256}
    files[STATEMENT] = {"format_version": FORMAT_VERSION, "privacy": privacy} | more | hashes | {"files": names}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    for path in weights:
        path.chmod((folder / STATEMENT).stat().st_mode)  # safetensors writes for the owner alone


def weights_sha256(paths: Sequence[Path]) -> str:
    """The `sha256` of the model that is loaded from these files."""
    return Shards(tuple(paths), indexed=len(paths) > 1).sha256()


def _tensors(
    model: Model, adapted: dict[str, np.ndarray], stored: dict[str, Tensor]
) -> Iterator[tuple[str, np.ndarray]]:
    in_memory: dict[str, tuple[str, np.ndarray]] = {}
    for name, loaded in named_leaves(model.params).items():
        keys = model.layout.stored_as(name)
        parts = model.layout.spec.parts(name, np.asarray(adapted.get(name, loaded)), len(keys))
        in_memory |= {key: (name, part) for key, part in zip(keys, parts, strict=True)}
    for key, tensor in stored.items():
        name, part = in_memory.get(key, ("", np.empty(0)))
        if name and (name in adapted or tensor.shape != part.shape):
            yield key, np.asarray(part, np.float32, order="C")
            continue
        frozen = np.asarray(tensor.read(), order="C")
        # Where memory already holds the same bits, a second copy would double the peak.
        is_held = name and part.dtype == frozen.dtype and part.flags.c_contiguous and np.array_equal(part, frozen)
        yield key, part if is_held else frozen

"""A checkpoint's safetensors files: one, or several with an index."""

import contextlib
import dataclasses
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors

from dptta_jax.errors import UserError, first_line
from dptta_jax.models.hub import SHARD_INDEX, WEIGHTS, find_file, read_json


@dataclasses.dataclass(frozen=True)
class Shards:
    paths: tuple[Path, ...]
    indexed: bool

    @property
    def folder(self) -> Path:
        return self.paths[0].parent

    def sha256(self) -> str:
        """Of the one file, or of the files' own hashes in the order of their names."""
        digests = []
        for path in self.paths:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()

    def keys(self) -> dict[str, Path]:
        """Each tensor's file."""
        found: dict[str, Path] = {}
        for path in self.paths:
            with opened(path) as file:
                if twice := found.keys() & set(file.keys()):
                    raise UserError(f"{min(twice)!r} is in two files of {self.folder}. Save the checkpoint again.")
                found |= dict.fromkeys(file.keys(), path)
        return found


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="np") as file:
            yield file
    except (safetensors.SafetensorError, OSError, TypeError, AttributeError) as error:  # the last two: unknown dtypes
        raise UserError(f"Cannot read {path}: {first_line(error)}. Save or download the checkpoint again.") from error


def find_shards(model: str) -> Shards:
    if path := find_file(model, WEIGHTS):
        return Shards((path,), indexed=False)
    index = find_file(model, SHARD_INDEX)
    if index is None:
        raise UserError(
            f"The model {model} has no {WEIGHTS}. For a hub id, check the network. Or save it as safetensors: with "
            "timm's save_for_hf(..., safe_serialization=True), or transformers' save_pretrained."
        )
    files = read_json(index).get("weight_map")
    names = sorted(set(map(str, files.values()))) if isinstance(files, dict) else []
    if not names or not all(re.fullmatch(r"\w[\w.-]*\.safetensors", name) for name in names):
        raise UserError(f"The weight_map of {index} must name safetensors files beside it. Save the model again.")
    if missing := [name for name in names if not find_file(model, name)]:
        raise UserError(f"The model {model} lacks its shard {missing[0]}. Copy or download all of the checkpoint.")
    return Shards(tuple(index.parent / name for name in names), indexed=True)

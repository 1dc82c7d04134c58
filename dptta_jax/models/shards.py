"""A checkpoint's files of weights, in safetensors' format or PyTorch's: one, or several with an index."""

import contextlib
import dataclasses
import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from dptta_jax.errors import UserError, first_line, listed
from dptta_jax.models.hub import PICKLED, SUFFIXES, WEIGHTS, checkpoint_folder, find_file, named_file, read_json
from dptta_jax.models.torch_files import Contents, Tensor, read_torch_file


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

    def contents(self) -> Contents:
        first, *others = map(_contents, self.paths)
        for other in others:
            if twice := first.tensors.keys() & other.tensors.keys():
                raise UserError(f"{min(twice)!r} is in two files of {self.folder}. Save the checkpoint again.")
            first.tensors.update(other.tensors)
        return first


def _contents(path: Path) -> Contents:
    with _explained(path), path.open("rb") as file:
        if file.read(9)[8:] != b"{":  # whatever its name says
            return read_torch_file(path)
    with _opened(path) as file:
        shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    return Contents({key: Tensor(path, shape, functools.partial(_read, path, key)) for key, shape in shapes.items()})


def _read(path: Path, key: str) -> np.ndarray:
    with _opened(path) as file:  # for each tensor, so that the mapped pages do not pile up
        return file.get_tensor(key)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with _explained(path), safetensors.safe_open(path, framework="np") as file:
        yield file


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, OSError, TypeError, AttributeError) as error:  # the last two: unknown dtypes
        raise UserError(f"Cannot read {path}: {first_line(error)}. Save or download the checkpoint again.") from error


def find_shards(model: str) -> Shards:
    if path := named_file(model):
        return Shards((path,), indexed=False)
    for name in (WEIGHTS, PICKLED):
        if path := find_file(model, name):
            return Shards((path,), indexed=False)
        if index := find_file(model, f"{name}.index.json"):
            return _indexed(model, index)
    others = sorted(path.name for path in checkpoint_folder(model).iterdir() if path.suffix in SUFFIXES)
    mend = f"Give model the file itself: {listed(others)}." if others else "Copy or download all of the checkpoint."
    raise UserError(f"The model {model} has no {WEIGHTS} or {PICKLED}. {mend}")


def _indexed(model: str, index: Path) -> Shards:
    files = read_json(index).get("weight_map")
    names = sorted(set(map(str, files.values()))) if isinstance(files, dict) else []
    if not names or not all(re.fullmatch(r"\w[\w.-]*\.(safetensors|bin)", name) for name in names):
        raise UserError(f"The weight_map of {index} must name files beside it. Save the model again.")
    if missing := [name for name in names if not find_file(model, name)]:
        raise UserError(f"The model {model} lacks its shard {missing[0]}. Copy or download all of the checkpoint.")
    return Shards(tuple(index.parent / name for name in names), indexed=True)

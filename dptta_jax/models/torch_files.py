"""Reads what `torch.save` wrote, in its zip format or the one before, without PyTorch.

Such a file is a pickle, which names functions to call. Here no name is imported and nothing is called: each call
becomes a `_Call`, which only holds its arguments. The tensors are then picked out of that plain data.
"""

import contextlib
import functools
import math
import pickle
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from dptta_jax.errors import UserError, first_line, listed, printable

_MAGIC = 0x1950A86A20F9469CFC6C
_TYPES = {"Float": "<f4", "Half": "<f2", "BFloat16": jnp.bfloat16, "Double": "<f8", "Long": "<i8", "Int": "<i4"}
_TYPES |= {"Short": "<i2", "Char": "i1", "Byte": "u1", "Bool": "?"}
_USUAL_PLACES = ("state_dict", "model_state_dict", "model", "model_state", "net", "module")
_SAVE_WEIGHTS = "Load it in PyTorch, and save its weights alone: torch.save(model.state_dict(), path)."


class Tensor(NamedTuple):
    """One that has not been read yet."""

    path: Path
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


class Contents(NamedTuple):
    tensors: dict[str, Tensor]
    label_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()


class _Call(dict[Any, Any]):
    """Stands for any object. It is a dict because those that matter are: OrderedDict, and its like."""

    name, args, state = "", (), None  # type: tuple[str, tuple[Any, ...], Any]
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *args: Any, **_: Any) -> "_Call":
        call = super().__new__(cls)
        call.args = args
        return call

    def __init__(self, *args: Any, **_: Any) -> None:
        if self.name == "OrderedDict":  # Python 2 gave it its items as an argument
            self.update(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> "_Call":
        return _Call(*args)

    append = extend = add = __call__


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.types: dict[str, np.dtype[Any]] = {}  # of each storage

    def find_class(self, module: str, name: str) -> type:
        return type("_Call", (_Call,), {"name": name})  # a class of its own, since a pickle may alter what it is given

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] != "storage":
            return saved[1]  # a module's class, which the older format saved with its source
        if (kind := _TYPES.get(saved[1].name.removesuffix("Storage"))) is not None:
            self.types[saved[2]] = np.dtype(kind)
        return saved[2]


def read_torch_file(path: Path) -> Contents:
    with _explained(path):
        saved, types, read_storage = _from_zip(path) if zipfile.is_zipfile(path) else _from_stream(path)
        weights, notes = _state_dict(path, saved)
        read_storage = functools.lru_cache(1)(read_storage)  # tensors may share one

        def tensor(key: str, storage: str, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
            if storage not in types:
                raise UserError(f"{printable(key)} in {path} is quantised. Use a float32, float16 or bfloat16 model.")
            kind = types[storage]

            def read() -> np.ndarray:
                with _explained(path):
                    data, size = read_storage(storage), kind.itemsize
                    if math.prod(shape) * size > len(data) or min(offset, 0, *strides) < 0:
                        raise ValueError(f"{key} is larger than its data")
                    return np.ndarray(shape, kind, data, offset * size, [size * step for step in strides])

            return Tensor(path, tuple(map(int, shape)), read)

        tensors = {key: tensor(key, *view) for key, view in weights.items()}
        return Contents(tensors, _label_names(saved), notes)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # a damaged pickle can fail in any way
        raise UserError(
            f"Cannot read {path} as safetensors or as a file of torch.save ({printable(first_line(error))[:80]}). "
            "Save, copy or download the checkpoint again."
        ) from error


def _from_zip(path: Path) -> tuple[Any, dict[str, Any], Callable[[str], bytes]]:
    archive = zipfile.ZipFile(path)
    names = archive.namelist()
    root = names[0].partition("/")[0]
    if f"{root}/constants.pkl" in names or f"{root}/archive_format" in names:
        raise UserError(f"{path} is a program from TorchScript or torch.export, which is never run. {_SAVE_WEIGHTS}")
    if f"{root}/byteorder" in names and archive.read(f"{root}/byteorder") != b"little":
        raise ValueError("it is big-endian")
    with archive.open(f"{root}/data.pkl") as file:
        unpickler = _Unpickler(file)
        return unpickler.load(), unpickler.types, lambda storage: archive.read(f"{root}/data/{storage}")


def _from_stream(path: Path) -> tuple[Any, dict[str, Any], Callable[[str], bytes]]:
    """Five pickles, and then each storage after its length."""
    if tarfile.is_tarfile(path):
        raise UserError(f"{path} is a tar archive. Unpack it, or if it is from PyTorch 0.1: {_SAVE_WEIGHTS}")
    with path.open("rb") as file:
        if file.peek(1)[:1] != pickle.PROTO or _Unpickler(file).load() != _MAGIC:
            raise ValueError("it starts as neither does, or its end is missing")
        _version, _system = _Unpickler(file).load(), _Unpickler(file).load()
        unpickler, places = _Unpickler(file), {}
        saved = unpickler.load()
        for storage in _Unpickler(file).load():
            size = int.from_bytes(file.read(8), "little") * unpickler.types[storage].itemsize
            places[storage] = size, file.seek(size, 1) - size
        if file.tell() > path.stat().st_size:
            raise ValueError("its end is missing")

    def read(storage: str) -> bytes:
        return np.fromfile(path, np.uint8, places[storage][0], offset=places[storage][1]).tobytes()

    return saved, unpickler.types, read


def _view(value: Any) -> tuple[Any, ...] | None:
    """A tensor's storage, offset, shape and strides."""
    if not isinstance(value, _Call):
        return None
    if value.name.startswith("_rebuild_parameter"):
        return _view(value.args[0])
    if value.name == "_rebuild_from_type_v2":  # a tensor that had attributes
        return value.args[2][:4]
    return value.args[:4] if value.name.startswith(("_rebuild_tensor", "_rebuild_qtensor")) else None


def _state_dict(path: Path, saved: Any) -> tuple[dict[str, tuple[Any, ...]], tuple[str, ...]]:
    """The file's own tensors, or those under `state_dict`, `model` or the one key that has a network's."""
    parts = dict(_parts(saved, "", 2))
    views = {
        place: {key: view for key, value in part.items() if isinstance(key, str) and (view := _view(value))}
        for place, part in parts.items()
    }
    found = [place for place in parts if any(k.endswith(".weight") and len(v[2]) == 4 for k, v in views[place].items())]
    if not found and views.get("") and len(views[""]) == len(saved):  # one shard of several
        found = [""]
    if not found:
        if any(
            isinstance(state := getattr(part, "state", None), dict) and "_modules" in state for part in parts.values()
        ):
            raise UserError(f"{path} holds a whole pickled model, whose code is never run. {_SAVE_WEIGHTS}")
        has = printable(listed(filter(None, parts)))[:100]
        raise UserError(f"{path} has no state dict of an image model{f', among {has}' * bool(has)}. {_SAVE_WEIGHTS}")
    usual = [place for place in ("", *_USUAL_PLACES) if place in found]
    if not usual and len(found) > 1:
        raise UserError(f"{path} has several networks: {printable(listed(found))}. Save the one to adapt alone.")
    chosen = (usual or found)[0]
    others = printable(listed(place for place in found if place != chosen))
    return views[chosen], (f"{path.name} also has weights under {others}: taking {chosen or 'its own'}.",) * bool(
        others
    )


def _parts(value: Any, place: str, depth: int) -> Iterator[tuple[str, dict[Any, Any]]]:
    if isinstance(value, dict | list | tuple) and not _view(value):
        if isinstance(value, dict):
            yield place, value
        for key, inner in (value.items() if isinstance(value, dict) else enumerate(value)) if depth else ():
            yield from _parts(inner, f"{place}/{key}".removeprefix("/"), depth - 1)


def _label_names(saved: Any) -> tuple[str, ...] | None:
    """Training scripts often save torchvision's `class_to_idx` or `classes` beside the weights."""
    for key in ("class_to_idx", "classes", "class_names") if isinstance(saved, dict) else ():
        names = saved.get(key)
        if isinstance(names, dict) and set(filter(lambda v: isinstance(v, int), names.values())) == set(
            range(len(names))
        ):
            names = sorted(names, key=names.__getitem__)
        if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
            return tuple(names)
    return None

"""The file of a saved `Adapter`. It holds no key, no noise buffer and no pending image."""

import dataclasses
import json
import os
from typing import Any

import numpy as np
import safetensors.numpy

from dptta_jax.errors import UserError, first_line
from dptta_jax.experiment.workdir import Workdir

FORMAT_VERSION = 1
FILE = "adapter.safetensors"


@dataclasses.dataclass(frozen=True)
class Saved:
    about: dict[str, Any]
    arrays: dict[str, np.ndarray]


def write_saved(folder: str | os.PathLike[str], saved: Saved) -> None:
    metadata = {"format_version": str(FORMAT_VERSION), "about": json.dumps(saved.about)}
    with Workdir(os.fspath(folder)).writing(FILE) as path:
        path.write_bytes(safetensors.numpy.save({k: np.array(v, order="C") for k, v in saved.arrays.items()}, metadata))


def read_saved(folder: str | os.PathLike[str]) -> Saved:
    try:
        with Workdir(os.fspath(folder)).reading("") as local, safetensors.safe_open(local / FILE, "np") as file:
            metadata, arrays = file.metadata(), {name: file.get_tensor(name) for name in list(file.keys())}
        version, about = int(metadata["format_version"]), json.loads(metadata["about"])
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{folder} holds no saved Adapter ({first_line(error)}). Give the path that save had."
        ) from error
    if version != FORMAT_VERSION:
        raise UserError(f"{folder} has format version {version}, not {FORMAT_VERSION}. Upgrade dptta_jax.")
    return Saved(about, arrays)

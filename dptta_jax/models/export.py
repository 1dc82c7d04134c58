"""Writes an adapted model in the layout that it came in, so that timm or transformers loads it as it is."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from dptta_jax.errors import UserError
from dptta_jax.models.hub import WEIGHTS
from dptta_jax.models.model import Model, sha256_of
from dptta_jax.trees import named_leaves

FORMAT_VERSION = 1
STATEMENT = "privacy.json"


def export_model(model: Model, adapted: dict[str, np.ndarray], privacy: dict[str, Any] | None, folder: Path) -> None:
    """Frozen tensors are copied bit for bit. Adapted ones are float32: half precision would round the change away."""
    if not model.weights_file.is_file() or sha256_of(model.weights_file) != model.sha256:
        raise UserError(f"{model.weights_file} changed after it was loaded. Put the original back, and try again.")
    tensors = dict(_tensors(model, adapted))
    folder.mkdir(parents=True, exist_ok=True)
    try:
        safetensors.numpy.save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    statement = {"format_version": FORMAT_VERSION, "source_sha256": model.sha256, "privacy": privacy}
    for name, content in (model.layout.files | {STATEMENT: statement}).items():
        (folder / name).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    (folder / WEIGHTS).chmod((folder / STATEMENT).stat().st_mode)  # safetensors writes for the owner alone


def _tensors(model: Model, adapted: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    with safetensors.safe_open(model.weights_file, framework="np") as file:
        for name, loaded in named_leaves(model.params).items():
            keys = model.layout.stored_as(name)
            for key, part in zip(keys, np.split(adapted.get(name, loaded), len(keys)), strict=True):
                stored = file.get_slice(key)
                changed = name in adapted or tuple(stored.get_shape()) != part.shape
                # What is in memory exactly as it was stored is not read again, which would double the peak.
                in_memory = changed or (stored.get_dtype() == "F32" and part.dtype == np.float32)
                yield key, np.ascontiguousarray(part, np.float32) if in_memory else file.get_tensor(key)

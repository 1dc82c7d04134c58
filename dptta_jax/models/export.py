"""Writes an adapted model in the layout that it came in, so that timm or transformers loads it as it is."""

import json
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
    tensors = safetensors.numpy.load_file(model.weights_file)
    for name, loaded in named_leaves(model.params).items():
        key = model.layout.stored_as(name)[0]
        if name in adapted or (name == "pos_embed" and loaded.shape != tensors[key].shape):
            tensors[key] = np.ascontiguousarray(adapted.get(name, loaded), np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        safetensors.numpy.save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    statement = {"format_version": FORMAT_VERSION, "source_sha256": model.sha256, "privacy": privacy}
    for name, content in (model.layout.files | {STATEMENT: statement}).items():
        (folder / name).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    (folder / WEIGHTS).chmod((folder / STATEMENT).stat().st_mode)  # safetensors writes for the owner alone

"""Finds a checkpoint's folder: the demo's, a local one, or a download from the Hugging Face hub."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from dptta_jax.errors import UserError, first_line

DEMO_MODEL = "demo"
PAPER_MODEL = "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k"
CONFIG, WEIGHTS, PREPROCESSOR = "config.json", "model.safetensors", "preprocessor_config.json"


def checkpoint_folder(model: str, files: list[str]) -> Path:
    """A folder that has those of `files` that the checkpoint has."""
    if model == DEMO_MODEL:
        return Path(__file__).parent / "demo_vit"
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        raise UserError(f"The model {model} is a file. Name the folder that holds {CONFIG} and {WEIGHTS}.")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise UserError(f"There is no model folder {model}. Give a folder, or a hub id such as {PAPER_MODEL}.")
    return _download(model, files)


def _download(model: str, files: list[str]) -> Path:
    import huggingface_hub

    try:
        config = Path(huggingface_hub.hf_hub_download(model, CONFIG))
        for name in files:
            # From the config's own commit, whose files need no further request once they are cached.
            with contextlib.suppress(huggingface_hub.errors.RemoteEntryNotFoundError):
                huggingface_hub.hf_hub_download(model, name, revision=config.parent.name)
        return config.parent
    except Exception as error:  # the client's failures have no common base
        raise UserError(
            f"Cannot get the model {model}: it is no local folder, and the hub says: {first_line(error)}\n"
            "Check the name and the network, or give a folder that holds the checkpoint."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise UserError(f"{path.parent} has no {path.name}. Give a checkpoint saved by timm or transformers.") from None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Save or download the checkpoint again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a model's settings. Give a checkpoint saved by timm or transformers.")
    return content

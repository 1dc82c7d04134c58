"""Finds a checkpoint's folder: the demo's, a local one, or a download from the Hugging Face hub."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dptta_jax.errors import UserError, first_line

DEMO_MODEL = "demo"
PAPER_MODEL = "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k"
CONFIG, WEIGHTS, PREPROCESSOR = "config.json", "model.safetensors", "preprocessor_config.json"
SHARD_INDEX = f"{WEIGHTS}.index.json"


def checkpoint_folder(model: str) -> Path:
    """The folder that has the config. For a hub id, `find_file` fetches the rest into it."""
    return _local_folder(model) or _snapshot(model)


def find_file(model: str, file: str) -> Path | None:
    """None if the checkpoint lacks it, or if the hub is out of reach and the cache lacks it."""
    path = checkpoint_folder(model) / file
    if not path.is_file() and not _local_folder(model):
        import huggingface_hub.errors

        with _explained(model), contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(model, file, revision=path.parent.name)  # from the config's own commit
    return path if path.is_file() else None


def _local_folder(model: str) -> Path | None:
    if model == DEMO_MODEL:
        return Path(__file__).parent / "demo_vit"
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        raise UserError(f"The model {model} is a file. Name the folder that holds {CONFIG} and {WEIGHTS}.")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise UserError(f"There is no model folder {model}. Give a folder, or a hub id such as {PAPER_MODEL}.")
    return None


@functools.cache
def _snapshot(model: str) -> Path:
    import huggingface_hub

    with _explained(model):
        return Path(huggingface_hub.hf_hub_download(model, CONFIG)).parent


@contextlib.contextmanager
def _explained(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's failures have no common base
        answers = [getattr(cause, "response", None) for cause in (error, error.__cause__)]
        reason = next((f"HTTP {answer.status_code}" for answer in answers if answer is not None), type(error).__name__)
        raise UserError(
            f"Cannot get the model {model}: it is no local folder, and the hub did not give it ({reason}). "
            "Check the name, your access and the network, or set model to a folder that holds the checkpoint."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise UserError(f"{path.parent} has no {path.name}. Give a checkpoint saved by timm or transformers.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Save or download the checkpoint again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a model's settings. Give a checkpoint saved by timm or transformers.")
    return content

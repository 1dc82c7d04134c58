"""Finds a checkpoint's folder: the demo's, a local one, or a download from the Hugging Face hub."""

import contextlib
import functools
import json
import re
from pathlib import Path
from typing import Any

from dptta_jax.errors import UserError, first_line

DEMO_MODEL = "demo"
PAPER_MODEL = "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k"
CONFIG, WEIGHTS, PREPROCESSOR = "config.json", "model.safetensors", "preprocessor_config.json"
SHARD_INDEX, PICKLED, PROCESSOR = f"{WEIGHTS}.index.json", "pytorch_model.bin", "processor_config.json"
SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".tar")  # of files of weights


def checkpoint_folder(model: str) -> Path:
    """The folder that has the files. For a hub id, `find_file` fetches the rest into it."""
    return _local_folder(model) or _snapshot(model)


def named_file(model: str) -> Path | None:
    """The file of weights, if that is what `model` names. A link to a checkpoint's stands for that checkpoint."""
    path = Path(model).expanduser()
    if model == DEMO_MODEL or not path.is_file() or path.name == CONFIG:
        return None
    return path.resolve() if path.resolve().name in (WEIGHTS, PICKLED) and path.is_symlink() else path


def find_config(model: str) -> Path | None:
    """A file that is named as its owner chose may lie beside the config of anything."""
    path = named_file(model)
    return None if path and path.name not in (WEIGHTS, PICKLED) else find_file(model, CONFIG)


def find_file(model: str, file: str) -> Path | None:
    """None only if the checkpoint is known to lack it. A hub that does not answer proves nothing, and is an error."""
    path = checkpoint_folder(model) / file
    if not path.is_file() and not _local_folder(model):
        _fetch(model, path)
    return path if path.is_file() else None


def _fetch(model: str, path: Path) -> None:
    """From the config's own commit. What a commit lacks it lacks for good, so the cache's record of that holds."""
    import huggingface_hub.errors

    commit = path.parent.name
    record = path.parents[2] / ".no_exist" / commit / path.name
    if record.exists():
        return
    try:
        huggingface_hub.hf_hub_download(model, path.name, revision=commit)
    except Exception as error:  # the client's failures have no common base
        # A mirror gives a plain 404. One for a hidden repository or a lost commit has a class of its own.
        not_found = (huggingface_hub.errors.RemoteEntryNotFoundError, huggingface_hub.errors.HfHubHTTPError)
        if _reason(error) != "HTTP 404" or type(_answer(error)) not in not_found:
            raise UserError(
                f"Cannot tell whether the model {model} has a {path.name}: the hub did not say ({_reason(error)}). "
                f"Try again with access to the hub. Or, if the cache has all of its files, set model={path.parent}."
            ) from error
        with contextlib.suppress(OSError):  # the client keeps no record of a mirror's answer, for use offline
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()


def _local_folder(model: str) -> Path | None:
    if model == DEMO_MODEL:
        return Path(__file__).parent / "demo_vit"
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        return (named_file(model) or path).parent
    if path.suffix in SUFFIXES or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise UserError(f"There is no model folder or file {model}. Give one, or a hub id such as {PAPER_MODEL}.")
    return None


@functools.cache
def _snapshot(model: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(model, CONFIG)).parent
    except Exception as error:
        raise UserError(
            f"Cannot get the model {model}: it is no local file or folder, and the hub did not give it "
            f"({_reason(error)}). Check the name, your access and the network, or set model to a local checkpoint."
        ) from error


def _answer(error: Exception) -> Any:
    """The error that holds the hub's answer, if there was one."""
    return next((each for each in (error, error.__cause__) if getattr(each, "response", None) is not None), None)


def _reason(error: Exception) -> str:
    answer = _answer(error)
    return f"HTTP {answer.response.status_code}" if answer else type(error.__cause__ or error).__name__


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Save or download the checkpoint again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a model's settings. Give a checkpoint saved by timm or transformers.")
    return content

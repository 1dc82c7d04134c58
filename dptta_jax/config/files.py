"""Config files: the one that they start from, and reading them."""

import functools
import runpy
from pathlib import Path
from typing import Any

import ml_collections

from dptta_jax.config.options import flattened
from dptta_jax.config.schema import Config
from dptta_jax.errors import UserError, first_line, suggestion
from dptta_jax.methods.registry import declared

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the configs inside the package; a checkout has them beside it.
BUILT_IN = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def default_config(method: str | None = None) -> ml_collections.ConfigDict:
    """The config that a config file starts from, with this method and its own defaults if one is named.

    `python -m dptta_jax.main --help` explains its fields.
    """
    # `Config` does the checking; and a `sweep` must stay a dict, since a ConfigDict refuses its dotted keys.
    lenient = functools.partial(ml_collections.ConfigDict, type_safe=False, convert_dict=False)
    values = Config().updated({"method.name": method} | declared(method)[1] if method else {}).model_dump()
    values["method"]["fisher_data"] = None
    return lenient({name: lenient(v) if isinstance(v, dict) else v for name, v in values.items()})


def read_config(name: str) -> tuple[Config, list[dict[str, Any]] | None]:
    """The config of a file or a built-in name, and its `sweep` if it has one.

    As in ml_collections, `name:variant` calls `get_config("variant")`.
    """
    name, *variant = [name] if Path(name).expanduser().is_file() else name.rsplit(":", 1)
    path = _find(name)
    try:
        names = runpy.run_path(str(path))
        config = names["get_config"](*variant) if "get_config" in names else None
    except Exception as error:  # it is the user's own code
        raise UserError(f"The config {path} fails with {type(error).__name__}: {first_line(error)}") from error
    values = config.to_dict() if isinstance(config, ml_collections.ConfigDict) else config
    if not isinstance(values, dict):
        raise UserError(f"{path} needs a get_config() that returns the config. Start from {BUILT_IN / 'tent.py'}.")
    sweep = values.pop("sweep", None)
    return Config().updated(flattened(values)), [sweep] if isinstance(sweep, dict) else sweep


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        if path.suffix != ".py":
            raise UserError(f"The config {name} is not a Python file. Start from {BUILT_IN / 'tent.py'}.")
        return path
    files = {file.relative_to(BUILT_IN).with_suffix("").as_posix(): file for file in sorted(BUILT_IN.rglob("*.py"))}
    short = name.removeprefix("configs/").removesuffix(".py")
    if found := files.get(short) or files.get(f"sweeps/{short}"):
        return found
    raise UserError(f"There is no config file or built-in config {name}. {suggestion(short, files)}")

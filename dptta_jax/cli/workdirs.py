"""Which workdir a command uses."""

import datetime
import uuid
from collections.abc import Sequence
from pathlib import Path

from dptta_jax.config.schema import Config
from dptta_jax.errors import UserError
from dptta_jax.storage.neighbours import RUNS
from dptta_jax.storage.workdir import Workdir


def chosen_workdir(given: str | None, label: str, configs: Sequence[Config], kind: str = "workdir") -> str:
    """Never one that a listing of the images would meet, since the next run would take its files for data."""
    named = ((c.data.source, c.data.clean, c.public_data, c.tuning_data, c.check_data) for c in configs)
    sources = {one for some in named for one in some if one}
    if not given:
        parent = f".{RUNS}" if _source_around(RUNS, sources) else RUNS
        return f"{parent}/{datetime.datetime.now():%Y%m%d-%H%M%S}-{label}-{uuid.uuid4().hex[:4]}"
    if source := _source_around(given, sources):
        raise UserError(
            f"The {kind} {given} is inside the images' folder {source}, where its files would be taken for data. "
            "Choose one outside it, and move any earlier run there."
        )
    return given


def _source_around(location: str, sources: set[str]) -> str | None:
    workdir = Workdir(location).local
    for source in sorted(sources):
        folder = Path(source).expanduser().resolve()
        if workdir and folder.is_dir() and workdir.resolve().is_relative_to(folder):
            is_hidden = any(part.startswith(".") for part in workdir.resolve().relative_to(folder).parts)
            if not is_hidden:
                return source
    return None

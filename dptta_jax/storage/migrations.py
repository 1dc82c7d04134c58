"""What earlier releases stored differently. Each function runs on reading, and leaves today's format as it is."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dptta_jax.adapt.network import Network
from dptta_jax.config.schema import Config, renamed
from dptta_jax.models.hub import CONFIG, PREPROCESSOR, SHARD_INDEX, WEIGHTS
from dptta_jax.privacy.history import whole_statement
from dptta_jax.privacy.statement import IN_ALL_COPIES, SHORT_TAILS, with_caveat
from dptta_jax.storage.workdir import Workdir

Json = dict[str, Any]
Arrays = dict[str, np.ndarray]

_ONE_PASS = {"predictions": "online"}  # as every config was up to 0.2.0
_RENAMED = {  # in format 3 of a saved Adapter
    "prepared.witnesses.": "prepared.reference.",
    "prepared.public.sensitivities.": "prepared.public.margin_scales.",
}


def _as_it_began(origin: str | None) -> Json:
    """Up to 0.2.0 a recipe was one gradient phase, and it was not recorded which step sizes had been left open."""
    choice = {"origin": origin or "as the run began", "fields": None}
    return {"recipe_version": 1, "phases": None, "choice": choice}


def statement(stored: Json | None) -> Json | None:
    """Only 0.1.0's have no `caveats`. 0.2.0 put the last stage's figures before the history's."""
    if stored and "history" in stored:
        return whole_statement(stored["history"])
    return with_caveat(stored, SHORT_TAILS) if stored and "caveats" not in stored else stored


def results(stored: Json) -> Json:
    config = {name: value for name, value in stored["config"].items() if name != "method"}
    method = dict(stored["config"]["method"])
    config = {"public_data": method.pop("fisher_data", None), **_ONE_PASS, **config, "method": method}
    return _ONE_PASS | {"phases": None} | stored | {"privacy": statement(stored["privacy"]), "config": config}


def export_stages(stored: Json) -> tuple[Json, ...]:
    """Of a `privacy.json`. 0.1.0 stated the last stage alone, and not its mode."""
    found = stored["history"]["stages"] if "history" in stored else [{"privacy": stored["privacy"]}]
    return tuple({"mode": None, "method": None} | stage | {"privacy": statement(stage["privacy"])} for stage in found)


def export_files(stored: Json, workdir: Workdir, folder: str) -> list[str]:
    """Up to 0.2.0 a `privacy.json` did not list the other files, so these are all that there could be."""
    if "files" in stored:
        return stored["files"]
    index = f"{folder}/{SHARD_INDEX}"
    shards = json.loads(workdir.read_bytes(index))["weight_map"].values() if workdir.exists(index) else ()
    return [CONFIG, PREPROCESSOR, SHARD_INDEX, WEIGHTS, *shards]


def identity(stored: Json, data_sets_own: str) -> Json:
    """Of a trial in `run.json`. A field that was added after the job began had its default then.

    0.1.0 did not record the classes that a data set brought, and knew only of ImageNet-R's.
    """
    fields = Config().flat() | _ONE_PASS | _as_it_began(None) | renamed(stored)
    was_masked = re.search(r"(^|[/:])imagenet[-_ ]?r(:[\d.]+)?/*$", fields["data.source"], re.IGNORECASE)
    return fields | {"data.classes": fields["data.classes"] or (data_sets_own if was_masked else "all")}


def progress(stored: Json) -> Json:
    """Format 1 is 0.1.0's, and has no checksum. Up to format 2 every step was a prediction."""
    return {"short_tails": stored["format_version"] == 1, "predicted": stored["step"]} | stored


def numbered_cohorts(leaves: Arrays, like: Sequence[Arrays]) -> Iterator[Arrays]:
    """A checkpoint of format 1 numbered its leaves, in the order of `like`'s. Its noise had another generator."""
    in_order = iter([leaves[str(number)] for number in range(len(leaves))])
    for names in like:
        cohort = {name: next(in_order) for name in names}
        yield {name: leaf for name, leaf in cohort.items() if not name.startswith("noise.")}


def saved_adapter(version: int, about: Json, arrays: Arrays, digest: str) -> tuple[Json, Arrays]:
    """Up to 0.2.0 a save had no lineage, so it is known by its `digest`.

    Format 1 had no checksum, no counts, and a leading axis of length 1 on the state.
    """
    about = {"lineage": {digest[:16]: 1}} | about
    if version > 2:
        return about, arrays
    about |= _as_it_began(about["origin"]) | {"settings": _ONE_PASS | about["settings"]}
    if privacy := about["privacy"]:  # its earlier pictures are not in the ledger
        about["privacy"] = privacy | {"adjacency": f"{privacy['adjacency']}{IN_ALL_COPIES} to release 0.3.0 or later"}
    for before, now in _RENAMED.items():
        arrays = {name.replace(before, now): array for name, array in arrays.items()}
    if version > 1:
        return about, arrays
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ValueError("its values are not finite")
    arrays = {
        name.replace("learner.momentum.", "learner.optimizer."): array if name == "fisher" else array[0]
        for name, array in arrays.items()
    }
    added = {"counts": {"images": 0, "repeats": 0, "steps": 0}, "piled_up_noise": 0.0, "ids": None}
    return about | added | {"privacy": statement(about["privacy"])}, arrays


def adapted_names(about: Json) -> list[str] | None:
    """A save of format 1 had the names of the tensors that adapt apart from the config."""
    return about.get("adapted")


def with_named_fisher(arrays: Arrays, network: Network) -> dict[str, Any]:
    """A save of format 1 had EATA's Fisher information as one vector, and nothing else that was prepared."""
    if "fisher" not in arrays:
        return arrays
    parts = {"source": network.tensors(network.source), "fisher": network.tensors(arrays["fisher"])}
    return {f"prepared.public.{part}.{name}": tensor for part in parts for name, tensor in parts[part].items()}


def is_hash_of(stored: str, leaves: Mapping[str, np.ndarray]) -> bool:
    """Up to 0.2.0 a user's own parameters were hashed without their shapes and types."""
    digest = hashlib.sha256()
    for name, leaf in leaves.items():
        digest.update(name.encode() + leaf.tobytes())
    return digest.hexdigest() == stored

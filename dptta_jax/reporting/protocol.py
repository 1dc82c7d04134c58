"""Which parts of a result decide what it may be compared with, and which what it may be averaged with.

A field that is not named here counts too: one of `data` for the protocol, and any other for the arm. So a new field
can set runs apart, but never lets unlike runs be averaged.
"""

import functools
from typing import Any

from dptta_jax.config.options import flattened
from dptta_jax.config.schema import Config, renamed
from dptta_jax.storage.results import Results

_PROTOCOL = ("setting", "batch_size", "dtype", "image_size")
# The hashes and the list of domains say what these came to.
_HASHED = (
    "architecture", "input.mean", "input.std", "input.resize",
    "model", "data.source", "data.corruptions", "data.domains", "data.labels", "data.file_column", "data.label_column",
    "data.class_names", "data.allow_absent", "data.clean", "data.tfds_dir", "data.limit", "data.rounds",
)  # fmt: skip
_NAME_THE_ARM = ("mode", "noise", "epsilon", "noise_multiplier", "predictions")
_NO_VARIANT = (
    "seed", "noise_seed", "presets", "tuning_rates", "tuning_data", "diagnostics", "export_model", "microbatch",
    "trials_per_wave", "checkpoint_seconds", "check_data", "check_labels", "source_limit",
)  # fmt: skip


def fields_of(run: Results) -> dict[str, Any]:
    """The config by dotted name. A field that is newer than the run is at its default."""
    return _defaults() | renamed(flattened(run["config"]))


def protocol_of(run: Results) -> list[Any]:
    fields = fields_of(run)
    idle = ["data.severity"] * (not has_severities(run))
    idle += ["data.concentration"] * (fields["data.order"] != "imbalanced")
    own = {name: value for name, value in fields.items() if _is_protocol(name) and name not in (*_HASHED, *idle)}
    return [
        [run[f"{part}_sha256"] for part in ("weights", "model_config", "data")],
        [(domain["name"], domain["images"]) for domain in run["domains"]],
        sorted((name, value) for name, value in own.items() if value is not None),
    ]


def variant_of(run: Results) -> dict[str, Any]:
    """The settings that may differ between runs of one method, mode, noise and ε. Unset ones are left out."""
    fields = fields_of(run)
    if fields["mode"] == "source":
        return {}
    own = {
        name.removeprefix("method."): value
        for name, value in fields.items()
        if value is not None and not _is_protocol(name) and name not in (*_HASHED, *_NAME_THE_ARM, *_NO_VARIANT)
    }
    phases = {"phases": "+".join(phase["name"] for phase in run["phases"])} if run.get("phases") else {}
    return own | phases | {"seeded_noise": fields["noise_seed"] is not None}


def predictions_of(run: Results) -> str:
    """`online` or `final`. The two measure different things."""
    return fields_of(run)["predictions"] or "online"


def has_severities(run: Results) -> bool:
    kind = run["data"]["kind"]  # all that 0.1.0 recorded of it
    by_kind = kind.endswith("_corrupted") if kind.startswith("tfds:") else kind != "folder"
    return run["data"].get("has_severities", by_kind)


def _is_protocol(name: str) -> bool:
    return name in _PROTOCOL or name.startswith("data.")


@functools.cache
def _defaults() -> dict[str, Any]:
    return Config().flat()

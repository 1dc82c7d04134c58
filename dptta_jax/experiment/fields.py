"""Every config field: its type, default, allowed values and help."""

import contextlib
import dataclasses
import math
import numbers
import os
from collections.abc import Callable
from typing import Any

from dptta_jax.adapt.modes import MODES
from dptta_jax.data.order import ORDERS
from dptta_jax.data.preprocess import PREPROCESSING
from dptta_jax.errors import UserError, suggestion
from dptta_jax.methods.augmentations import AUGMENTATIONS
from dptta_jax.privacy.accounting import SMALLEST_DELTA
from dptta_jax.privacy.strategies import NOISE_KINDS

MAX_BATCH_SIZE = 16_384


@dataclasses.dataclass(frozen=True)
class Rule:
    kind: type
    wording: str
    allows: Callable[[Any], bool] = lambda value: True
    choices: tuple[str, ...] = ()


def one_of(*choices: str) -> Rule:
    return Rule(str, " | ".join(choices), choices.__contains__, choices)


def whole(low: int, high: float = math.inf) -> Rule:
    span = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
    return Rule(int, f"a whole number {span}", lambda value: low <= value <= high)


TEXT, FLAG = Rule(str, "text", bool), Rule(bool, "True or False")
NUMBER = Rule(float, "a finite number", math.isfinite)
POSITIVE = Rule(float, "a finite number above 0", lambda value: 1e-30 < value < 3e38)
NOT_NEGATIVE = Rule(float, "a finite number of 0 or more", lambda value: 0 <= value < 3e38)
DELTA = Rule(float, f"a number from {SMALLEST_DELTA} to below 1", lambda value: SMALLEST_DELTA <= value < 1)
RATES = Rule(str, "a list of numbers above 0, such as 0.01,0.1", lambda text: bool(rates_in(text)))


def rates_in(text: str) -> list[float]:
    """In rising order; none if any is not a number above 0."""
    rates = [_converted(part, float) for part in text.split(",") if part.strip()]
    return sorted(set(rates)) if all(rate is not None and POSITIVE.allows(rate) for rate in rates) else []


@dataclasses.dataclass(frozen=True)
class Field:
    rule: Rule
    default: Any
    help: str


FIELDS = {
    "mode": Field(one_of(*MODES), "dp", "Private; clipped per image; clipped per batch; unclipped; or no adaptation."),
    "setting": Field(one_of("continual", "episodic"), "continual", "Episodic resets the model before each domain."),
    "epsilon": Field(POSITIVE, 10.0, "The privacy budget of the whole run, for one image or record."),
    "delta": Field(DELTA, 1e-6, "The δ of (ε, δ). Keep it well below 1 / the count of images."),
    "noise_multiplier": Field(NOT_NEGATIVE, None, "σ. If given it wins, and ε is computed from it; 0 is no privacy."),
    "noise": Field(one_of(*NOISE_KINDS), "independent", "Correlated noise piles up far less at the same ε per image."),
    "noise_seed": Field(whole(0), None, "Makes the noise reproducible, and voids the guarantee. Unset: a secret key."),
    "max_appearances": Field(whole(1), 1, "How many images one record (a patient, say) may have. ε is then for that."),
    "learning_rate": Field(NOT_NEGATIVE, None, "η of SGD with momentum 0.9. Unset: from the presets."),
    "clip_norm": Field(POSITIVE, None, "C. Unset: from the presets."),
    "max_gradient_norm": Field(POSITIVE, None, "Drops an image whose gradient is longer. Not private, so not in dp."),
    "max_loss": Field(NUMBER, None, "Drops an image whose loss is higher. Not private, so not in dp."),
    "tuning_rates": Field(RATES, None, "A sweep first tries each as η on the tuning data, and then uses the best."),
    "presets": Field(TEXT, None, "A CSV of presets, as a tuning sweep writes. Unset: the demo's, or the paper's."),
    "batch_size": Field(whole(1, MAX_BATCH_SIZE), 64, "Images for each update."),
    "seed": Field(whole(0, 2**32 - 1), 0, "Seeds the shuffle and DeYO's augmentation, but never the noise."),
    "dtype": Field(one_of("float32", "bfloat16"), "float32", "Of the matmuls. Norms, clipping and noise are float32."),
    "model": Field(TEXT, None, "A hub id, a folder, or demo. Unset: demo for demo data, else the paper's ViT-B/16."),
    "image_size": Field(whole(1), None, "Run the model at another input size. Unset: its own."),
    "export_model": Field(FLAG, None, "Whether to write model/. Unset: yes for a run, no for a sweep."),
    "diagnostics": Field(FLAG, False, "Records each image's loss and gradient norm. These are not private."),
    "microbatch": Field(whole(1), None, "Images that a device works on at once. Lower it to save memory."),
    "trials_per_wave": Field(whole(1), None, "The most trials that run together. Unset: as many as fit in memory."),
    "checkpoint_seconds": Field(NOT_NEGATIVE, 60.0, "The time between resume checkpoints."),
    "data.source": Field(TEXT, "demo", "demo, demo:tuning, a folder (ImageNet-C, CIFAR-C, your own) or tfds:NAME."),
    "data.corruptions": Field(TEXT, "all", "all, tuning (the held-out data), or a list such as fog,clean,snow."),
    "data.severity": Field(whole(1, 5), 5, "Of the corruptions."),
    "data.domains": Field(TEXT, None, "Takes your folder's subfolders as domains: all, or a list such as day,night."),
    "data.labels": Field(
        TEXT, "auto", "folders, none, or a CSV of file and label. auto: folders, if they are classes."
    ),
    "data.classes": Field(TEXT, None, "The classes in play: all, imagenet_r, or a list. Unset: the data set's."),
    "data.clean": Field(TEXT, None, "The source of the domain `clean`, such as ImageNet's validation folder."),
    "data.generate": Field(FLAG, False, "Generates ImageNet-C's corruptions on a source of clean images."),
    "data.tfds_dir": Field(TEXT, None, "Where TFDS data is prepared. Unset: TFDS_DATA_DIR or ~/tensorflow_datasets."),
    "data.limit": Field(whole(1), None, "The most images of each domain."),
    "data.shuffle": Field(FLAG, True, "False keeps the images sorted by path."),
    "data.preprocess": Field(one_of(*PREPROCESSING), "model", "The checkpoint's own transform, or only a crop."),
    "data.order": Field(one_of(*ORDERS), "sequential", "How domains, severities and classes follow each other."),
    "data.concentration": Field(POSITIVE, 0.1, "Dirichlet's α for the imbalanced order: smaller is more skewed."),
    "data.rounds": Field(whole(1, 1000), 1, "Passes over all domains. σ grows to pay for the repeats."),
    "method.name": Field(TEXT, "tent", "tent, eata, sar, deyo, deyo_come, or your own as file.py:function."),
    "method.rho": Field(NOT_NEGATIVE, None, "SAR's radius. Unset: the preset's, or 0.05."),
    "method.fisher_alpha": Field(NOT_NEGATIVE, None, "The weight of EATA's penalty. Unset: the preset's, or 2000."),
    "method.fisher_data": Field(TEXT, None, "Public clean images for that penalty, named as data.source is."),
    "method.redundancy_threshold": Field(NOT_NEGATIVE, None, "EATA's cosine limit. Unset: 0.05 √(1000 / classes)."),
    "method.plpd_threshold": Field(NUMBER, None, "DeYO keeps an image whose PLPD is above this. Unset: 0.3."),
    "method.augmentation": Field(one_of(*AUGMENTATIONS), None, "How DeYO destroys shape. Unset: patch."),
}
# These change how a run is carried out and not what it computes, so they may differ when it resumes.
OPERATIONAL = ("microbatch", "trials_per_wave", "checkpoint_seconds", "export_model")


def checked(name: str, value: Any) -> Any:
    """`value` as its field's type. It may be text from a command line."""
    if name not in FIELDS:
        if name.startswith("method."):  # perhaps a setting of the user's own method, which checks it later
            if not isinstance(value, int | float | str | None):
                raise UserError(f"{name} must be a number, text, True or False, so that results can record it.")
            return _guessed(value)
        elsewhere = [field for field in FIELDS if field.endswith(f".{name}") or field == f"{name}.name"]
        mend = f"Did you mean {elsewhere[0]}?" if elsewhere else suggestion(name, FIELDS)
        raise UserError(f"There is no config field {name}. {mend}")
    field = FIELDS[name]
    if field.default is None and (value is None or value in ("None", "")):
        return None
    converted = _converted(value, field.rule.kind)
    if converted is None or not field.rule.allows(converted):
        if field.rule.choices:
            raise UserError(f"{name} cannot be {value!r}. {suggestion(str(value), field.rule.choices)}")
        mend = " For no privacy, use mode=clip or mode=plain." if name == "epsilon" else ""
        raise UserError(f"{name} must be {field.rule.wording}, not {value!r}.{mend}")
    return converted


def _converted(value: Any, kind: type) -> Any:
    if kind is bool:
        return {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}.get(str(value).lower())
    if kind is str:
        if isinstance(value, list | tuple):
            return ",".join(map(str, value))
        return os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if isinstance(value, str):
        value = _guessed(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or (kind is int and value % 1):
        return None
    return kind(value)


def _guessed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(value)
    return {"True": True, "False": False, "None": None}.get(value, value)

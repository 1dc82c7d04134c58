"""Every config field: its type, default, allowed values and help."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic

from dptta_jax.adapt.modes import Mode
from dptta_jax.config.options import (
    FLAG,
    NOT_NEGATIVE,
    NUMBER,
    POSITIVE,
    TEXT,
    Record,
    Role,
    Rule,
    one_of,
    option,
    whole,
)
from dptta_jax.data.images.preprocess import PREPROCESSING
from dptta_jax.data.order import ORDERS
from dptta_jax.methods.augmentations import AUGMENTATIONS
from dptta_jax.methods.registry import METHODS
from dptta_jax.models.given_input import GivenInput, Resize, channel_values
from dptta_jax.privacy.accounting import SMALLEST_DELTA
from dptta_jax.privacy.noise import CLIP_NORMS
from dptta_jax.privacy.strategies import NOISE_KINDS

PER_TRIAL, OPERATIONAL, DP_ONLY, ORDER = Role.PER_TRIAL, Role.OPERATIONAL, Role.DP_ONLY, Role.ORDER
Setting = Literal["continual", "episodic"]
Predictions = Literal["online", "final"]
LIMITS = ("max_gradient_norm", "max_loss")
ALIASES = {"method.fisher_data": "public_data"}

_DELTA = Rule(f"a number from {SMALLEST_DELTA} to below 1", {"ge": SMALLEST_DELTA, "lt": 1})
_CLIP_NORM = Rule(
    f"a number above {CLIP_NORMS[0]} and below {CLIP_NORMS[1]}", {"gt": CLIP_NORMS[0], "lt": CLIP_NORMS[1]}
)
_SHARE = Rule("a number from 0 to below 1", {"ge": 0, "lt": 1})
_PART = Rule("a number above 0 and up to 1", {"gt": 0, "le": 1})
_RATE = Rule(f"auto, or {NOT_NEGATIVE.wording}")
_MEAN = Rule("one number or three, for pixels from 0 to 1, such as 0.485,0.456,0.406", is_text=True)
_STD = Rule("one number or three above 0, for pixels from 0 to 1, such as 0.229,0.224,0.225", is_text=True)
_RESIZE = Rule("a size such as 256 or 224x224, squash, or crop; a filter may follow, as in 256,bicubic", is_text=True)
_RATES = Rule("a list of numbers above 0, such as 0.01,0.1", is_text=True)


# fmt: off
class DataConfig(Record, frozen=True):
    source: str = option("demo", TEXT, "A folder, a .parquet or .npz file, tfds:NAME, demo or demo:tuning.")
    corruptions: str = option("all", TEXT, "all, tuning (the held-out data), or a list such as fog,clean,snow.")
    severity: int = option(5, whole(1, 5), "Of the corruptions.")
    domains: str | None = option(None, TEXT, "Takes your folder's subfolders as domains: all, or a list such as a,b.")
    labels: str = option("auto", TEXT, "folders, none, or a table of files and labels. auto: folders, if classes.")
    classes: str | None = option(
        None, TEXT, "The classes in play: all, imagenet_r, imagenet_a, or a list. Unset: the data set's.")
    clean: str | None = option(None, TEXT, "The source of the domain `clean`, such as ImageNet's validation folder.")
    generate: bool = option(False, FLAG, "Generates ImageNet-C's corruptions on a source of clean images.")
    tfds_dir: str | None = option(None, TEXT, "Where TFDS data is prepared. Unset: TFDS_DATA_DIR or its own default.")
    limit: int | None = option(None, whole(1), "The most images of each domain.", ORDER)
    shuffle: bool = option(True, FLAG, "False keeps the images sorted by path.", ORDER)
    preprocess: str = option("model", one_of(PREPROCESSING), "The checkpoint's own transform, or only a crop.")
    order: str = option("sequential", one_of(ORDERS), "How domains, severities and classes follow each other.")
    concentration: float = option(0.1, POSITIVE, "Dirichlet's α for order=imbalanced: smaller is more skewed.", ORDER)
    rounds: int = option(1, whole(1, 1000), "Passes over all domains. σ grows to pay for the repeats.")
    file_column: str | None = option(None, TEXT, "The labels file's column of files: a heading, or a place from 1.")
    label_column: str | None = option(None, TEXT, "The labels file's column of labels: a heading, or a place from 1.")
    allow_absent: bool = option(False, FLAG, "Counts the labels file's rows for absent files, in place of stopping.")
    class_names: str | None = option(
        None, TEXT, "A file or list of names in the model's order, or sorted for the folders'. Unset: the model's.")
    white_level: int | None = option(
        None, whole(1, 2**31 - 1), "The value of white in deep images that do not declare it: 4095 for 12 bits.")
    ids: str | None = option(
        None, TEXT, "Whose each image is: folder, or a column of the labels file. It enforces max_appearances.")


class InputConfig(Record, frozen=True):
    mean: str | None = option(None, _MEAN, "Of the model's Normalize. Unset: the checkpoint's.")
    std: str | None = option(None, _STD, "Of the model's Normalize. Unset: the checkpoint's.")
    resize: str | None = option(
        None, _RESIZE, "256 is Resize(256) and a crop to image_size; 224x224 keeps all. Unset: the checkpoint's.")

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _in_one_spelling(cls, value: Any, about: pydantic.ValidationInfo) -> str | None:
        if value is None:
            return None
        if about.field_name == "resize":
            return Resize.of(value).text
        return channel_values(value, 1e-6 if about.field_name == "std" else -5)


class MethodConfig(Record, frozen=True, extra="allow"):
    """Any further field is a setting of the method's own, which is checked against its function."""

    name: str = option("tent", TEXT, f"{', '.join(METHODS)}, or your own as file.py:function.")
    rho: float | None = option(None, NOT_NEGATIVE, "SAR's radius. Unset: the preset's, or 0.05.")
    fisher_alpha: float | None = option(None, NOT_NEGATIVE, "Weighs EATA's penalty. Unset: the preset's, or 2000.")
    redundancy_threshold: float | None = option(None, NOT_NEGATIVE, "EATA's cosine limit. Unset: 0.05 √(1000/classes).")
    plpd_threshold: float | None = option(None, NUMBER, "DeYO keeps an image whose PLPD is above this. Unset: 0.3.")
    augmentation: str | None = option(None, one_of(AUGMENTATIONS), "How DeYO destroys shape. Unset: patch.")

    @property
    def settings(self) -> dict[str, Any]:
        """Those that are set."""
        return self.model_dump(exclude={"name"}, exclude_none=True)


class Config(Record, frozen=True):
    """A sweep names its trials by the fields that vary, in this order. So keep it, or stored sweeps will not resume."""

    mode: Mode = option("dp", one_of(Mode), "Private; clipped per image; clipped per batch; unclipped; or no change.")
    setting: Setting = option("continual", one_of(Setting), "Episodic resets the model before each domain.", PER_TRIAL)
    epsilon: float | None = option(
        10.0, POSITIVE, "The privacy budget of the whole run, for one image or record.", PER_TRIAL, DP_ONLY)
    delta: float = option(
        1e-6, _DELTA, "The δ of (ε, δ). It must be below 1 / the count of images.", PER_TRIAL, DP_ONLY)
    noise_multiplier: float | None = option(
        None, NOT_NEGATIVE, "σ. If given it wins, and ε is computed from it; 0 is no privacy.", PER_TRIAL, DP_ONLY)
    noise: str = option(
        "independent", one_of(NOISE_KINDS), "Correlated noise piles up far less at the same ε per image.", DP_ONLY)
    noise_seed: int | None = option(
        None, whole(0), "Makes the noise reproducible, and voids the guarantee. Unset: secret.", PER_TRIAL, DP_ONLY)
    max_appearances: int = option(
        1, whole(1), "How many images one record (a patient, say) may have. ε is then for that.", PER_TRIAL, DP_ONLY)
    learning_rate: Annotated[float, pydantic.Field(**NOT_NEGATIVE.limits)] | Literal["auto"] | None = option(
        None, _RATE, "η, which scales the optimizer's output. Unset: this model's preset, or else auto.", PER_TRIAL)
    clip_norm: float | None = option(None, _CLIP_NORM, "C. Unset: from the presets, or as η is by auto.", PER_TRIAL)
    pull: float | None = option(
        None, _SHARE, "The share of the way back to the source model that each step goes. Unset: the method's.")
    adapts: str | None = option(
        None, TEXT, "What adapts: norms, scales, biases, head, or names such as *.bias. Unset: the method's.")
    equaliser: bool | None = option(
        None, FLAG, "Filters the input toward the spectrum of public_data, or of photos. Unset: the method's.")
    backward_tokens: float | None = option(
        None, _PART, "The share of a ViT's tokens in the backward pass: less is faster and rougher. Unset: exact.")
    max_gradient_norm: float | None = option(
        None, POSITIVE, "Drops an image whose gradient is longer. Not private, so not in dp.", PER_TRIAL)
    max_loss: float | None = option(
        None, NUMBER, "Drops an image whose loss is higher. Not private, so not in dp.", PER_TRIAL)
    tuning_rates: str | None = option(
        None, _RATES, "A sweep first tries each as η on the tuning data, and then uses the best.", PER_TRIAL)
    tuning_data: str | None = option(
        None, TEXT, "A labelled public folder for tuning_rates. Unset: the source's tuning corruptions.", PER_TRIAL)
    presets: str | None = option(
        None, TEXT, "A CSV of presets, as a tuning sweep writes. Unset: the built-in ones.", PER_TRIAL, OPERATIONAL)
    public_data: str | None = option(
        None, TEXT, "Public clean images, named as data.source is, for EATA and others. Also method.fisher_data.")
    batch_size: int = option(64, whole(1, 16_384), "Images for each update.")
    seed: int = option(0, whole(0, 2**32 - 1), "Seeds the shuffle and augmentations, but never the noise.", PER_TRIAL)
    dtype: str = option(
        "float32", one_of(("float32", "bfloat16")), "Of the matmuls. Norms, clipping and noise are float32.")
    model: str | None = option(
        None, TEXT, "A file such as best.pth, a folder, a hub id, or demo. Unset: demo on demo data, else ViT-B/16.")
    architecture: str | None = option(None, TEXT, "torchvision's or timm's name, for weights with no config.json.")
    image_size: int | None = option(None, whole(1), "Run the model at another input size. Unset: its own.")
    export_model: bool | None = option(
        None, FLAG, "Whether to write model/. Unset: yes for a run, no for a sweep.", PER_TRIAL, OPERATIONAL)
    diagnostics: bool = option(False, FLAG, "Records each image's loss and gradient norm. These are not private.")
    microbatch: int | None = option(
        None, whole(1), "Images that a device works on at once. Lower it to save memory.", OPERATIONAL)
    trials_per_wave: int | None = option(
        None, whole(1), "The most trials that run together. Unset: as many as fit in memory.", PER_TRIAL, OPERATIONAL)
    checkpoint_seconds: float = option(
        60.0, NOT_NEGATIVE, "The time between resume checkpoints.", PER_TRIAL, OPERATIONAL)
    predictions: Predictions | None = option(
        None, one_of(Predictions), "Before each image is learnt from, or by the finished model. Unset: the method's.",
        PER_TRIAL)
    check_data: str | None = option(
        None, TEXT, "Labelled images, named as data.source is, that are not adapted on. The verdict is on these.",
        PER_TRIAL, OPERATIONAL)
    check_labels: str | None = option(
        None, TEXT, "A table of check_data's files and labels. Unset: its class folders.", PER_TRIAL, OPERATIONAL)
    source_limit: int = option(
        100_000, whole(0), "The most images that the source model predicts too, to compare with. Past it, a sample.",
        PER_TRIAL, OPERATIONAL)
    class_mix: str = option(
        "unknown", TEXT, "The classes' rough shares, if public: unknown, even, ok=90,defect=10, or a file.", PER_TRIAL)
    input: InputConfig = InputConfig()
    data: DataConfig = DataConfig()
    method: MethodConfig = MethodConfig()
    # fmt: on

    @pydantic.field_validator("tuning_rates")
    @classmethod
    def _lists_rates(cls, text: str | None) -> str | None:
        if text is not None and not (_rates_in(text) and all(0 < rate < 3e38 for rate in _rates_in(text))):
            raise ValueError(text)
        return text

    @property
    def rates(self) -> list[float]:
        """`tuning_rates`, in rising order."""
        return _rates_in(self.tuning_rates or "")

    @property
    def model_options(self) -> tuple[str, int | None, str | None, GivenInput]:
        """What `load_model` takes after the name."""
        return self.dtype, self.image_size, self.architecture, GivenInput(**self.input.model_dump())

    def updated(self, changes: Mapping[str, Any]) -> Self:
        return super().updated(renamed(changes))



def renamed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Without aliases. Where a field is there under two, the one that is set counts."""
    today = {name: value for name, value in values.items() if name not in ALIASES}
    for alias, name in ALIASES.items():
        if alias in values and today.get(name) is None:
            today[name] = values[alias]
    return today


def _rates_in(text: str) -> list[float]:
    return sorted({float(part) for part in text.split(",") if part.strip()})

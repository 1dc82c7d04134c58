"""The privacy statement that results and exported models carry. Nothing in it depends on any pixel."""

import decimal
from typing import Any

from dptta_jax.privacy.accounting import epsilon_for

COVERS = [
    "the adapted parameters at every step, and so the exported model",
    "the predictions for all other images",
]
NOT_COVERED = [
    "an image's own prediction and confidence, and whether it could be read",
    "accuracy, losses, gradient norms, clip counts and timing",
    "file names, labels, order and count: adding, removing or renaming a file",
    "hyperparameters chosen on the private data, and other runs on the same images",
    "public_data, such as EATA's Fisher data, and the source model's training data",
    "float32 rounding, whose size docs/guarantee.md gives",
]
ALL_NIGHTS = "the models of all earlier nights of the same state"
IN_ALL_FILES = ", in every file that holds them"  # each of these ends an adjacency
IN_ALL_COPIES = ", in every copy that came without an id"
TUNED_ON_THE_STREAM = (
    "The step size was chosen on these same images, or on other versions of them. ε does not cover that choice: "
    "tune on public images, with tuning_data."
)
SHORT_TAILS = (
    "Release 0.1.0 drew some of the noise, and its tails ended at 5.4 standard deviations. For those steps δ may be "
    "far larger than stated: up to about 4e-4 at ε = 10, and 2e-2 at ε = 20."
)


def rounded_up(epsilon: float) -> str:
    """For display, to four figures. A smaller ε than the true one would be a false statement."""
    return f"{float(decimal.Context(4, decimal.ROUND_CEILING).create_decimal(str(epsilon))):g}"


def with_caveat(statement: dict[str, Any] | None, caveat: str) -> dict[str, Any] | None:
    return statement and statement | {"caveats": list(dict.fromkeys([*statement.get("caveats", ()), caveat]))}


def delta_below(images: int) -> float:
    """The largest power of ten under 1/n. Publishing one of n images at random has ε = 0 at δ = 1/n."""
    return float(f"1e-{len(str(images))}")


def with_count(statement: dict[str, Any] | None, images: int) -> dict[str, Any] | None:
    """Once an endless stream has outgrown its δ, the statement also gives the ε at one that suits it."""
    if not statement or statement["delta"] * images < 1:
        return statement
    delta = delta_below(images)
    return with_caveat(
        statement,
        f"δ is no longer below 1 / the count of images. At δ = {delta:g}, which is, the same noise gives this stage "
        f"ε = {rounded_up(epsilon_for(2 / statement['mu'], delta))}.",
    )


def adjacency(unit: str) -> str:
    return f"replace one: two streams are neighbours when the pixels of one {unit} differ"


def privacy_statement(
    noise_multiplier: float,
    delta: float,
    noise: str,
    max_appearances: int = 1,
    image_cost: float = 1.0,
    photo_cost: float | None = None,
    ids: str | None = None,
) -> dict[str, Any]:
    """The costs are the factors on μ for the stream's own repeats of an image, and of the photo behind it.

    `ids` is the config's `data.ids`, by which `max_appearances` has been enforced.
    """
    unit = "image" if max_appearances == 1 else f"record of up to {max_appearances} images"
    if ids:
        unit = f"record (data.ids={ids}) of up to {max_appearances} image{'s' * (max_appearances > 1)}"
    record_cost = image_cost * max_appearances
    return {
        "epsilon": epsilon_for(noise_multiplier / record_cost, delta),
        "delta": delta,
        "unit": unit,
        "adjacency": adjacency(unit),
        "noise_multiplier": noise_multiplier,
        "noise": noise,
        "mu": 2 * record_cost / noise_multiplier,
        "epsilon_per_image": epsilon_for(noise_multiplier / image_cost, delta),
        "epsilon_per_photo": epsilon_for(noise_multiplier / photo_cost, delta) if photo_cost else None,
        "mu_per_photo": 2 * photo_cost / noise_multiplier if photo_cost else None,
        "covers": list(COVERS),
        "not_covered": list(NOT_COVERED),
        "caveats": [],
    }

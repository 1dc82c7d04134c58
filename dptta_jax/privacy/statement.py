"""The privacy statement that results and exported models carry. Nothing in it depends on any pixel."""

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
    "EATA's Fisher data and the source model's training data",
    "attacks on JAX's 64-bit keys or on floating-point Gaussian noise",
]


def privacy_statement(
    noise_multiplier: float,
    delta: float,
    noise: str,
    max_appearances: int = 1,
    image_cost: float = 1.0,
    photo_cost: float | None = None,
) -> dict[str, Any]:
    """The costs are the factors on μ for the stream's own repeats of an image, and of the photo behind it."""
    unit = "image" if max_appearances == 1 else f"record of up to {max_appearances} images"
    record_cost = image_cost * max_appearances
    return {
        "epsilon": epsilon_for(noise_multiplier / record_cost, delta),
        "delta": delta,
        "unit": unit,
        "adjacency": f"replace one: two streams are neighbours when the pixels of one {unit} differ",
        "noise_multiplier": noise_multiplier,
        "noise": noise,
        "mu": 2 * record_cost / noise_multiplier,
        "epsilon_per_image": epsilon_for(noise_multiplier / image_cost, delta),
        "epsilon_per_photo": epsilon_for(noise_multiplier / photo_cost, delta) if photo_cost else None,
        "mu_per_photo": 2 * photo_cost / noise_multiplier if photo_cost else None,
        "covers": list(COVERS),
        "not_covered": list(NOT_COVERED),
    }

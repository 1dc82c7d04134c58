"""The phases that adapt the model's body: BatchNorm's statistics where it has them, or else gradient steps."""

import math
from collections.abc import Sequence

import numpy as np

from dptta_jax.methods import equaliser
from dptta_jax.methods.auto.gradient import MANY_CLASSES, coarse_to_fine
from dptta_jax.methods.inputs import Facts, Tensors
from dptta_jax.methods.phases import Phase
from dptta_jax.methods.queries import statistics
from dptta_jax.methods.queries.check import check

FEWEST_IMAGES = 64
_CHECK = "check"
_CHECK_PART, _MOST_CHECK_NOISE = 0.22, 0.045
_ONLINE_CHECK_NOISE = 0.012
_OF_STATISTICS, _OF_STEPS = 0.7, 0.25  # the check's reach: gradient steps change each image's answer far less
# Its margin for steps among many classes. There, wrong answers can be entrenched with no class growing crowded.
_AMONG_MANY = 0.04

_DEPTH = 0.75  # the last layers hold the class mix more than the shift
_LAYERS_A_PROGRAM, _MOST_PROGRAMS = 5, 6
# The noise in a layer's release, over all its channels, in clip norms.
_AMPLE_NOISE, _ONLINE_NOISE, _MOST_NOISE = 0.2, 0.35, 0.9
_AMPLE_IMAGES, _ONLINE_IMAGES = 256, 32  # for a round
# The rounds may cost this many passes through the folder; and more if that is less work than a ResNet-50 has with
# 1,000 images of 224 pixels.
_PASSES, _FREE_WORK = 2.2, 25e6 * 224**2 * 1000
# The distances of the first layers' statistics that a stream of one class reaches, and that only a shift does.
_SHIFTED = (0.3, 0.45)


def phases(num_classes: int, facts: Facts, share: float) -> list[Phase]:
    """With this share of the budget in all. None if the images are too few."""
    layers, sigma = list(facts.anatomy.batch_norms()), facts.noise_multiplier
    layers, check_share = layers[: round(_DEPTH * len(layers))], share * _CHECK_PART
    folder = None if facts.online else facts.images
    if folder and (folder < FEWEST_IMAGES or sigma / math.sqrt(check_share) / folder > _MOST_CHECK_NOISE):
        return []
    reach = _OF_STATISTICS if layers else _OF_STEPS
    checked = None if folder else math.ceil(max(FEWEST_IMAGES / _OF_STEPS, sigma / _ONLINE_CHECK_NOISE) * reach)

    def shifted(tensors: Tensors) -> float:
        first = layers[: math.ceil(len(layers) / 3)]
        return float(np.interp(statistics.distance(facts.anatomy, tensors, first), _SHIFTED, (0, 1))) if first else 0.0

    if layers:
        found = _statistics(facts, layers, share - check_share, folder)
    else:
        images = checked and 2 * checked
        found = [Phase(coarse_to_fine(), 1, share - check_share, images, "gradient", carries_on=not folder)]
    # Steps are judged without the mix: they entrench the commonest class, which a skewed mix would take for progress.
    mix, names = facts.class_mix if layers else None, None if facts.class_mix else facts.class_names
    margin = _AMONG_MANY if num_classes >= MANY_CLASSES and not layers else None
    query = check(reach, mix, names, shifted, None if layers or folder else _CHECK, margin)
    return found and [*found, Phase(query, 1, check_share, checked, _CHECK)]


def suits_the_equaliser(facts: Facts) -> bool:
    """It needs a wide stem, and to know the model's own kind of image. Synthetic ones stand for ImageNet's."""
    anatomy, image = facts.anatomy, facts.image
    if anatomy.stem is None or image is None:
        return False
    is_imagenet = len(anatomy.tensors[f"{anatomy.head}.bias"]) == 1000 and image.shape[2] == 3
    return equaliser.suits(anatomy.tensors[anatomy.stem].shape, image.shape) and (facts.has_public_data or is_imagenet)


def _statistics(facts: Facts, layers: Sequence[str], share: float, folder: int | None) -> list[Phase]:
    """A phase for each run of layers. Its program ends at the last of them, so the early ones are cheap."""
    anatomy, sigma = facts.anatomy, facts.noise_multiplier
    groups = np.array_split(np.arange(len(layers)), min(_MOST_PROGRAMS, math.ceil(len(layers) / _LAYERS_A_PROGRAM)))
    queries = [statistics.batch_norm_statistics(anatomy, [layers[number] for number in group]) for group in groups]
    all_rounds = sum(rounds for _, rounds in queries)
    passes = sum(rounds * (group[-1] + 1) for group, (_, rounds) in zip(groups, queries, strict=True))
    most = folder and _most_images(facts, folder, passes / len(anatomy.batch_norms()))

    found, noises = [], []
    for group, (query, rounds) in zip(groups, queries, strict=True):
        width = np.median([len(anatomy.tensors[f"{layers[number]}.running_mean"]) for number in group])
        own, unit = share * rounds / all_rounds, sigma * math.sqrt(width)
        if folder and most:
            images, noise = _part_to_read(folder, most, facts.batch_size, rounds, unit / math.sqrt(own))
        else:
            images, noise = max(_ONLINE_IMAGES, math.ceil(unit / _ONLINE_NOISE)), 0.0
        found.append(Phase(query, rounds, own, images, f"BatchNorm layers {group[0] + 1} to {group[-1] + 1}"))
        noises.append(noise)
    return found if np.median(noises) <= _MOST_NOISE else []


def _most_images(facts: Facts, folder: int, passes: float) -> float:
    """That a round can afford to read, if one image in every round costs so many passes through the model."""
    assert facts.image is not None
    work = sum(np.size(tensor) for tensor in facts.anatomy.tensors.values()) * math.prod(facts.image.shape[:2])
    return _PASSES * max(folder, _FREE_WORK / work) / passes


def _part_to_read(folder: int, most: float, batch_size: int, rounds: int, unit: float) -> tuple[int | None, float]:
    """The images for each round, None for all, and its noise. `unit` is that of a sum whose images are read once."""
    batches = math.ceil(folder / batch_size)
    # Rounds take turns through the folder. These lengths have every image read equally often, and so waste no budget.
    lengths = np.unique(np.maximum(batches * np.arange(1, rounds + 1) // rounds, 1))
    ample = math.ceil(max(_AMPLE_IMAGES, unit / _AMPLE_NOISE) / batch_size)
    affordable = max(1, round(most / batch_size))
    lengths = np.r_[min(ample, affordable, lengths[0]), lengths[lengths <= 1.25 * affordable]]
    images = np.minimum(lengths * batch_size, folder)
    noises = unit * np.sqrt(np.ceil(rounds * lengths / batches)) / images
    is_ample = (noises <= _AMPLE_NOISE) & (images >= min(0.7 * _AMPLE_IMAGES, folder))
    best = is_ample.argmax() if is_ample.any() else images.argmax()
    return None if lengths[best] == batches else int(images[best]), float(noises[best])

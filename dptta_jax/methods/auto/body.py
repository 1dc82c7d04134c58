"""The phases that adapt the model's body: BatchNorm's statistics where it has them, or else gradient steps."""

import math

import numpy as np

from dptta_jax.methods import equaliser
from dptta_jax.methods.auto.gradient import MANY_CLASSES, coarse_to_fine
from dptta_jax.methods.inputs import Facts
from dptta_jax.methods.phases import Phase
from dptta_jax.methods.queries import statistics
from dptta_jax.methods.queries.confidence_check import confidence_check
from dptta_jax.methods.queries.margin_check import margin_check

FEWEST_IMAGES = 64
_CHECK = "check"
_CHECK_PART, _MOST_CHECK_NOISE = 0.22, 0.045
# Online, a check takes so many images, or more if their noise would be above this.
_FOR_MARGINS, _FOR_CONFIDENCE = (192, 0.017), (64, 0.048)
_OF_STEPS = 0.05  # the gain in margins that does not yet count, since steps widen them by design

# Beside the first layer, those in this span of the depth adapt. New statistics in earlier ones harm a model that was
# trained with strong augmentation, and the last ones hold the class mix more than the shift.
_SPAN = (0.35, 0.85)
_MOST_LAYERS, _LAYERS_A_PROGRAM = 12, 4  # more layers would each have more noise, and correct no more
# The noise in a layer's release, over all its channels, in clip norms.
_AMPLE_NOISE, _ONLINE_NOISE, _MOST_NOISE = 0.2, 0.35, 0.9
_AMPLE_IMAGES, _ONLINE_IMAGES = 256, 32  # for a round
# The rounds may cost this many passes through the folder; and more if that is less work than a ResNet-50 has with
# 1,000 images of 224 pixels.
_PASSES, _FREE_WORK = 1.8, 25e6 * 224**2 * 1000


def phases(num_classes: int, facts: Facts, share: float) -> list[Phase]:
    """With this share of the budget in all. None if the images are too few."""
    sigma, check_share = facts.noise_multiplier, share * _CHECK_PART
    folder = None if facts.online else facts.images
    if folder and (folder < FEWEST_IMAGES or sigma / math.sqrt(check_share) / folder > _MOST_CHECK_NOISE):
        return []
    names = None if facts.class_mix else facts.class_names
    has_statistics, has_many = bool(facts.anatomy.batch_norms()), num_classes >= MANY_CLASSES
    fewest, most_noise = _FOR_MARGINS if has_statistics or has_many else _FOR_CONFIDENCE
    checked = None if folder else max(fewest, math.ceil(sigma / most_noise))
    if has_statistics:
        found, check = _statistics(facts, share - check_share, folder), margin_check(facts.class_mix, names)
    else:
        steps, images = coarse_to_fine(straight=has_many), checked and 2 * checked
        found = [Phase(steps, 1, share - check_share, images, "gradient", carries_on=not folder)]
        # Steps are judged without the mix: they entrench the commonest class, which it would take for progress.
        check = (
            margin_check(None, names, _OF_STEPS) if has_many else confidence_check(names, None if folder else _CHECK)
        )
    return found and [*found, Phase(check, 1, check_share, checked, _CHECK)]


def suits_the_equaliser(facts: Facts) -> bool:
    """It needs a wide stem, and to know the model's own kind of image. Synthetic ones stand for ImageNet's."""
    anatomy, image = facts.anatomy, facts.image
    if anatomy.stem is None or image is None:
        return False
    is_imagenet = len(anatomy.tensors[f"{anatomy.head}.bias"]) == 1000 and image.shape[2] == 3
    return equaliser.suits(anatomy.tensors[anatomy.stem].shape, image.shape) and (facts.has_public_data or is_imagenet)


def _chosen(widths: np.ndarray) -> list[np.ndarray]:
    """The numbers of the layers that adapt, in groups. Of several in a row the narrowest stands for all."""
    span = np.arange(max(1, math.ceil(_SPAN[0] * len(widths))), round(_SPAN[1] * len(widths)))
    if not len(span):
        return [np.array([0])]
    later = [min(row[::-1], key=widths.__getitem__) for row in np.array_split(span, min(_MOST_LAYERS, len(span)))]
    return [np.array([0]), *np.array_split(later, math.ceil(len(later) / _LAYERS_A_PROGRAM))]


def _statistics(facts: Facts, share: float, folder: int | None) -> list[Phase]:
    """A phase for each group of layers. Its program ends at the last of them, so the early ones are cheap."""
    anatomy, sigma = facts.anatomy, facts.noise_multiplier
    layers = list(anatomy.batch_norms())
    widths = np.array([len(anatomy.tensors[f"{layer}.running_mean"]) for layer in layers])
    groups = _chosen(widths)
    queries = [statistics.batch_norm_statistics(anatomy, [layers[number] for number in group]) for group in groups]
    all_rounds = sum(rounds for _, rounds in queries)
    passes = sum(rounds * (group[-1] + 1) for group, (_, rounds) in zip(groups, queries, strict=True))
    most = folder and _most_images(facts, folder, passes / len(layers))

    found, noises = [], []
    for group, (query, rounds) in zip(groups, queries, strict=True):
        own, unit = share * rounds / all_rounds, sigma * math.sqrt(np.median(widths[group]))
        if folder and most:
            images, noise = _part_to_read(folder, most, facts.batch_size, rounds, unit / math.sqrt(own))
        else:
            images, noise = max(_ONLINE_IMAGES, math.ceil(unit / _ONLINE_NOISE)), 0.0
        name = f"BatchNorm layer{'s' * (len(group) > 1)} {', '.join(map(str, group + 1))}"
        found.append(Phase(query, rounds, own, images, name))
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

"""What is published about ImageNet's classes: their order, the validation labels, and the subsets of 200."""

import functools
import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path

SUBSETS = ("imagenet_r", "imagenet_a")


def wordnet_ids() -> tuple[str, ...]:
    """ImageNet's 1000 classes in order."""
    return _from_tfds("labels.txt")


def validation_wordnet_ids(files: Sequence[str]) -> list[str] | None:
    """The class of each file, if all are ImageNet's validation images as they are published: flat, and numbered."""
    numbers = [int(found[1]) for file in files if (found := re.fullmatch(r"ILSVRC2012_val_(\d{8})\.\w+", file))]
    if len(numbers) < len(files) or not all(1 <= number <= 50_000 for number in numbers):
        return None
    return [_from_tfds("validation_labels.txt")[number - 1] for number in numbers]


def subset_ids(subset: str) -> list[str]:
    return (Path(__file__).parent / f"{subset}_wordnet_ids.txt").read_text().split()


def subset_named(name: str) -> str | None:
    """The subset that a folder or data set of this name is defined over."""
    found = re.fullmatch(r"imagenet[-_ ]?(r|a|renditions?|adversarial)", name.casefold())
    return f"imagenet_{found[1][0]}" if found else None


@functools.cache
def _from_tfds(name: str) -> tuple[str, ...]:
    """From TFDS's package, which is too slow to import for this."""
    package = importlib.util.find_spec("tensorflow_datasets")
    assert package is not None and package.origin is not None
    return tuple((Path(package.origin).parent / "datasets/imagenet2012" / name).read_text().split())

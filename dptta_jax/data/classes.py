"""From the names that people give classes to the model's own numbering."""

import functools
import importlib.util
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from dptta_jax.errors import UserError, listed

IMAGENET_R = "imagenet_r"


def wordnet_ids() -> tuple[str, ...]:
    """ImageNet's 1000 classes in order."""
    return _imagenet_list("labels.txt")


def validation_wordnet_ids(files: Sequence[str]) -> list[str] | None:
    """The class of each file, if all are ImageNet's validation images as they are published: flat, and numbered."""
    numbers = [int(found[1]) for file in files if (found := re.fullmatch(r"ILSVRC2012_val_(\d{8})\.\w+", file))]
    if len(numbers) < len(files) or not all(1 <= number <= 50_000 for number in numbers):
        return None
    return [_imagenet_list("validation_labels.txt")[number - 1] for number in numbers]


@functools.cache
def _imagenet_list(name: str) -> tuple[str, ...]:
    """From TFDS's package, which is too slow to import for this."""
    package = importlib.util.find_spec("tensorflow_datasets")
    assert package is not None and package.origin is not None
    return tuple((Path(package.origin).parent / "datasets/imagenet2012" / name).read_text().split())


def _plain(name: str) -> str:
    return re.sub(r"[\s_/-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


class ClassIndex:
    """Knows a model's classes by label name, by WordNet id (for an ImageNet model) and by number, in that order."""

    def __init__(self, num_classes: int, label_names: Sequence[str] | None) -> None:
        self.num_classes = num_classes
        imagenet = wordnet_ids() if num_classes == 1000 else ()
        self.names = tuple(label_names or imagenet or map(str, range(num_classes)))
        self._exact = {name: index for index, name in enumerate(self.names) if self.names.count(name) == 1}
        whole, synonyms = defaultdict(set), defaultdict(set)
        for index, name in [*enumerate(self.names), *enumerate(imagenet)]:
            whole[_plain(name)].add(index)
            for synonym in name.split(","):
                synonyms[_plain(synonym)].add(index)
        self._loose = {name: min(found) for name, found in (synonyms | whole).items() if len(found) == 1}

    def find(self, name: str) -> int | None:
        found = self._exact.get(name, self._loose.get(_plain(name)))
        number = re.fullmatch(r"([0-9]{1,9})([.,]0+)?", name.strip())  # a spreadsheet may write 3 as 3.0
        if found is None and number and int(number[1]) < self.num_classes:
            return self._exact.get(str(int(number[1])), int(number[1]))
        return found

    def find_all(self, names: Sequence[str], where: str, mend: str = "") -> list[int]:
        found = {name: self.find(name) for name in dict.fromkeys(names)}
        if unknown := [repr(name) for name, index in found.items() if index is None]:
            raise UserError(
                f"The model has no class {listed(unknown, 4)} ({where}). Use its label names ({listed(self.names, 2)}) "
                f"or the numbers 0 to {self.num_classes - 1}. {mend}".strip()
            )
        return [index for name in names if (index := found[name]) is not None]

    def for_data_set(self, names: Sequence[str]) -> list[int] | None:
        """The model's class for each of a data set's, by name or else by position; None if the two do not fit."""
        by_name = [index for name in names if not name.isdigit() and (index := self.find(name)) is not None]
        if len(by_name) == len(names):
            return by_name
        return list(range(len(names))) if len(names) == self.num_classes else None

    def subset(self, classes: str) -> tuple[int, ...]:
        """A class mask: `imagenet_r`, or a comma-separated list of classes."""
        if classes == IMAGENET_R:
            names = (Path(__file__).parent / "imagenet_r_wordnet_ids.txt").read_text().split()
        else:
            names = [name.strip() for name in classes.split(",") if name.strip()]
        found = tuple(sorted(set(self.find_all(names, f"in data.classes={classes}"))))
        if len(found) < 2:
            raise UserError(f"data.classes={classes} leaves nothing to choose between. Name 2 classes or more.")
        return found

"""From the names that people give classes to the model's own numbering."""

import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from dptta_jax.data.labels.class_names import SORTINGS, in_sorted_order, read_names
from dptta_jax.data.labels.imagenet import SUBSETS, subset_ids, wordnet_ids
from dptta_jax.errors import UserError, listed

NO_LABEL = -1
SORTED = "sorted"
_MAY_BE_CLASSES = ("none", "unknown", "unclassified", "unassigned", "uncategorized", "uncategorised")
_NO_LABEL = re.compile(
    r"[-?–—]?|nan?|#?n/a|<na>|null|\\n|"
    r"_*((no|not|un|without)[ _-]?(label(s|l?ed)?|annotated)|unsorted)([ _-](images|data))?_*",
    re.IGNORECASE,
)


class Reading(NamedTuple):
    """How one column, or one level of folders, is understood."""

    classes: dict[str, int]  # for each distinct value, a class or `NO_LABEL`
    how: str


def as_number(value: str) -> int | None:
    """A whole number from 0. A spreadsheet may write 3 as 3.0 or 3,0, and NumPy as 3.000e+00."""
    number = _signed(value)
    return number if number is not None and number >= 0 else None


def _signed(value: str) -> int | None:
    text = unicodedata.normalize("NFKC", value).strip().replace("−", "-")
    if not re.fullmatch(r"[+-]?[0-9]{1,9}([.,]0+|([.,][0-9]+)?[eE]\+0[0-9])?", text):
        return None
    return int(number) if (number := float(text.replace(",", "."))).is_integer() else None


def _says_no_label(value: str) -> bool:
    return _signed(value) == -1 or value.casefold() in _MAY_BE_CLASSES or bool(_NO_LABEL.fullmatch(value))


def _plain(name: str) -> str:
    """A sign at either end stays: -1 is not 1, nor A- A."""
    return re.sub(r"(?<=.)[\s_/-]+(?=.)", " ", unicodedata.normalize("NFKC", name).casefold().strip())


class ClassIndex:
    """Knows a model's classes by name or synonym, by WordNet id (for an ImageNet model), and by number.

    `sorting` is the library that sorted the model's classes in training, if that is known. `aliases` are further
    names, and are None unless the user has named the classes.
    """

    def __init__(
        self,
        num_classes: int,
        label_names: Sequence[str] | None,
        *,
        wordnet: bool = True,
        sorting: str | None = None,
        aliases: Sequence[tuple[int, str]] | None = None,
    ) -> None:
        self.num_classes, self._sorting, self.named_by_user = num_classes, sorting, aliases is not None
        imagenet = wordnet_ids() if num_classes == 1000 and wordnet else ()
        self.names = tuple(label_names or imagenet or map(str, range(num_classes)))
        only_numbers = all(name == str(index) for index, name in enumerate(self.names))
        named = [] if only_numbers else list(enumerate(self.names))
        self.has_names = any(name != f"LABEL_{index}" for index, name in named)
        self._counts_from_one = (0, "1") in (aliases or ())
        synonyms = [(index, part.strip()) for index, name in named if "," in name for part in name.split(",")]
        self._exact = [_grouped(named), _grouped([*synonyms, *(aliases or ()), *enumerate(imagenet)])]
        self._loose = [
            _grouped((i, _plain(name)) for name, found in tier.items() for i in found) for tier in self._exact
        ]

    def with_names(self, given: str) -> "ClassIndex":
        """`given` is the classes' names in the model's order: a file, or a comma-separated list."""
        if given in SORTINGS:
            raise UserError(f"class_names={given} needs folders or labels to sort. Give a list or a file of names.")
        names, aliases = read_names(given, self.num_classes)
        return ClassIndex(self.num_classes, names, aliases=aliases)

    def with_sorted_names(self, values: Iterable[str], where: str, option: str) -> "ClassIndex":
        names = self.classes_among(values)
        if len(names) != self.num_classes:
            raise UserError(
                f"data.class_names={option} needs all the model's {self.num_classes} classes, but there are "
                f"{len(names)} {where} ({listed(sorted(names), 3)}). Give a file of the names in the model's order."
            )
        return ClassIndex(self.num_classes, in_sorted_order(names, SORTINGS[option] or self._sorting), wordnet=False)

    def classes_among(self, values: Iterable[str]) -> set[str]:
        """Without those that mean "no label". A word such as "none" is a class if the model has room for it."""
        names = {value for value in values if not _says_no_label(value) or value.casefold() in _MAY_BE_CLASSES}
        return names if len(names) == self.num_classes else {name for name in names if not _says_no_label(name)}

    def named(self, value: str) -> list[int]:
        """The classes that have this name. Letter for letter beats any case, and then a whole name beats a synonym."""
        spellings = [value] if (number := as_number(value)) is None else [value, str(number)]
        exact = (tier.get(spelling) for tier in self._exact for spelling in spellings)
        loose = (tier.get(_plain(value)) for tier in self._loose)
        return next(filter(None, exact), None) or next(filter(None, loose), [])

    def numbered(self, value: str) -> int | None:
        number = as_number(value)
        return number if number is not None and number < self.num_classes else None

    def knows(self, value: str) -> bool:
        return bool(self.named(value)) or self.numbered(value) is not None

    def is_blank(self, value: str) -> bool:
        """It is one of the ways to write "no label", and no class's name."""
        return _says_no_label(value) and not self.named(value)

    def check_agreement(self, pairs: Iterable[tuple[str, int]], where: str, mend: str) -> None:
        """Refuses class numbers that stand, for most images of some class name, beside that name and not its own."""
        numbers = defaultdict[str, Counter[int]](Counter)
        for name, number in pairs:
            if number != NO_LABEL:
                numbers[name][number] += 1
        for name, counts in numbers.items():
            (number, count), named = counts.most_common(1)[0], self.named(name)
            if named and as_number(name) is None and number not in named and 2 * count > counts.total():
                raise UserError(
                    f"its numbers disagree with {where}: it gives {name!r} the number {number}, which is the model's "
                    f"{self.names[number]!r}. {mend}"
                )

    def read(self, places: Mapping[str, str], mend: str = "") -> Reading:
        """Takes all of a column's distinct values as names, or else all as numbers. `places` says where each is."""
        classes = {value: NO_LABEL for value in places if self.is_blank(value)}
        named = {value: self.named(value) for value in places if value not in classes}
        blanks = f" ({listed(map(repr, filter(None, classes)), 3)}: no label)" if any(classes) else ""
        if named and not all(named.values()) and all(self.numbered(value) is not None for value in named):
            numbers = {value: number for value in named if (number := self.numbered(value)) is not None}
            return Reading(classes | numbers, f"as class numbers from 0{blanks}")
        if self._counts_from_one and named and all(self.numbered(value) is not None for value in named):
            raise UserError(
                f"data.class_names numbers the classes from 1, and the model from 0, so {min(named)!r} "
                f"({places[min(named)]}) could be either. Use class names, or give the names without their numbers."
            )
        if unknown := [value for value in named if not self.knows(value)]:
            raise UserError(self._unknown(unknown, places[unknown[0]], mend))
        if numbers_only := [value for value, found in named.items() if not found]:
            name, digits = next(value for value in named if self.numbered(value) is None), numbers_only[0]
            raise UserError(
                f"The labels mix class names ({name!r}, {places[name]}) with numbers ({digits!r}, {places[digits]}). "
                "Use one kind throughout, or give the names in data.class_names."
            )
        for value, found in named.items():
            if len(found) > 1:
                raise UserError(
                    f"Classes {listed(found[:-1])} and {found[-1]} {'both' if len(found) == 2 else 'all'} have this "
                    f"name: {value!r} ({places[value]}). Use class numbers, or give distinct names in data.class_names."
                )
        return Reading(classes | {value: found[0] for value, found in named.items()}, f"as class names{blanks}")

    def for_data_set(self, names: Sequence[str]) -> tuple[list[int], str] | None:
        """The model's class for each of a data set's, and how they were paired; None if the two do not fit."""
        by_name = {n: found[0] for n, name in enumerate(names) if len(found := self.named(name)) == 1}
        if len(by_name) == len(names):
            return list(by_name.values()), "the data set's own, matched to the model's classes by name"
        moved = [number for number, found in by_name.items() if found != number and as_number(names[number]) is None]
        if len(names) == self.num_classes and 100 * len(moved) > len(by_name):  # a synonym or two may mislead
            unknown = [name for number, name in enumerate(names) if number not in by_name]
            raise UserError(
                f"{names[moved[0]]!r} is class {moved[0]} of the data set and class {by_name[moved[0]]} of the model, "
                f"which has no {listed(unknown, 3)}. Give its names in the model's order in data.class_names."
            )
        if len(names) == self.num_classes:
            return list(range(len(names))), "the data set's own, taken to be in the model's order"
        return None

    def subset(self, classes: str) -> tuple[int, ...]:
        """A class mask: `imagenet_r`, `imagenet_a`, or a comma-separated list of classes."""
        names = subset_ids(classes) if classes in SUBSETS else [name.strip() for name in classes.split(",")]
        places = dict.fromkeys(filter(None, names), f"in data.classes={classes}")
        # A short list may mix names with numbers, unless the model has numbers for names.
        groups = [places] if self._has_numbers_for_names else [{name: where} for name, where in places.items()]
        found = {number for group in groups for number in self.read(group).classes.values()}
        if len(found) < 2 or NO_LABEL in found:
            raise UserError(f"data.classes={classes} leaves nothing to choose between. Name 2 classes or more.")
        return tuple(sorted(found))

    @functools.cached_property
    def _has_numbers_for_names(self) -> bool:
        return any(as_number(name) is not None for name in self._exact[0])

    def _unknown(self, values: Collection[str], where: str, mend: str) -> str:
        numbers = f"the numbers 0 to {self.num_classes - 1}"
        known = f"its label names ({listed(self.names, 2)}) or {numbers}" if self.has_names else numbers
        encoding = "" if "".join(values).isascii() else " If a name is garbled, save its file as UTF-8."
        return (
            f"The model has no class {listed(map(repr, values), 4)} ({where}). Use {known}, or give your own names "
            f"in the model's order in data.class_names.{encoding} {mend}".strip()
        )


def _grouped(names: Iterable[tuple[int, str]]) -> dict[str, list[int]]:
    classes = defaultdict(set)
    for index, name in names:
        classes[name].add(index)
    return {name: sorted(found) for name, found in classes.items()}

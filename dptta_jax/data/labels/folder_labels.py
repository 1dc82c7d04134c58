"""Labels from the names of the images' folders. One level of folders is chosen, for all domains together."""

import posixpath
import re
from collections.abc import Sequence

import numpy as np

from dptta_jax.data.catalog import Labelling, Labels
from dptta_jax.data.labels.classes import NO_LABEL, ClassIndex, as_number
from dptta_jax.data.labels.imagenet import validation_wordnet_ids
from dptta_jax.errors import UserError, listed

Level = dict[str, str]  # for each folder's path, its name at one depth
_MEND = "Or set data.labels to a CSV or none."
_LAST_DAY = 31


def labels_from_folders(
    domains: Sequence[Sequence[str]], classes: ClassIndex, required: bool = False, sorting: str | None = None
) -> Labels:
    """`domains` has each domain's files. With `sorting`, the folders' names in order are the model's classes."""
    levels, required = _levels(domains), required or bool(sorting)
    if sorting and levels:
        fitting = [level for level in levels if len(classes.classes_among(level.values())) == classes.num_classes]
        levels = [max(fitting or levels, key=lambda level: not _all_numbers(level))]
        classes = classes.with_sorted_names(levels[0].values(), "folders", sorting)
    (level, notes), label_of, how = _class_level(levels, classes, required), dict[str, int](), "none"
    if level:
        reading = classes.read(dict.fromkeys(sorted(_names(level)), "a folder's name"), _MEND)
        label_of = {folder: reading.classes[name] for folder, name in level.items()}
        how = f"folders such as {min(level.values())}, {reading.how}"
    labels, loose = [], 0
    for files in domains:
        if classes.num_classes == 1000 and (ids := validation_wordnet_ids(files)):
            known = classes.read(dict.fromkeys(ids, "in ImageNet's validation labels")).classes
            labels.append(np.array([known[wordnet_id] for wordnet_id in ids]))
            how = how if level else "ImageNet's validation labels, by file name"
            continue
        labels.append(np.array([label_of.get(posixpath.dirname(file), NO_LABEL) for file in files]))
        loose += sum("/" not in file for file in files)
    if loose and not levels and required:
        raise UserError("The images are not in class folders. Set data.labels to a CSV, or to none.")
    if loose and level:
        notes.append(f"{loose} images are in no class folder, and are not scored.")
    return Labels(labels, Labelling(classes, how), notes)


def ids_from_folders(domains: Sequence[Sequence[str]], classes: ClassIndex) -> list[list[str]]:
    """Each image's outermost folder, or the next if the outermost are the classes.

    An inner folder may be one of a person's several visits, and taking it would count too few of their images.
    """
    levels = _levels(domains)
    outermost = _labels(levels[0], classes) if len(levels) > 1 else []
    by_name = all(classes.named(name) and as_number(name) is None for name in outermost)
    by_number = len(outermost) == classes.num_classes and all(map(classes.knows, outermost))
    depth = int(bool(outermost) and (by_name or by_number))
    if loose := [file for files in domains for file in files if file.count("/") <= depth]:
        raise UserError(
            f"data.ids=folder finds no owner's folder for {listed(loose, 3)}. Put each image in a folder named after "
            "its owner, or set data.ids to a column of a labels file."
        )
    return [[file.split("/")[depth] for file in files] for files in domains]


def _levels(domains: Sequence[Sequence[str]]) -> list[Level]:
    """The outermost folders, the innermost, and then those between."""
    folders = {posixpath.dirname(file) for files in domains for file in files} - {""}
    parts = {folder: folder.split("/") for folder in folders}
    between = range(1, min(map(len, parts.values()), default=0) - 1)
    levels = [{folder: names[depth] for folder, names in parts.items()} for depth in (0, -1, *between)]
    return [level for number, level in enumerate(levels) if level and level not in levels[:number]]


def _class_level(levels: list[Level], classes: ClassIndex, required: bool) -> tuple[Level | None, list[str]]:
    """Class names beat numbers, which may as well be severities, sites or months. Any doubt is in the notes."""
    if not levels:
        return None, []
    ends = levels[:2]

    def names_found(level: Level) -> int:
        return sum(bool(classes.named(name)) for name in _names(level))

    def numbers_found(level: Level) -> int:
        return sum(classes.numbered(name) is not None for name in _names(level))

    if whole := [level for level in levels if 0 < names_found(level) == len(_labels(level, classes))]:
        _check_levels_agree([level for level in whole if not _all_numbers(level)], classes)
        return max(whole, key=lambda level: (not _all_numbers(level), names_found(level))), []
    if partly := [level for level in ends if names_found(level) and not _all_numbers(level)]:
        return max(partly, key=names_found), []  # reading it will name those that are no class
    level = max(ends, key=numbers_found)
    shown, found = listed(sorted(_names(level)), 3), numbers_found(level)
    if required or found == classes.num_classes == len(_labels(level, classes)):
        return level, []
    if not found and classes.named_by_user:
        words = {word for name in classes.names for word in re.findall(r"[^\W\d_]+", name.casefold())}
        if near := [level for level in ends if any(name.casefold() in words for name in _names(level))]:
            return near[0], []  # they were meant as the classes, and reading them will show both spellings
        return None, [f"No folder ({shown}) is in data.class_names ({listed(classes.names, 3)}): not scored."]
    if not found:
        return None, [
            f"No folder ({shown}) is a class of the model: not scored. If they are its classes, set data.class_names "
            "to sorted, or to a file of their names in the model's order."
        ]
    if _could_be_counts(level, levels, classes):
        return None, [
            f"The folders {shown} may be dates or sites as well as classes: not scored. If they are class numbers "
            "from 0, set data.labels=folders; if they count from 1, give them in order in data.class_names."
        ]
    return level, [f"The folders {shown} were taken as class numbers. If they are not, set data.labels=none."]


def _check_levels_agree(levels: list[Level], classes: ClassIndex) -> None:
    for folder in sorted(levels[0]) if len(levels) > 1 else ():
        if len({tuple(classes.named(level[folder])) for level in levels} - {()}) > 1:
            raise UserError(f"The folder {folder} names two classes. Set data.labels to a CSV, or to none.")


def _could_be_counts(level: Level, levels: list[Level], classes: ClassIndex) -> bool:
    """Numbers without a 0 that do not all fit, or that are small and come with some other sign of it."""
    numbers = [as_number(name) for name in _labels(level, classes)]
    if 0 in numbers:
        return False
    if any(number is None or number >= classes.num_classes for number in numbers):
        return True
    padded = any(name.startswith("0") for name in _names(level))
    dated = any(_all_numbers(other) for other in levels if other is not level)
    return max(filter(None, numbers)) <= _LAST_DAY and (classes.has_names or padded or dated)


def _names(level: Level) -> set[str]:
    return set(level.values())


def _labels(level: Level, classes: ClassIndex) -> list[str]:
    return [name for name in _names(level) if not classes.is_blank(name)]


def _all_numbers(level: Level) -> bool:
    return all(as_number(name.removeprefix("-")) is not None for name in _names(level))

"""Labels from the names of the images' folders. One level of folders is chosen, for all domains together."""

import posixpath
from collections.abc import Sequence

import numpy as np

from dptta_jax.data.catalog import Labelling
from dptta_jax.data.labels.classes import NO_LABEL, ClassIndex, as_number
from dptta_jax.data.labels.imagenet import validation_wordnet_ids
from dptta_jax.errors import UserError, listed

Level = dict[str, str]  # for each folder's path, its name at one depth
_MEND = "Or set data.labels to a CSV or none."
_LAST_DAY = 31


def labels_from_folders(
    domains: Sequence[Sequence[str]], labelling: Labelling, notes: list[str], required: bool = False, sort: bool = False
) -> list[np.ndarray]:
    """`domains` has each domain's files. With `sort`, the folders' names in order are the model's classes."""
    levels = _levels({posixpath.dirname(file) for files in domains for file in files} - {""})
    if sort and levels:
        count = labelling.classes.num_classes
        fitting = max(levels, key=lambda level: (len(_names(level)) == count, not _all_numbers(level)))
        labelling.classes, levels = labelling.classes.with_sorted_names(fitting.values(), "folders"), [fitting]
    classes, label_of = labelling.classes, dict[str, int]()
    if level := _class_level(levels, classes, required or sort, notes):
        reading = classes.read(dict.fromkeys(sorted(_names(level)), "a folder's name"), _MEND)
        label_of = {folder: reading.classes[name] for folder, name in level.items()}
        labelling.how = f"folders such as {min(level.values())}, {reading.how}"
    labels, loose = [], 0
    for files in domains:
        if classes.num_classes == 1000 and (ids := validation_wordnet_ids(files)):
            known = classes.read(dict.fromkeys(ids, "in ImageNet's validation labels")).classes
            labels.append(np.array([known[wordnet_id] for wordnet_id in ids]))
            labelling.how = labelling.how if level else "ImageNet's validation labels, by file name"
            continue
        labels.append(np.array([label_of.get(posixpath.dirname(file), NO_LABEL) for file in files]))
        loose += sum("/" not in file for file in files)
    if loose and not levels and (required or sort):
        raise UserError("The images are not in class folders. Set data.labels to a CSV, or to none.")
    if loose and level:
        notes.append(f"{loose} images are in no class folder, and are not scored.")
    return labels


def _levels(folders: set[str]) -> list[Level]:
    """The outermost folders, the innermost, and then those between."""
    parts = {folder: folder.split("/") for folder in folders}
    between = range(1, min(map(len, parts.values()), default=0) - 1)
    levels = [{folder: names[depth] for folder, names in parts.items()} for depth in (0, -1, *between)]
    return [level for number, level in enumerate(levels) if level and level not in levels[:number]]


def _class_level(levels: list[Level], classes: ClassIndex, required: bool, notes: list[str]) -> Level | None:
    """Class names beat numbers, which may as well be severities, sites or months."""
    if not levels:
        return None
    ends = levels[:2]

    def names_found(level: Level) -> int:
        return sum(bool(classes.named(name)) for name in _names(level))

    def numbers_found(level: Level) -> int:
        return sum(classes.numbered(name) is not None for name in _names(level))

    if whole := [level for level in levels if 0 < names_found(level) == len(_labels(level, classes))]:
        return max(whole, key=lambda level: (not _all_numbers(level), names_found(level)))
    if partly := [level for level in ends if names_found(level) and not _all_numbers(level)]:
        return max(partly, key=names_found)  # reading it will name those that are no class
    level = max(ends, key=numbers_found)
    shown, found = listed(sorted(_names(level)), 3), numbers_found(level)
    if required or found == classes.num_classes == len(_labels(level, classes)):
        return level
    if not found:
        notes.append(
            f"No folder ({shown}) is a class of the model: not scored. If they are its classes, set data.class_names "
            "to sorted, or to a file of their names in the model's order."
        )
    elif _could_be_counts(level, levels, classes):
        notes.append(
            f"The folders {shown} may be dates or sites as well as classes: not scored. If they are class numbers "
            "from 0, set data.labels=folders; if they count from 1, give them in order in data.class_names."
        )
    else:
        notes.append(f"The folders {shown} were taken as class numbers. If they are not, set data.labels=none.")
        return level
    return None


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

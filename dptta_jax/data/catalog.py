"""The contract that every source of images meets."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from dptta_jax.data.labels.classes import ClassIndex

CORRUPTIONS = (
    "gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "snow",
    "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression",
)  # fmt: skip
TUNING_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
CLEAN = "clean"
Request = tuple[str, int]  # a domain's name, and a severity


@dataclasses.dataclass(frozen=True, eq=False)
class Domain:
    """Images in a fixed order, read one at a time from any thread.

    Attributes:
        files: each image's name, sorted.
        labels: each image's class in the model's numbering, or `NO_LABEL`.
        open: the image at an index. It raises `BadImage` for a bad picture, and `SourceLost` if the storage fails.
        stored: the bytes that the image is made from, to tell whether data has changed.
        origins: a number for where each is stored, which is the same however links lead there. Never from content.
        variant: what is done to the stored image, such as a generated corruption.
        white_level: the value of white in deep images that do not declare it.
        sizes: the length of the stored bytes, for files.
        head: the first so many of the stored bytes, where that is cheaper than reading all.
        photos: a name that is the same for every version of one photo; by default the file's, without its extension.
    """

    files: Sequence[str]
    labels: np.ndarray
    open: Callable[[int], Image.Image | np.ndarray]
    stored: Callable[[int], bytes]
    origins: np.ndarray
    sizes: Sequence[int] = ()
    head: Callable[[int, int], bytes] | None = None
    photos: Sequence[str] | None = None
    variant: str = ""
    white_level: int | None = None

    def photo(self, index: int) -> str:
        if self.photos is not None:
            return self.photos[index]
        stem = self.files[index].rpartition(".")[0] or self.files[index]
        # ImageNet's validation photos keep their names, in whichever folders a data set puts them.
        return stem[stem.index("ILSVRC2012_") :] if "ILSVRC2012_" in stem else stem


@dataclasses.dataclass
class Labelling:
    """What a source makes of the model's classes. It is settled once the domains have been read.

    Attributes:
        classes: the model's classes, under the names that the user gives them.
        how: where the labels came from, and how they were understood.
        mask: the named set of classes that the data set is defined over, if not all of the model's.
    """

    classes: ClassIndex
    how: str = "none"
    mask: str | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Catalog:
    """The domains that a source offers.

    Attributes:
        kind: the family of source. Scores on different kinds are never comparable.
        default: the domains that a run takes unless told otherwise, in order.
        domains: reads some of `available`. Ask for all of a run's at once: their labels are understood together.
        generated: the corruptions are not a benchmark's official files.
        notes: what the user should know; `domains` may add to it.
    """

    kind: str
    description: str
    default: tuple[str, ...]
    available: tuple[str, ...]
    domains: Callable[[Sequence[Request]], list[Domain]]
    labelling: Labelling
    has_severities: bool = False
    generated: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)


def one_by_one(domain: Callable[[str, int], Domain]) -> Callable[[Sequence[Request]], list[Domain]]:
    return lambda requests: [domain(name, severity) for name, severity in requests]


def default_corruptions(available: Sequence[str], notes: list[str]) -> tuple[str, ...]:
    """Those of the benchmark's 15 that a source has, in the benchmark's order."""
    found = tuple(name for name in CORRUPTIONS if name in available)
    if len(found) < len(CORRUPTIONS):
        notes.append(f"The source has only {len(found)} of the benchmark's {len(CORRUPTIONS)} corruptions.")
    return found or tuple(available)

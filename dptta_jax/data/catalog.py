"""The contract that every source of images meets."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

CORRUPTIONS = (
    "gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "snow",
    "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression",
)  # fmt: skip
TUNING_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
CLEAN = "clean"
NO_LABEL = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Domain:
    """Images in a fixed order, read one at a time from any thread.

    Attributes:
        files: each image's name, sorted.
        labels: each image's class in the model's numbering, or `NO_LABEL`.
        open: the image at an index. It may raise anything if that image is unreadable.
        stored: the bytes that the image is made from, to tell whether data has changed.
        sizes: the length of those, where it varies.
        photos: a name that is the same for every version of one photo; by default the file's, without its extension.
    """

    files: Sequence[str]
    labels: np.ndarray
    open: Callable[[int], Image.Image | np.ndarray]
    stored: Callable[[int], bytes]
    sizes: Sequence[int] = ()
    photos: Sequence[str] | None = None

    def photo(self, index: int) -> str:
        if self.photos is not None:
            return self.photos[index]
        stem = self.files[index].rpartition(".")[0] or self.files[index]
        # ImageNet's validation photos keep their names, in whichever folders a data set puts them.
        return stem[stem.index("ILSVRC2012_") :] if "ILSVRC2012_" in stem else stem


@dataclasses.dataclass(frozen=True, eq=False)
class Catalog:
    """The domains that a source offers.

    Attributes:
        kind: the family of source. Scores on different kinds are never comparable.
        default: the domains that a run takes unless told otherwise, in order.
        domain: `domain(name, severity)` for one of `available`.
        generated: the corruptions are not a benchmark's official files.
        classes: the named set of classes that the data set is defined over, if not all of the model's.
        notes: what the user should know; `domain` may add to it.
    """

    kind: str
    description: str
    default: tuple[str, ...]
    available: tuple[str, ...]
    domain: Callable[[str, int], Domain]
    has_severities: bool = False
    generated: bool = False
    classes: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)


def default_corruptions(available: Sequence[str], notes: list[str]) -> tuple[str, ...]:
    """Those of the benchmark's 15 that a source has, in the benchmark's order."""
    found = tuple(name for name in CORRUPTIONS if name in available)
    if len(found) < len(CORRUPTIONS):
        notes.append(f"The source has only {len(found)} of the benchmark's {len(CORRUPTIONS)} corruptions.")
    return found or tuple(available)

"""The contract that every source of images meets."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dptta_jax.data.images.decode import OpenImage
from dptta_jax.data.labels.classes import ClassIndex
from dptta_jax.errors import SourceLost

CORRUPTIONS = (
    "gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "snow",
    "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression",
)  # fmt: skip
TUNING_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
CLEAN = "clean"
Request = tuple[str, int]  # a domain's name, and a severity


class Labelling(NamedTuple):
    """How a source's labels were read."""

    classes: ClassIndex  # the model's, under the names that the user gives them
    how: str = "none"
    mask: str | None = None  # the named set of classes that the data set is defined over, if not all of the model's


class Labels(NamedTuple):
    """The labels of some domains that were read together."""

    per_domain: list[np.ndarray]
    labelling: Labelling
    notes: Sequence[str] = ()
    ids: Sequence[Sequence[str]] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Domain:
    """Images in a fixed order, read one at a time from any thread.

    Attributes:
        files: each image's name, sorted.
        labels: each image's class in the model's numbering, or `NO_LABEL`.
        labelling: the same for all the domains that were read together.
        open: the image at an index. It raises `BadImage` for a bad picture, and `SourceLost` if the storage fails.
        stored: the bytes that the image is made from, to tell whether data has changed.
        origins: a number for where each is stored, which is the same however links lead there. Never from content.
        variant: what is done to the stored image, such as a generated corruption.
        white_level: the value of white in deep images that do not declare it.
        sizes: the length of the stored bytes, for files.
        path: where an image is, if it is a file of its own.
        photos: a name that is the same for every version of one photo; by default the file's, without its extension.
        ids: whose each image is, if `data.ids` says.
        notes: what the user should know of these images.
    """

    files: Sequence[str]
    labels: np.ndarray
    labelling: Labelling
    open: Callable[[int], OpenImage]
    stored: Callable[[int], bytes]
    origins: np.ndarray
    sizes: Sequence[int] = ()
    path: Callable[[int], str] | None = None
    photos: Sequence[str] | None = None
    variant: str = ""
    white_level: int | None = None
    ids: Sequence[str] | None = None
    notes: Sequence[str] = ()

    @contextlib.contextmanager
    def opened(self, index: int) -> Iterator[OpenImage]:
        """Closes the image after its use. A lack of memory is the machine's fault, so it stops the run."""
        try:
            image = self.open(index)
            with contextlib.nullcontext() if isinstance(image, np.ndarray) else contextlib.closing(image):
                yield image
        except MemoryError as error:
            raise SourceLost(
                f"There is not enough memory to decode {self.files[index]}. Give the process more and run the same "
                "command again, or scale the image down."
            ) from error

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
        domains: reads some of `available`. Ask for all of a run's at once: their labels are understood together.
        generated: the corruptions are not a benchmark's official files.
        notes: what the user should know, whichever domains are read.
    """

    kind: str
    description: str
    default: tuple[str, ...]
    available: tuple[str, ...]
    domains: Callable[[Sequence[Request]], list[Domain]]
    has_severities: bool = False
    generated: bool = False
    notes: Sequence[str] = ()


def one_by_one(domain: Callable[[str, int], Domain]) -> Callable[[Sequence[Request]], list[Domain]]:
    return lambda requests: [domain(name, severity) for name, severity in requests]


def default_corruptions(available: Sequence[str]) -> tuple[tuple[str, ...], list[str]]:
    """Those of the benchmark's 15 that a source has, in the benchmark's order, and a note if it lacks some."""
    found = tuple(name for name in CORRUPTIONS if name in available)
    note = f"The source has only {len(found)} of the benchmark's {len(CORRUPTIONS)} corruptions."
    return found or tuple(available), [note] * (found != CORRUPTIONS)

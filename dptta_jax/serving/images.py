"""The forms in which an `Adapter` takes images (arrays, PIL images, paths, files' bytes) and their labels."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dptta_jax.data.images.decode import OpenImage, open_bytes, open_file
from dptta_jax.data.labels.classes import NO_LABEL, ClassIndex
from dptta_jax.errors import UserError, first_line, listed, printable

_PATH, _BYTES = str | os.PathLike, bytes | bytearray | memoryview


def several(images: Any) -> Any:
    """A list of them, or the array that they came in."""
    if is_file(images) or isinstance(images, Image.Image):
        return [images]
    if not isinstance(images, Iterable):
        raise UserError(f"Expected images, their paths or their files' bytes, not {type(images).__name__}.")
    is_of_pixels = hasattr(images, "shape") and getattr(getattr(images, "dtype", None), "kind", "f") not in "OU"
    return images if is_of_pixels else list(images)


def is_file(image: Any) -> bool:
    return isinstance(image, _PATH | _BYTES) or hasattr(image, "read")


def file_id(image: Any) -> str | None:
    """The same for as long as a path leads to the same unchanged file. It is public, unlike the file's content."""
    with contextlib.suppress(OSError, ValueError):  # opening it will say why
        if isinstance(image, _PATH):
            path = _path(image).resolve()
            return f"{path}\0{path.stat().st_mtime_ns}"
    return None


@contextlib.contextmanager
def opened(image: Any, position: int) -> Iterator[Any]:
    """A file as an image, and any other as it is. A fault in it, here or in the block, refuses the whole call."""
    try:
        found: Any = _open(image) if is_file(image) else image
        is_ours = found is not image and not isinstance(found, np.ndarray)
        with contextlib.closing(found) if is_ours else contextlib.nullcontext():
            yield found
    except TimeoutError:  # the caller's, from a signal, and no fault of the image
        raise
    except (ValueError, OSError) as error:
        name = image if isinstance(image, _PATH) else getattr(image, "filename", None) or getattr(image, "name", None)
        named = f" ({printable(os.fsdecode(name))[:1000]})" if name and isinstance(name, _PATH) else ""
        cause = getattr(error.__cause__ or error, "strerror", None) or first_line(error)
        raise UserError(f"Image {position}{named} is refused: {cause}. None of this call was used.") from error


def label_columns(labels: Any, names: Sequence[str], images: int) -> np.ndarray:
    """Each label's column of the logits. Text is a name, a whole number is a column, and None is no label."""
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        labels = [labels]
    if len(labels := [one.tolist() if hasattr(one, "tolist") else one for one in labels]) != images:
        raise UserError(f"There are {len(labels)} labels for {images} images. Give one each.")
    index = ClassIndex(len(names), names)

    def column(label: Any) -> int:
        if label is None:
            return NO_LABEL
        if isinstance(label, str) and len(found := index.named(label)) == 1:
            return found[0]
        if isinstance(label, int | float) and label in range(len(names)):
            return int(label)
        raise UserError(
            f"The label {label!r} names no one class. Give 0 to {len(names) - 1}, or one of {listed(names)}."
        )

    return np.array(list(map(column, labels)))


def _open(image: Any) -> OpenImage:
    if not isinstance(image, _PATH):
        content = image if isinstance(image, _BYTES) else image.read()
        if isinstance(content, str):
            raise ValueError("it is open as text; open it with 'rb'")
        return open_bytes(bytes(content))
    size = (path := _path(image)).stat().st_size
    if not path.is_file():
        raise ValueError("it is not a file; give the paths of the images themselves")
    return open_file(str(path), size)


def _path(image: Any) -> Path:
    return Path(os.path.expanduser(os.fsdecode(image)))

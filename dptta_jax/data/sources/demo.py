"""The built-in demo: Fashion-MNIST (Zalando Research, MIT licence) under generated corruptions.

`demo` is the 10,000 test images. `demo:tuning` and `demo:public` are training images that the model never saw.
"""

import functools
import io
import lzma
import threading
import zlib
from pathlib import Path

import numpy as np

from dptta_jax.data.catalog import CLEAN, Catalog, Domain, Labelling, one_by_one
from dptta_jax.data.labels.classes import NO_LABEL, ClassIndex
from dptta_jax.data.sources.demo_corruptions import DEMO_CORRUPTIONS
from dptta_jax.data.sources.disk import origins_within
from dptta_jax.errors import UserError

CLASSES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
SPLITS = ("test", "tuning", "public")
_generating = threading.Lock()


def is_demo(source: str) -> bool:
    return source.partition(":")[0] == "demo"


def demo_catalog(split: str, classes: ClassIndex) -> Catalog:
    if split not in SPLITS:
        raise UserError(f"The demo has no part {split!r}. Use demo, demo:tuning or demo:public.")
    images, labels, photos = _split(split)
    files = [f"{split}-{index:05d}" for index in range(len(images))]
    numbering, how = classes.for_data_set(CLASSES) or ([], "none")
    notes = [] if numbering else ["The model does not know Fashion-MNIST's classes: not scored."]
    labels = np.array(numbering)[labels] if numbering else np.full(len(labels), NO_LABEL)
    photo_names, labelling = [files[photo] for photo in photos], Labelling(classes, how)
    origins = origins_within(_path(split), range(len(images)))

    def domain(name: str, severity: int) -> Domain:
        def open_image(index: int) -> np.ndarray:
            with _generating:
                return _corrupted(split, name, severity)[index]

        def stored(index: int) -> bytes:
            return images[index].tobytes()

        variant = "" if name == CLEAN else f"{name}/{severity}"
        return Domain(files, labels, labelling, open_image, stored, origins, photos=photo_names, variant=variant)

    return Catalog(
        f"demo:{split}",
        f"the demo: Fashion-MNIST {split} images under generated corruptions",
        default=(CLEAN,) if split == "public" else tuple(DEMO_CORRUPTIONS),
        available=(*DEMO_CORRUPTIONS, CLEAN),
        domains=one_by_one(domain),
        has_severities=True,
        generated=True,
        notes=notes,
    )


def _path(split: str) -> Path:
    return Path(__file__).parent / f"demo_files/{split}.npz.xz"


@functools.cache
def _split(split: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Images, labels, and the number of the photo that each shows."""
    packed = np.load(io.BytesIO(lzma.decompress(_path(split).read_bytes())))
    images, labels = packed["images"], packed["labels"]
    photos = np.arange(len(images))
    if split == "tuning":  # with its mirror images it is as long as the test stream, so noise piles up alike
        return np.concatenate([images, images[:, :, ::-1]]), np.tile(labels, 2), np.tile(photos, 2)
    return images, labels, photos


@functools.lru_cache(maxsize=len(DEMO_CORRUPTIONS) + 1)
def _corrupted(split: str, name: str, severity: int) -> np.ndarray:
    images = _split(split)[0]
    if name == CLEAN:
        return images
    rng = np.random.default_rng(zlib.crc32(f"{split}/{name}/{severity}".encode()))
    corrupted = DEMO_CORRUPTIONS[name](images[..., 0] / np.float32(255), severity / 5, rng)
    return np.rint(corrupted.clip(0, 1) * 255).astype(np.uint8)[..., None]

"""The images and the own models of `accuracy.py`. Each is made once from the public data, and kept in the cache."""

import csv
import dataclasses
import inspect
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dptta_jax.data.labels.imagenet import wordnet_ids
from dptta_jax.data.sources.generated import _library as corruptions

CELLS = ["neutrophil", "lymphocyte", "monocyte", "eosinophil"]
# One ImageNet class stands for each category of the stylised images.
STYLISED = {
    "airplane": 404, "bear": 294, "bicycle": 671, "bird": 15, "boat": 814, "bottle": 907, "car": 817, "cat": 281,
    "chair": 765, "clock": 892, "dog": 207, "elephant": 386, "keyboard": 508, "knife": 499, "oven": 766, "truck": 867,
}  # fmt: skip


class Images(NamedTuple):
    images: np.ndarray
    labels: np.ndarray
    names: np.ndarray

    def at(self, chosen: np.ndarray | slice) -> "Images":
        return Images(self.images[chosen], self.labels[chosen], self.names)


@dataclasses.dataclass(frozen=True)
class Cache:
    folder: Path
    torch_python: str

    def images(self, name: str, make: Callable[..., Images], *given: Any) -> Path:
        if not (path := self.folder / f"{name}.npz").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, **make(*given)._asdict())
        return path

    def read(self, name: str, make: Callable[..., Images], *given: Any) -> Images:
        return Images(**np.load(self.images(name, make, *given)))

    def model(self, kind: str, name: str, epochs: int, *training: Any) -> str:
        if not (folder := self.folder / f"{kind}-{name}").exists():
            script, images = Path(__file__).with_name("accuracy_models.py"), self.images(f"train-{name}", *training)
            # Without -P, the files beside the script would hide libraries of the same names.
            subprocess.run([self.torch_python, "-P", script, kind, str(epochs), images, folder], check=True)
        return str(folder)


def class_folders(root: Path, size: int, count: int, numbers: dict[str, int] | None = None) -> Images:
    """So many of them, in a shuffle that is always the same. `numbers` are the model's for the folders' names."""
    names = sorted(path.name for path in root.iterdir() if path.is_dir())
    numbers = numbers or {name: number for number, name in enumerate(names)}
    return _opened(
        [(file, numbers[name]) for name in names for file in sorted((root / name).iterdir())], names, size, count
    )


def corrupted_photos(root: Path, name: str) -> Images:
    photos = class_folders(root, 224, 1000, {name: number for number, name in enumerate(wordnet_ids())})
    return photos if name == "clean" else corrupted(photos, name, 4)


def blood_cells(root: Path, site: int, size: int) -> Images:
    """Without the four basophils."""
    with (root / f"Class Labels of Dataset {site}.csv").open(newline="") as file:
        rows = [(int(number), int(label) - 1) for number, label in list(csv.reader(file))[1:]]
    files = [(root / f"Dataset {site}/{number:03d}.bmp", label) for number, label in rows if label < len(CELLS)]
    return _opened(files, CELLS, size, len(files))


def corrupted(clean: Images, name: str, severity: int) -> Images:
    library = corruptions()
    library.np.random = np.random.RandomState(0)
    function = getattr(library, name)
    takes_a_seed = "seed" in inspect.signature(function).parameters
    made = [
        np.asarray(function(Image.fromarray(image), severity, **({"seed": number} if takes_a_seed else {})))
        for number, image in enumerate(clean.images)
    ]
    return clean._replace(images=np.uint8(made))


def skewed(pool: Images, kind: str, seed: int) -> Images:
    """A stream of the kind that makes adaptation go wrong. The seed chooses its classes too."""
    rng, count = np.random.default_rng(seed), 1000
    first, second = (seed + np.array([0, 3])) % len(pool.names)

    def some(*parts: tuple[np.ndarray, int]) -> Images:
        chosen = np.concatenate([rng.permutation(np.flatnonzero(wanted))[:number] for wanted, number in parts])
        return pool.at(rng.permutation(chosen))

    if kind == "one class at 70 %":
        return some((pool.labels == first, 700), (pool.labels != first, 300))
    if kind == "one class":
        return some((pool.labels == first, count))
    if kind == "a rare class at 3 %":
        return some((pool.labels == first, 970), (pool.labels == second, 30))
    stream = some((pool.labels >= 0, 30 if kind == "30 images" else count))
    if kind == "black frames":  # with a sensor's noise, and no label
        stream.images[:600], stream.labels[:600] = rng.integers(0, 5, stream.images[:600].shape), -1
    return stream


def _opened(files: Sequence[tuple[Path, int]], names: Sequence[str], size: int, count: int) -> Images:
    chosen = [files[number] for number in np.random.default_rng(0).permutation(len(files))[:count]]
    images = [Image.open(file).convert("RGB").resize((size, size), Image.Resampling.BILINEAR) for file, _ in chosen]
    return Images(np.stack(images), np.array([label for _, label in chosen]), np.array(names))

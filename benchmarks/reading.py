"""Measures the input side alone: decoding, generated corruptions, and a long labels file. It runs no model.

python benchmarks/reading.py                  # every part
python benchmarks/reading.py labels --rows=50000
"""

import argparse
import io
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dptta_jax.data.images import jpeg
from dptta_jax.data.labels.classes import ClassIndex
from dptta_jax.data.loader import core_count, load_batches
from dptta_jax.data.order import Stream, arrange
from dptta_jax.data.visits import choose_visits, open_catalog
from dptta_jax.inputs import InputSpec

PAPER = InputSpec(224, 224, (0.5,) * 3, (0.5,) * 3, "bicubic", crop_fraction=0.9)
Rows = Iterator[list[str]]


def jpegs(folder: Path, flags: argparse.Namespace) -> Rows:
    """After a first pass, which fills the file cache."""
    yield ["224-pixel JPEGs, bicubic to 248 and cropped", "threads", "images a second", "a second of CPU time"]
    _write_jpegs(folder, [f"{number}.jpg" for number in range(flags.images)], side=224)
    for name, fast in (("with the fast extra", True), ("without it", False)):
        for row in _in_own_process(_rates, folder, fast, False):
            yield [name, *row]


def generated(folder: Path, flags: argparse.Namespace) -> Rows:
    yield ["generated corruptions", "threads", "images a second", "a second of CPU time"]
    _write_jpegs(folder, [f"{number}.jpg" for number in range(16 * core_count())], side=224)
    for row in _in_own_process(_rates, folder, True, True):
        yield ["all 15, at severity 5", *row]


def labels(folder: Path, flags: argparse.Namespace) -> Rows:
    yield ["listing the files and reading their labels", "s", "s of CPU time", "peak MB"]
    names = [f"site_{n % 10}/batch_{n % 1000:04d}/scan_{n:07d}.jpg" for n in range(flags.rows)]
    _write_jpegs(folder / "images", names, side=0)
    for title, spell in (("paths", str), ("bare names", lambda name: Path(name).stem)):
        with (folder / "labels.csv").open("w") as file:
            file.write("file,label\n")
            file.writelines(f"{spell(name)},{number % 1000}\n" for number, name in enumerate(names))
        yield [f"{flags.rows:,} rows of {title}", *_in_own_process(_read_labels, folder)]


def _rates(folder: Path, fast: bool, generate: bool) -> list[list[str]]:
    if not fast:
        jpeg.simplejpeg = None  # as if it were not installed
    stream, rows = _stream(folder, generate=generate), []
    for workers in [core_count(), *sorted({1, min(2, core_count()), core_count()})]:
        wall, cpu = time.perf_counter(), time.process_time()
        count = sum(int(real.sum()) for _, real in load_batches(stream, PAPER, workers=workers))
        assert count == stream.images
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        rows.append([str(workers), f"{count / wall:,.0f}", f"{count / cpu:,.0f}"])
    return rows[1:]


def _read_labels(folder: Path) -> list[str]:
    wall, cpu = time.perf_counter(), time.process_time()
    stream = _stream(folder / "images", labels=str(folder / "labels.csv"))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    domain = stream.visits[0].domain
    assert all(int(file[-7:-4]) == label for file, label in zip(domain.files, domain.labels, strict=True))
    return [f"{wall:.1f}", f"{cpu:.1f}", str(_peak_mb())]


def _stream(folder: Path, **options: Any) -> Stream:
    return arrange(choose_visits(open_catalog(str(folder), ClassIndex(1000, None), **options), "all", 5), 64)


def _peak_mb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10)


def _in_own_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _write_jpegs(folder: Path, names: list[str], side: int) -> None:
    """Noisy images of about 20 KB, as ImageNet-C's are; or empty files, for a `side` of 0."""
    saved = io.BytesIO()
    if side:
        rng = np.random.default_rng(0)
        smooth = np.asarray(Image.fromarray(rng.integers(40, 216, (16, 16, 3), np.uint8)).resize((side, side)))
        noisy = (smooth + rng.integers(-25, 25, smooth.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(saved, "JPEG", quality=85)
    for parent in {name.rpartition("/")[0] for name in names}:
        (folder / parent).mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_bytes(saved.getvalue())


PARTS = {part.__name__: part for part in (jpegs, generated, labels)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--images", type=int, default=6400)
    parser.add_argument("--rows", type=int, default=500_000)
    flags = parser.parse_args()
    if unknown := set(flags.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    for name in flags.parts or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            header, *rows = (f"| {' | '.join(row)} |" for row in PARTS[name](Path(folder), flags))
        print("", header, "|---" * (header.count("|") - 1) + "|", *rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()

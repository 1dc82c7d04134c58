"""The benchmark's parts that measure whole commands. Each yields the rows of a table, header first."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from probes import probe
from worker import Case

Rows = Iterator[list[str]]


def startup(flags: argparse.Namespace, base: Case) -> Rows:
    yield ["start to first prediction", "Adapter, s", "a whole run of 2 images, s"]
    source = _jpegs(base, 2)
    with tempfile.TemporaryDirectory() as cache:
        environment = {"JAX_COMPILATION_CACHE_DIR": cache}
        for name in ("cold", "with the compilation cache"):
            start = time.time()
            first = probe("first_prediction", base.folder, environment=environment) - start
            fields = [f"--config.model={base.folder}", f"--config.data.source={source}", "--config.batch_size=2"]
            yield [name, f"{first:.1f}", f"{_command('main', *fields, environment=environment)[0]:.1f}"]


def decoding(flags: argparse.Namespace, base: Case) -> Rows:
    yield ["threads", "224-pixel JPEGs a second"]
    for workers in sorted({1, 2, os.cpu_count() or 1}):
        yield [str(workers), f"{probe('decoding_rate', base.folder, _jpegs(base, 3000), workers):,.0f}"]


def memory(flags: argparse.Namespace, base: Case) -> Rows:
    yield ["the demo's model on JPEGs", "peak MB"]
    for batch_size, count in ((64, 1000), (64, 10_000), (640, 10_000)):
        fields = [f"--config.data.source={_jpegs(base, count)}", f"--config.batch_size={batch_size}"]
        uncached = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        yield [
            f"batch {batch_size}, {count:,} images",
            str(_command("main", "--config.model=demo", *fields, environment=uncached)[1]),
        ]


def sweeps(flags: argparse.Namespace, base: Case) -> Rows:
    """The single runs have a warm compilation cache, as all but the first of 20 would."""
    yield ["DP-Tent on the demo", "s", "peak MB"]
    _command("main", "--config.data.limit=64")
    singles = [_command("main", f"--config.epsilon={epsilon}") for epsilon in range(1, 1 + flags.repeats)]
    one = statistics.median(seconds for seconds, _ in singles)
    yield [f"one run (median of {len(singles)})", f"{one:.1f}", str(singles[0][1])]
    seconds, peak = _command("sweep", "--grid.epsilon=" + ",".join(map(str, range(1, 21))))
    yield ["a sweep of 20", f"{seconds:.1f} ({seconds / one / 20:.2f} of 20 runs)", str(peak)]


def _command(name: str, *fields: str, environment: dict[str, str] | None = None) -> tuple[float, int]:
    """Seconds, and peak memory in MB."""
    with tempfile.TemporaryDirectory() as workdir:
        command, start = [sys.executable, "-m", f"dptta_jax.{name}", "--config=tent", *fields], time.perf_counter()
        subprocess.run(
            [*command, f"--workdir={workdir}"], env=os.environ | (environment or {}), capture_output=True, check=True
        )
        timings = [json.loads(path.read_text())["timing"] for path in Path(workdir).rglob("results.json")]
        return time.perf_counter() - start, max(timing["peak_memory_mb"] for timing in timings)


def _jpegs(base: Case, count: int) -> str:
    """Noisy images of about 20 KB, as ImageNet-C's are."""
    folder = Path(base.folder) / f"jpegs-{count}"
    if not folder.exists():
        folder.mkdir()
        rng = np.random.default_rng(0)
        smooth = np.asarray(Image.fromarray(rng.integers(40, 216, (16, 16, 3), np.uint8)).resize((224, 224)))
        Image.fromarray((smooth + rng.integers(-25, 25, smooth.shape)).clip(0, 255).astype(np.uint8)).save(
            folder / "0.jpg", quality=85
        )
        for number in range(1, count):
            shutil.copyfile(folder / "0.jpg", folder / f"{number}.jpg")
    return str(folder)

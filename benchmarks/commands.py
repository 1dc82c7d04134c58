"""The benchmark's parts that measure whole commands. Each yields the rows of a table, header first."""

import argparse
import io
import json
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import processes
from PIL import Image
from steps import Rows, measure
from worker import Case


class Finished(NamedTuple):
    seconds: float
    peak_mb: int
    ms_per_step: float | None  # after the first steps, which compile


def files(flags: argparse.Namespace, base: Case) -> Rows:
    """The whole command counts the start, loading, hashing the data and writing the results."""
    count, step = flags.stream_batches * base.batch_size, measure(flags, [base])[0].median
    yield [f"DP-Tent on {count:,} JPEGs", "s", "images a second", "share of the step's rate"]
    yield ["the step alone", "", f"{1000 * base.batch_size / step:,.1f}", ""]
    with tempfile.TemporaryDirectory() as cache:
        for name in ("cold", "with the compilation cache"):
            run = _command("main", _fields(base, count), {"JAX_COMPILATION_CACHE_DIR": cache})
            share = step / 1000 * flags.stream_batches / run.seconds
            yield [
                f"from start to results.json, {name}",
                f"{run.seconds:.1f}",
                f"{count / run.seconds:,.1f}",
                f"{share:.0%}",
            ]
    if run.ms_per_step:
        yield [
            "that run's median step",
            "",
            f"{1000 * base.batch_size / run.ms_per_step:,.1f}",
            f"{step / run.ms_per_step:.0%}",
        ]


def startup(flags: argparse.Namespace, base: Case) -> Rows:
    yield ["start to first prediction", "Adapter, s", "a whole run of 2 images, s"]
    fields = _fields(base._replace(batch_size=base.batch_size if flags.tiny else 2), 2)

    def seconds(cache: str) -> tuple[float, float]:
        environment, start = {"JAX_COMPILATION_CACHE_DIR": cache}, time.time()
        first = processes.probe("first_prediction", base.folder, base.batch_size, environment=environment) - start
        return first, _command("main", fields, environment).seconds

    turns = []
    for _ in range(flags.repeats):
        with tempfile.TemporaryDirectory() as cache:
            turns.append([seconds(cache), seconds(cache)])
    for name, row in zip(("cold", "with the compilation cache"), np.moveaxis(turns, 0, -1), strict=True):
        yield [name, *(f"{np.median(times):.1f} ({times.min():.1f} to {times.max():.1f})" for times in row)]


def decoding(flags: argparse.Namespace, base: Case) -> Rows:
    yield ["threads", "224-pixel JPEGs a second"]
    source = _jpegs(base, 8 if flags.tiny else 3000)
    for workers in sorted({1, 2, os.cpu_count() or 1}):
        yield [str(workers), f"{processes.probe('decoding_rate', base.folder, source, workers):,.0f}"]


def memory(flags: argparse.Namespace, base: Case) -> Rows:
    yield ["the demo's model on JPEGs", "peak MB"]
    for batch_size, count in [(base.batch_size, 8)] if flags.tiny else [(64, 1000), (64, 10_000), (640, 10_000)]:
        fields = _fields(base._replace(batch_size=batch_size), count) | ({} if flags.tiny else {"model": "demo"})
        run = _command("main", fields, {"JAX_ENABLE_COMPILATION_CACHE": "false"})
        yield [f"batch {batch_size}, {count:,} images", str(run.peak_mb)]


def sweeps(flags: argparse.Namespace, base: Case) -> Rows:
    """The single runs have a warm compilation cache, as all but the first of a series would."""
    yield ["DP-Tent on the demo", "s", "peak MB"]
    fields, trials = (_fields(base, 8), 2) if flags.tiny else ({}, 20)
    _command("main", fields | {"data.limit": 64})
    singles = [_command("main", fields | {"epsilon": epsilon}) for epsilon in range(1, 1 + flags.repeats)]
    one = statistics.median(run.seconds for run in singles)
    yield [f"one run (median of {len(singles)})", f"{one:.1f}", str(singles[0].peak_mb)]
    run = _command("sweep", fields, grid=["--grid.epsilon=" + ",".join(map(str, range(1, 1 + trials)))])
    yield [
        f"a sweep of {trials}",
        f"{run.seconds:.1f} ({run.seconds / one / trials:.2f} of {trials} runs)",
        str(run.peak_mb),
    ]


def _fields(case: Case, count: int) -> dict[str, object]:
    steps = {"batch_size": case.batch_size, "dtype": case.dtype, "learning_rate": 1e-4, "clip_norm": 1.0}
    return {"model": case.folder, "data.source": _jpegs(case, count)} | steps


def _command(
    name: str, fields: dict[str, object], environment: dict[str, str] | None = None, grid: Sequence[str] = ()
) -> Finished:
    with tempfile.TemporaryDirectory() as workdir:
        words, start = [f"--config.{field}={value}" for field, value in fields.items()], time.perf_counter()
        processes.command(name, ["--config=tent", f"--workdir={workdir}", *words, *grid], environment)
        seconds = time.perf_counter() - start
        timings = [json.loads(path.read_text())["timing"] for path in Path(workdir).rglob("results.json")]
        return Finished(seconds, max(timing["peak_memory_mb"] for timing in timings), timings[0]["ms_per_step"])


def _jpegs(base: Case, count: int) -> str:
    """Noisy images of about 20 KB, as ImageNet-C's are."""
    folder = Path(base.folder) / f"jpegs-{count}"
    if not folder.exists():
        folder.mkdir()
        rng, jpeg = np.random.default_rng(0), io.BytesIO()
        smooth = np.asarray(Image.fromarray(rng.integers(40, 216, (16, 16, 3), np.uint8)).resize((224, 224)))
        noisy = (smooth + rng.integers(-25, 25, smooth.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(jpeg, "JPEG", quality=85)
        for number in range(count):  # a decoder ignores the number at the end, but no two files are then copies
            (folder / f"{number}.jpg").write_bytes(jpeg.getvalue() + b"%d" % number)
    return str(folder)

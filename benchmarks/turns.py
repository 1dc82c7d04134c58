"""Runs several sides in turns, so that a machine's drift falls on all alike."""

import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from worker import Case


@dataclasses.dataclass
class Measured:
    ms: list[float]
    kept: int
    compile_seconds: float
    peak_mb: float
    device_peak_mb: float | None
    update: np.ndarray

    @property
    def median(self) -> float:
        return statistics.median(self.ms)

    def __str__(self) -> str:
        style = ",.1f" if self.median < 1000 else ",.0f"
        return f"{self.median:{style}} ({min(self.ms):{style}} to {max(self.ms):{style}})"

    def distance_to(self, other: "Measured") -> float:
        return float(np.linalg.norm(self.update - other.update) / np.linalg.norm(self.update))


def in_turns(sides: list[tuple[str, str, Case]], repeats: int, warm_ups: int) -> list[Measured]:
    """Each side is a Python, a script and its case."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # the sides share one GPU
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    with contextlib.ExitStack() as stack:
        workers, ready = [], []
        for python, script, case in sides:
            command = [python, str(Path(__file__).parent / script), json.dumps(case._asdict())]
            workers.append(stack.enter_context(subprocess.Popen(command, **pipes)))
            ready.append(_ask(workers[-1], None))
        rounds = [[_ask(worker, "turn") for worker in workers] for _ in range(warm_ups + repeats)][warm_ups:]
        results, path = [], f"{sides[0][2].folder}/update.npz"
        for worker, first, steps in zip(workers, ready, zip(*rounds, strict=True), strict=True):
            memory = _ask(worker, path)
            with np.load(path) as tensors:
                update = np.concatenate([tensors[name].ravel() for name in sorted(tensors)])
            results.append(
                Measured([step["ms"] for step in steps], steps[-1]["kept"], **first, **memory, update=update)
            )
        return results


def _ask(worker: subprocess.Popen[str], request: str | None) -> dict[str, Any]:
    if request:
        print(request, file=worker.stdin, flush=True)
    if not (worker.stdout and (answer := worker.stdout.readline())):
        sys.exit("Error: a side failed; its output is above. The peer needs: pip install '.[peer]' (or --no_peer).")
    return json.loads(answer)

"""Runs several sides in turns, so that a machine's drift falls on all alike."""

import contextlib
import dataclasses
import statistics

import numpy as np
import processes
from worker import Case


@dataclasses.dataclass
class Measured:
    ms: list[float]
    kept: int
    compile_seconds: float
    peak_mb: float
    device_peak_mb: float | None
    update: np.ndarray
    forward_ms: list[float]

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
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(processes.worker(*side)) for side in sides]
        ready = [ask("ready") for ask in workers]
        rounds = [[ask("turn") for ask in workers] for _ in range(warm_ups + repeats)][warm_ups:]
        results, path = [], f"{sides[0][2].folder}/update.npz"
        requests = sides[0][2].with_forward * (warm_ups + repeats)
        forwards = [[ask("forward") for ask in workers] for _ in range(requests)][warm_ups:]
        for side, (ask, first) in enumerate(zip(workers, ready, strict=True)):
            memory, steps = ask(path), [each[side] for each in rounds]
            with np.load(path) as tensors:
                update = np.concatenate([[], *(tensors[name].ravel() for name in sorted(tensors))])
            forward = [each[side]["ms"] for each in forwards if each[side]]
            times = [step["ms"] for step in steps]
            results.append(Measured(times, steps[-1]["kept"], **first, **memory, update=update, forward_ms=forward))
        return results

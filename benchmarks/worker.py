"""How a side of the benchmark runs: in its own process, taking one turn each time that it is asked."""

import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# The work of a step does not depend on these. They are tiny so that both sides' updates can be compared, and so that
# the same images stay filtered from step to step.
LEARNING_RATE, NOISE_MULTIPLIER, CLIP_NORM = 1e-7, 1e-9, 1.0


class Case(NamedTuple):
    folder: str  # holds the model and images.npy
    method: str
    mode: str
    batch_size: int
    dtype: str
    microbatch: int | None = None
    noise: str = "independent"
    logit_scale: float = 1.0
    steps_a_turn: int = 1  # with several, the next batch travels while the device works, as in a real run
    with_forward: bool = False  # to time the forward pass too

    @property
    def is_vit(self) -> bool:
        return json.loads(Path(self.folder, "config.json").read_text())["architecture"].startswith("vit")

    def images(self) -> np.ndarray:
        return np.array(np.load(f"{self.folder}/images.npy", mmap_mode="r")[: self.batch_size])


class Side(NamedTuple):
    turn: Callable[[], int]  # returns when the device is done, with the count of images that its last step kept
    update: Callable[[], dict[str, np.ndarray]]  # the last Δ, by tensor
    device_peak_mb: Callable[[], float | None]
    compile_seconds: float = 0.0
    forward: Callable[[], int] | None = None  # a turn of predictions alone


def answer(side: Side, case: Case, request: str) -> dict[str, Any]:
    """`request` is `ready`, `turn`, `forward`, or the path at which to save Δ."""
    if request == "ready":
        return {"compile_seconds": side.compile_seconds}
    if request in ("turn", "forward"):
        if not (turn := side.turn if request == "turn" else side.forward):
            return {}
        start = time.perf_counter()
        kept = turn()
        return {"ms": 1000 * (time.perf_counter() - start) / case.steps_a_turn, "kept": kept}
    np.savez(request, **side.update())
    return {"peak_mb": peak_memory_mb(), "device_peak_mb": side.device_peak_mb()}


def serve(prepare: Callable[[Case], Side]) -> None:
    """Answers each line of standard input. It waits for the first, so that no two sides compile at once."""
    case, side = Case(**json.loads(sys.argv[1])), None
    for line in sys.stdin:
        side = side or prepare(case)
        print(json.dumps(answer(side, case, line.strip())), flush=True)


def peak_memory_mb() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    with open("/proc/self/status") as status:  # Linux's ru_maxrss would include the parent's
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 2**10

"""Small measurements that need JAX. Each runs in a process of its own, which then frees the accelerator."""

import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any


def write_workload(folder: str, architecture: str, size: int, model_args: dict[str, int], count: int) -> str:
    """Returns the backend's name."""
    import jax
    import numpy as np
    import workload

    workload.write_model(Path(folder), architecture, size, model_args)
    np.save(f"{folder}/images.npy", workload.images(count, size))
    return jax.default_backend()


def logit_scales(folder: str) -> dict[str, float]:
    import numpy as np
    import workload

    return workload.logit_scales(Path(folder), np.load(f"{folder}/images.npy"))


def matmul_rate(dtype: str, size: int) -> float:
    """GFLOP/s of all devices together, on large square matrices."""
    import jax
    import jax.numpy as jnp

    from dptta_jax.models.kernels import precision_for

    multiply = jax.jit(lambda x: jnp.matmul(x, x, precision=precision_for(dtype)))
    inputs = [jax.device_put(jax.random.normal(jax.random.key(0), (size, size), dtype), d) for d in jax.local_devices()]
    times = []
    for _ in range(16):
        start = time.perf_counter()
        jax.block_until_ready([multiply(x) for x in inputs])
        times.append(time.perf_counter() - start)
    return 2 * size**3 * len(inputs) / statistics.median(times[1:]) / 1e9


def first_prediction(folder: str, batch_size: int) -> float:
    """The time of day at which an `Adapter` has answered its first image."""
    import numpy as np

    import dptta_jax

    dptta_jax.Adapter(model=folder, learning_rate=0.01, clip_norm=1.0, batch_size=batch_size)(
        np.zeros((1, 224, 224, 3), np.uint8)
    )
    return time.time()


def call_times(fields: dict[str, Any], size: int, batches: int) -> dict[str, list[float]]:
    """An `Adapter`'s ms for each call, of one image and of a whole batch, over as many images each."""
    import jax
    import workload
    from worker import Case

    import dptta_jax
    from dptta_jax.health.sampling import EARLY_IMAGES

    case = Case(**fields)
    steps = {"learning_rate": 1e-4, "clip_norm": 1.0, "batch_size": case.batch_size}
    adapter = dptta_jax.Adapter(case.folder, case.method, dtype=case.dtype, image_size=size, **steps)
    images = workload.images(case.batch_size, size)
    for _ in range(0, EARLY_IMAGES, case.batch_size):  # `health` samples these more densely, which would slow one side
        adapter(images)

    def timed(calls: Any) -> list[float]:
        ends = [time.perf_counter()]
        for call in calls:
            adapter(call)
            ends.append(time.perf_counter())
        jax.block_until_ready(adapter.params)
        ends[-1] = time.perf_counter()  # the last call pays for any work that it left running
        return [1000 * (end - start) for start, end in itertools.pairwise(ends)]

    singles, wholes = zip(*[(timed(images[:, None]), timed([images])) for _ in range(1 + batches)], strict=True)
    return {"single": [*itertools.chain(*singles[1:])], "whole": [*itertools.chain(*wholes[1:])]}  # the first compile


def kernel_times(fields: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """For each kind of kernel in our step, its ms and its calls, a step and a device."""
    import jax
    import kernels
    import ours
    from worker import Case

    case = Case(**fields)
    side = ours.prepare(case)
    side.turn()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            side.turn()
        totals = kernels.totals(jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb")))))
    shares = case.steps_a_turn * jax.local_device_count()
    return {name: (ms / shares, calls / shares) for name, (ms, calls) in totals.items()}


def decoding_rate(model: str, images: str, workers: int) -> float:
    from dptta_jax.data.labels.classes import ClassIndex
    from dptta_jax.data.loader import load_batches
    from dptta_jax.data.order import arrange
    from dptta_jax.data.visits import choose_visits, open_catalog
    from dptta_jax.models.loading import load_layout

    stream = arrange(choose_visits(open_catalog(images, ClassIndex(1000, None)), "all", 5), 64)
    inputs, start = load_layout(model).inputs, time.perf_counter()
    count = sum(int(real.sum()) for _, real in load_batches(stream, inputs, workers=workers))
    return count / (time.perf_counter() - start)


if __name__ == "__main__":
    if sys.argv[1] not in ("first_prediction", "call_times"):  # an `Adapter` runs in its user's process, as it is
        from dptta_jax.cli.process import set_up_process

        set_up_process()
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))

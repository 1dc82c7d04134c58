"""Small measurements that need JAX. Each runs in a process of its own, which then frees the accelerator."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any


def probe(name: str, *arguments: Any, environment: dict[str, str] | None = None) -> Any:
    command = [sys.executable, __file__, name, json.dumps(arguments)]
    return json.loads(subprocess.check_output(command, env=os.environ | (environment or {})))


def write_workload(folder: str, architecture: str, count: int) -> str:
    """Returns the backend's name."""
    import jax
    import numpy as np
    import workload

    workload.write_model(Path(folder), architecture)
    np.save(f"{folder}/images.npy", workload.images(count))
    return jax.default_backend()


def logit_scales(folder: str, count: int) -> dict[str, float]:
    import workload

    return workload.logit_scales(Path(folder), workload.images(count))


def matmul_rate(dtype: str) -> float:
    """GFLOP/s of all devices together, on large square matrices."""
    import jax
    import jax.numpy as jnp

    from dptta_jax.models.layers import precision_for

    size = 2048 if jax.default_backend() == "cpu" else 8192
    multiply = jax.jit(lambda x: jnp.matmul(x, x, precision=precision_for(dtype)))
    inputs = [jax.device_put(jax.random.normal(jax.random.key(0), (size, size), dtype), d) for d in jax.local_devices()]
    times = []
    for _ in range(16):
        start = time.perf_counter()
        jax.block_until_ready([multiply(x) for x in inputs])
        times.append(time.perf_counter() - start)
    return 2 * size**3 * len(inputs) / statistics.median(times[1:]) / 1e9


def first_prediction(folder: str) -> float:
    """The time of day at which an `Adapter` has answered its first image."""
    import numpy as np

    import dptta_jax

    dptta_jax.Adapter(model=folder, learning_rate=0.01, clip_norm=1.0)(np.zeros((1, 224, 224, 3), np.uint8))
    return time.time()


def decoding_rate(model: str, images: str, workers: int) -> float:
    from dptta_jax.data.classes import ClassIndex
    from dptta_jax.data.loader import load_batches
    from dptta_jax.data.order import arrange
    from dptta_jax.data.sources import choose_visits, open_catalog
    from dptta_jax.models.loading import load_layout

    stream = arrange(choose_visits(open_catalog(images, ClassIndex(1000, None)), "all", 5), 64)
    inputs, start = load_layout(model).inputs, time.perf_counter()
    count = sum(int(real.sum()) for _, real in load_batches(stream, inputs, workers=workers))
    return count / (time.perf_counter() - start)


if __name__ == "__main__":
    from dptta_jax.cli.process import set_up_process

    set_up_process()
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))

"""What leaves the device for each image: a few numbers in one array, not the logits."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from dptta_jax.adapt.state import Info
from dptta_jax.devices.mesh import BY_IMAGE, DATA_AXIS, fetch
from dptta_jax.devices.programs import Batch, compile_sharded
from dptta_jax.methods.entropies import entropy

READ, CONFIDENCE, ENTROPY, TOP = 0, 1, 2, slice(3, 8)
BRIEF = slice(0, 4)  # up to the likeliest class
KEPT, CLIPPED, LOSS, GRADIENT_NORM = 8, 9, 10, 11


def summarise(info: Info, batch: Batch) -> jax.Array:
    """[images, 8]: whether the image was read, the confidence, the entropy, and the five likeliest classes."""
    count = min(5, info.logits.shape[-1])
    top = jnp.pad(jax.lax.top_k(info.logits, count)[1], [(0, 0), (0, 5 - count)], mode="edge")
    scalars = [batch.real, jax.nn.softmax(info.logits).max(-1), entropy(info.logits)]
    return jnp.concatenate([jnp.stack(scalars, axis=-1), top], axis=-1, dtype=jnp.float32)


def summarise_with_diagnostics(info: Info, batch: Batch) -> jax.Array:
    more = jnp.stack([info.kept, info.clipped, info.loss, info.gradient_norm], axis=-1, dtype=jnp.float32)
    return jnp.concatenate([summarise(info, batch), more], axis=-1)


@functools.cache
def compile_summary(mesh: Mesh, diagnostics: bool) -> Callable[[Info, jax.Array], jax.Array]:
    """`summary(info, weight)`, as a cohort of one trial gives it."""
    report = summarise_with_diagnostics if diagnostics else summarise
    return compile_sharded(
        lambda info, weight: report(info, Batch(None, weight))[None], mesh, BY_IMAGE, PartitionSpec(None, DATA_AXIS)
    )


class Outputs:
    """The predictions since the last checkpoint. They stay on the devices until they are fetched."""

    def __init__(self, cohort_sizes: Sequence[int], batch_size: int, steps: int) -> None:
        self._sizes, self._batch_size, self.steps = cohort_sizes, batch_size, steps
        self._on_device: list[list[jax.Array]] = [[] for _ in cohort_sizes]
        self._on_host: list[list[np.ndarray]] = [[] for _ in cohort_sizes]
        self._in_flight: jax.Array | None = None

    def add(self, cohort: int, summary: jax.Array) -> None:
        """Waits for the step before this one, of whichever cohort, so that the devices have just one more to work on.

        With more, batches pile up in memory, and at 32 XLA's CPU runtime can deadlock in a sum across devices.
        """
        self._on_device[cohort].append(summary)
        jax.block_until_ready(self._in_flight)
        self._in_flight, self.steps = summary, self.steps + (cohort == len(self._sizes) - 1)

    def fetch(self, keep: int = 1) -> None:
        """Moves all but the newest `keep` steps to the host."""
        for size, queue, fetched in zip(self._sizes, self._on_device, self._on_host, strict=True):
            count = max(0, len(queue) - keep)
            fetched += [summary[:size, : self._batch_size] for summary in fetch(queue[:count])]
            del queue[:count]

    def take(self) -> list[np.ndarray]:
        """An array [steps, batch, ...] for each trial; or none, if there has been no prediction."""
        self.fetch(keep=0)
        rows = [row for fetched in self._on_host if fetched for row in np.stack(fetched, axis=1)]
        self._on_host = [[] for _ in self._sizes]
        return rows

"""Decodes a stream's batches on several threads, a little ahead of their use."""

import collections
import os
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from dptta_jax.data.catalog import Domain
from dptta_jax.data.images.preprocess import preprocess
from dptta_jax.data.order import PADDING, Stream
from dptta_jax.errors import BadImage
from dptta_jax.inputs import InputSpec

_IMAGES_AHEAD = 128


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def read_image(domain: Domain, index: int, inputs: InputSpec, how: str) -> np.ndarray | str:
    """The model's input, or what is wrong with the picture. Any other fault is raised, a disk's as `SourceLost`."""
    try:
        with domain.opened(index) as image:
            return preprocess(image, inputs, how, domain.white_level)
    except BadImage as error:
        return str(error)


def load_batches(
    stream: Stream,
    inputs: InputSpec,
    how: str = "model",
    *,
    start: int = 0,
    needed: np.ndarray | None = None,
    workers: int | None = None,
) -> Generator[tuple[np.ndarray, np.ndarray], None, None]:
    """Yields uint8 images and which are real, from step `start`. Only the slots that are `needed` are decoded.

    Raises:
        SourceLost: in place of the first batch that the storage fails to give whole.
    """
    batch_size, workers = stream.visit.shape[1], workers or min(core_count(), 32)
    slots = np.arange(batch_size) if needed is None else np.flatnonzero(needed[:batch_size])
    shares = [share.tolist() for share in np.array_split(slots, workers) if len(share)]

    def fill(step: int, share: list[int], images: np.ndarray, real: np.ndarray) -> None:
        visits, items = stream.visit[step].tolist(), stream.item[step].tolist()
        for slot in share:
            if visits[slot] != PADDING:
                pixels = read_image(stream.visits[visits[slot]].domain, items[slot], inputs, how)
                if not isinstance(pixels, str):
                    images[slot], real[slot] = pixels, True

    pool = ThreadPoolExecutor(workers, thread_name_prefix="decode")
    queue: collections.deque[tuple[list[Future[None]], np.ndarray, np.ndarray]] = collections.deque()
    ahead = max(1, _IMAGES_AHEAD // batch_size)
    try:
        for step in range(start, stream.steps + ahead):
            if step < stream.steps:
                images, real = np.zeros((batch_size, *inputs.shape), np.uint8), np.zeros(batch_size, bool)
                queue.append(([pool.submit(fill, step, share, images, real) for share in shares], images, real))
            if step >= start + ahead:
                tasks, images, real = queue.popleft()
                for task in tasks:
                    task.result()
                yield images, real
    finally:
        pool.shutdown(cancel_futures=True)

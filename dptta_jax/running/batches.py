"""A trial's batches on the devices. Each host decodes its own devices' images, and only when they are asked for."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Sequence

import numpy as np
from jax.sharding import Mesh

from dptta_jax.data.copies import copy_counts
from dptta_jax.data.loader import load_batches
from dptta_jax.data.order import PADDING
from dptta_jax.devices.mesh import DATA_AXIS, local_slots, round_up
from dptta_jax.devices.programs import Batch, put_batch
from dptta_jax.engine.state import Arrivals
from dptta_jax.running.trial import Trial


def read_batches(trial: Trial, steps: Sequence[int], mesh: Mesh, weigh_copies: bool) -> Generator[Arrivals, None, None]:
    """These batches of the stream, in this order.

    Each of k copies of a picture weighs 1/k. Replacing one image then changes the weighted terms of all slots by 2C
    in all, as it does without copies, and so does replacing the picture in all its copies.
    """
    stream, rows = trial.stream, np.asarray(steps, int)
    chosen = dataclasses.replace(stream, visit=stream.visit[rows], item=stream.item[rows], starts=(0,))
    needed = local_slots(mesh, round_up(trial.config.batch_size, mesh, DATA_AXIS))
    load = functools.partial(load_batches, chosen, trial.model.layout.inputs, trial.config.data.preprocess)

    with contextlib.ExitStack() as stack:
        loaders: dict[
            int, Generator[tuple[np.ndarray, np.ndarray], None, None]
        ] = {}  # by the batch that each gives next

        @functools.lru_cache(maxsize=1)
        def batch(number: int) -> Batch:
            if number not in loaders:
                stack.close()
                loaders.clear()
                loaders[number] = stack.enter_context(contextlib.closing(load(start=number, needed=needed)))
            loaders[number + 1] = loaders.pop(number)
            images, real = next(loaders[number + 1])
            return put_batch(images, real / (copy_counts(stream)[rows[number]] if weigh_copies else 1), mesh)

        for number, step in enumerate(rows.tolist()):
            yield Arrivals(int((stream.visit[step] != PADDING).sum()), functools.partial(batch, number), step)

"""Stops a job in this process with a real signal, at a chosen step."""

import contextlib
import os
import signal

import pytest

from dptta_jax.running import one_pass, phased
from dptta_jax.running.stopping import Stopped


@contextlib.contextmanager
def signalled_at(step, number=signal.SIGTERM):
    read_batches, steps = phased.read_batches, iter(range(1, 1000))

    def read_and_signal(*given, **options):
        with contextlib.closing(read_batches(*given, **options)) as batches:
            for arrivals in batches:
                if next(steps) == step:
                    os.kill(os.getpid(), number)
                yield arrivals

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        for driver in (one_pass, phased):
            patch.setattr(driver, "read_batches", read_and_signal)
        yield

"""Stops a job in this process with a real signal, at a chosen step."""

import contextlib
import os
import signal

import pytest

from dptta_jax.running import loop
from dptta_jax.running.stopping import Stopped


@contextlib.contextmanager
def signalled_at(step, number=signal.SIGTERM):
    put_batch, steps = loop.put_batch, iter(range(1, 1000))

    def put_and_signal(*given):
        if next(steps) == step:
            os.kill(os.getpid(), number)
        return put_batch(*given)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(loop, "put_batch", put_and_signal)
        yield

"""Feeds a step from calls of any size: it answers at once, and updates each time a batch has filled."""

import jax
import numpy as np
from jax.sharding import Mesh

from dptta_jax.adapt.mesh import BY_IMAGE, place
from dptta_jax.adapt.network import Network
from dptta_jax.adapt.runner import Runner, compile_predict, put_batch
from dptta_jax.adapt.state import Batching, Hyper, Step
from dptta_jax.trees import PyTree

_MOST_PREDICTED_AT_ONCE = 8  # on a device; a call for one image pays for them all


class Online:
    """It compiles two programs, each for one shape: the step, and a prediction. Not thread-safe."""

    def __init__(
        self,
        network: Network,
        step: Step,
        batching: Batching,
        mesh: Mesh,
        params: PyTree,
        hyper: Hyper,
        key: np.ndarray,
    ) -> None:
        self.runner = Runner(step, mesh, report=lambda info, _: info.logits)
        self._params, self._batch_size = params, batching.batch_size
        self._predict = compile_predict(network, mesh)
        self._chunk = mesh.size * min(batching.microbatch, _MOST_PREDICTED_AT_ONCE)
        self._hypers = self.runner.put_hypers([hyper])
        self.state = self.runner.init(key[None])
        self.pending: list[np.ndarray] = []

    def submit(self, images: np.ndarray) -> np.ndarray:
        answers = []
        while len(images):
            waiting = len(self.pending)
            some, images = np.split(images, [self._batch_size - waiting])
            if waiting + len(some) == self._batch_size:
                answers.append(np.asarray(self._step([*self.pending, *some]))[0, waiting : self._batch_size])
            else:
                answers.append(self.predict(some))
                self.pending += list(some.copy())  # a view would keep the whole call's images alive
        return np.concatenate(answers)

    def predict(self, images: np.ndarray) -> np.ndarray:
        answers = []
        for start in range(0, len(images), self._chunk):
            chunk = place(_padded(images[start : start + self._chunk], self._chunk), self.runner.mesh, BY_IMAGE)
            answers.append(self._predict(self._params, self.state.learner.theta, chunk))
        return np.concatenate(answers)[: len(images)]

    def flush(self) -> None:
        if self.pending:
            self._step(self.pending)

    def reset(self) -> None:
        self.pending = []
        self.state = self.runner.reset(self.state, self.runner.put(np.array([True])))

    def _step(self, images: list[np.ndarray]) -> jax.Array:
        real = np.arange(self._batch_size) < len(images)
        batch = put_batch(_padded(np.stack(images), self._batch_size), real, self.runner.mesh)
        self.pending = []  # first: if the step is interrupted, its images must not be used again
        self.state, logits = self.runner.step(self.state, self._params, self._hypers, batch)
        return logits


def _padded(images: np.ndarray, length: int) -> np.ndarray:
    return np.pad(images, [(0, length - len(images))] + [(0, 0)] * (images.ndim - 1))

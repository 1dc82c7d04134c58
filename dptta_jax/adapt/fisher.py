"""The Fisher information that EATA's penalty is weighted by."""

from collections.abc import Iterable

import jax
import numpy as np
from jax.sharding import Mesh

from dptta_jax.adapt.network import Network
from dptta_jax.adapt.open_step import open_step
from dptta_jax.adapt.runner import Runner, put_batch
from dptta_jax.adapt.state import Batching, Hyper
from dptta_jax.errors import UserError
from dptta_jax.methods.eata import Anchor
from dptta_jax.methods.records import Method, Objective
from dptta_jax.trees import PyTree


def fisher_anchor(
    network: Network, params: PyTree, batches: Iterable[tuple[np.ndarray, np.ndarray]], batching: Batching, mesh: Mesh
) -> Anchor:
    """The mean, over public batches, of the squared gradient of the cross-entropy against the model's own argmax."""

    def own_cross_entropy(logits: jax.Array) -> jax.Array:
        return -jax.nn.log_softmax(logits)[logits.argmax()]

    # That gradient is the `plain` update, and a learning rate of zero holds the model still.
    runner = Runner(open_step(network, Method(Objective(own_cross_entropy)), batching, "plain"), mesh)
    state, hypers = runner.init(np.zeros((1, 2), np.uint32)), runner.put_hypers([Hyper(0, 0, 0, 0)])
    total, count = np.zeros_like(network.source), 0
    for images, real in batches:
        if not real.any():
            continue
        state, _ = runner.step(state, params, hypers, put_batch(images, real, mesh))
        total, count = total + runner.get(state.learner.last_update)[0] ** 2, count + 1
    if not total.any():
        raise UserError("None of the images of method.fisher_data could be used. Give readable, clean images.")
    return Anchor(network.tensors(network.source), network.tensors(total / count))

"""An `Adapter`'s model, method and state on the devices, once the shape of its images is known."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from dptta_jax.adapt.fisher import fisher_anchor
from dptta_jax.adapt.mesh import REPLICATED, mesh_for, place
from dptta_jax.adapt.modes import build_step
from dptta_jax.adapt.online import Online
from dptta_jax.adapt.private_step import PrivateState
from dptta_jax.data.loader import load_batches
from dptta_jax.errors import UserError
from dptta_jax.experiment.recipe import Recipe
from dptta_jax.experiment.task import FISHER_IMAGES, batching_for, build_method, check_loss, fisher_stream
from dptta_jax.methods.eata import Anchor
from dptta_jax.methods.records import Method
from dptta_jax.serving.subjects import Checkpoint, OwnModel
from dptta_jax.trees import PyTree, map_named, named_leaves


class Session:
    def __init__(
        self,
        subject: Checkpoint | OwnModel,
        recipe: Recipe,
        method: Method | None,
        example: jax.ShapeDtypeStruct,
        public_images: Any = None,
        saved: dict[str, np.ndarray] | None = None,
        epoch: int = 0,
    ) -> None:
        """`saved` is an earlier session's `arrays()`. The noise always starts afresh."""
        settings, self.example, self.num_classes = recipe.settings, example, subject.num_classes(example)
        method = method or build_method(recipe, self.num_classes)
        check_loss(method, self.num_classes)
        self.network, self._fisher = subject.network(method), (saved or {}).get("fisher")
        batching = batching_for(settings, example.shape)
        mesh = mesh_for([1], batching.batch_size, jax.local_devices()[: batching.batch_size])
        params = place(subject.params, mesh, REPLICATED)
        if settings["method.fisher_data"]:
            if self._fisher is None:
                batches = _public_batches(subject, recipe, public_images)
                fisher = fisher_anchor(self.network, params, batches, batching, mesh).fisher
                self._fisher = np.concatenate([np.ravel(tensor) for tensor in fisher.values()])
            anchor = Anchor(*map(self.network.tensors, (self.network.source, self._fisher)))
            method = build_method(recipe, self.num_classes, anchor)
        step = build_step(self.network, method, settings["mode"], batching, settings["noise"])
        self.online = Online(self.network, step, batching, mesh, params, recipe.hyper, recipe.noise_key(epoch))
        if saved:
            state = map_named(lambda name, _: saved[name], self._lasting_state())
            self.online.state = self.online.state._replace(**self.online.runner.put(state))

    def adapted(self) -> dict[str, np.ndarray]:
        return self.network.tensors(self.online.runner.get(self.online.state.learner.theta)[0])

    def arrays(self) -> dict[str, np.ndarray]:
        state = named_leaves(self.online.runner.get(self._lasting_state()))
        return state if self._fisher is None else state | {"fisher": self._fisher}

    def _lasting_state(self) -> dict[str, PyTree]:
        state = self.online.state
        return {"learner": state.learner} if isinstance(state, PrivateState) else state._asdict()


def _public_batches(
    subject: Checkpoint | OwnModel, recipe: Recipe, images: Any
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    if images is not None:
        prepared, size = subject.prepare(images)[:FISHER_IMAGES], recipe.settings["batch_size"]
        for start in range(0, len(prepared), size):
            slots = np.arange(start, start + size)
            yield prepared[np.minimum(slots, len(prepared) - 1)], slots < len(prepared)
    elif isinstance(subject, Checkpoint):
        model = subject.task.model
        yield from load_batches(fisher_stream(recipe.settings, model), model.layout.inputs, subject.preprocessing)
    else:
        raise UserError("With your own predict, give fisher_data as an array of public images, not as a name.")

"""An `Adapter`'s model, method and state on the devices, once the shape of its images is known."""

import math
from typing import Any

import jax
import numpy as np

from dptta_jax import build
from dptta_jax.adapt.adaptation import Prepared
from dptta_jax.adapt.guard import rollbacks_of
from dptta_jax.adapt.private_step import PrivateState
from dptta_jax.calibration.dry_run import on_stand_in
from dptta_jax.calibration.public import Batches, in_batches
from dptta_jax.classifier import Classifier
from dptta_jax.config.method import method_for
from dptta_jax.config.recipe import Recipe
from dptta_jax.config.schema import Config
from dptta_jax.devices.mesh import REPLICATED, mesh_for, place
from dptta_jax.errors import UserError
from dptta_jax.health import assessment as health
from dptta_jax.methods.records import Method
from dptta_jax.serving.desk import Books, Desk
from dptta_jax.serving.ledger import Ledger
from dptta_jax.serving.online import Online, Position
from dptta_jax.serving.saved import Saved, filled
from dptta_jax.storage.migrations import with_named_fisher
from dptta_jax.trees import PyTree, named_leaves

_MOST_STEPS_PILED = 1_000_000


class Session:
    def __init__(
        self,
        classifier: Classifier,
        recipe: Recipe,
        own: Method | None,
        public_images: np.ndarray | None,
        ledger: Ledger,
        saved: Saved | None,
        epoch: int,
    ) -> None:
        """The noise always starts afresh, also from `saved`."""
        config, self.classifier, self._recipe = recipe.config, classifier, recipe
        mesh = mesh_for([1], config.batch_size, jax.local_devices()[: config.batch_size])
        params = place(classifier.params, mesh, REPLICATED)
        if saved is None:
            _check_can_make_up(classifier, recipe)
            build.check(classifier, config, own)
        public = (
            _prepared(classifier, config, own, saved) if saved else public_batches(classifier, config, public_images)
        )
        online = Online(
            build.build(classifier, config, mesh, params, own=own, public=public), mesh, params, recipe.hyper
        )
        books, self._noise_before, self._steps_before = Books(online.start(recipe.noise_key(epoch))), 0.0, 0
        if saved:
            state = books.at.state._replace(**online.put(filled(_lasting(books.at), saved.arrays)))
            counts = saved.about["counts"]
            books = Books(books.at._replace(state=state, steps=counts["steps"]), counts["images"], counts["repeats"])
            self._noise_before, self._steps_before = saved.about["piled_up_noise"], int(state.learner.steps)

        def rekeyed(at: Position) -> Position:
            if not isinstance(at.state, PrivateState) or config.noise_seed is not None:
                return at
            # The buffers stay: they are of steps that were taken, and correlated noise goes on cancelling them.
            noise = at.state.noise._replace(key=online.put(recipe.noise_key()))
            return at._replace(state=at.state._replace(noise=noise))

        self.online, self.desk = online, Desk(online, books, ledger, config.max_appearances, rekeyed)

    def reset(self) -> None:
        dropped = self.desk.without_pending
        self.desk.change(lambda books: dropped(books)._replace(at=self.online.reset(books.at), sample=()))
        self._noise_before, self._steps_before = 0.0, 0

    def arrays(self, books: Books) -> dict[str, np.ndarray]:
        """All that may be saved."""
        return named_leaves(jax.device_get(_lasting(books.at) | {"prepared": self.online.adaptation.prepared}))

    def health(self, books: Books) -> dict[str, Any]:
        finite = all(np.isfinite(tensor).all() for tensor in self.online.tensors(books.at).values())
        predicted, by_source, confidence = np.reshape(books.sample, (-1, 3)).T
        sample = health.Sample(predicted.astype(int), by_source.astype(int), confidence)
        return health.assess(sample, self.piled_up_noise(books), finite, rollbacks_of(books.at.state.learner.watch))

    def piled_up_noise(self, books: Books) -> float:
        """That of earlier noise epochs is independent of this one's, and fades with the pull."""
        config, objective = self._recipe.config, self.online.adaptation.objective
        steps = min(max(0, int(books.at.state.learner.steps) - self._steps_before), _MOST_STEPS_PILED)
        own = health.piled_up_noise(objective, self._recipe.hyper, config.batch_size, config.noise, steps, None)
        return math.hypot(own, self._noise_before * (1 - objective.pull) ** steps)


def _check_can_make_up(classifier: Classifier, recipe: Recipe) -> None:
    config = recipe.config
    if (
        config.method.name == "auto"
        and config.mode != "source"
        and not config.public_data
        and classifier.image.dtype != np.uint8
    ):
        raise UserError("auto makes up uint8 pixels to measure the model by, and yours differ. Give public_data.")


def _lasting(at: Position) -> dict[str, PyTree]:
    return {"learner": at.state.learner} if isinstance(at.state, PrivateState) else at.state._asdict()


def public_batches(classifier: Classifier, config: Config, images: np.ndarray | None) -> Batches | None:
    if not config.public_data:
        return None
    if images is not None:
        return in_batches(images[: build.PUBLIC_IMAGES], config.batch_size)
    if classifier.model is None:
        raise UserError("With your own predict, give public_data (or fisher_data) as an array of images, not a name.")
    stream = build.public_stream(config.public_data, classifier.model, config.batch_size, config.data)
    return build.batches_of(stream, classifier.model, config.data)


def _prepared(classifier: Classifier, config: Config, own: Method | None, saved: Saved) -> Prepared | None:
    """As it was saved, so that the public images are not needed again."""
    objective = method_for(config, classifier.num_classes, own).objective
    if config.mode == "source" or not objective.reads_public_data:
        return None
    network = classifier.network(objective)
    like = on_stand_in(network, objective, classifier.params, classifier.image).prepared
    return filled({"prepared": like}, with_named_fisher(saved.arrays, network))["prepared"]

"""Recipe → compiled programs: the only assembly, for runs, the `Adapter` and the audit alike."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh

from dptta_jax.adapt.adaptation import Prepared
from dptta_jax.adapt.modes import Built, step_for
from dptta_jax.adapt.state import Batching
from dptta_jax.calibration.public import Batches, first_images, joined, prepare, public_view, synthetic_images
from dptta_jax.classifier import Classifier, class_index
from dptta_jax.config.recipe import ResolvedRecipe
from dptta_jax.config.schema import Config, DataConfig
from dptta_jax.data.loader import load_batches
from dptta_jax.data.order import Stream, arrange
from dptta_jax.data.visits import choose_visits, open_catalog
from dptta_jax.devices.mesh import REPLICATED, mesh_for, place
from dptta_jax.devices.microbatch import default_microbatch
from dptta_jax.devices.programs import put_batch
from dptta_jax.engine.engine import Engine
from dptta_jax.engine.forward import Forward
from dptta_jax.engine.gradient import GradientPrograms
from dptta_jax.engine.queries import Queries
from dptta_jax.engine.state import Arrivals
from dptta_jax.errors import UserError, first_line
from dptta_jax.methods.phases import Phase, Query, Recipe
from dptta_jax.methods.records import Method
from dptta_jax.models.model import Model
from dptta_jax.trees import PyTree

PUBLIC_IMAGES, FOR_QUERIES = 2000, 64  # at most
STEP_FIELDS = {"mode", "noise", "batch_size", "microbatch", "backward_tokens"}  # all that `build_step` reads


def batching_of(classifier: Classifier, config: Config) -> Batching:
    microbatch = config.microbatch or default_microbatch(classifier.image.shape, jax.default_backend())
    return Batching(config.batch_size, microbatch)


def build_step(
    classifier: Classifier,
    config: Config,
    method: Method,
    mesh: Mesh,
    params: PyTree,
    *,
    public: Batches | Prepared | None = None,
    steps: int | None = None,
) -> Built:
    """Fits a gradient method to the classifier, and runs its `prepare`.

    Args:
        params: the classifier's, on `mesh`.
        public: the public images, or what was made of them before. None: synthetic ones, if the method reads any.
        steps: the longest noise epoch, if it is known.
    """
    objective, image, batching = method.objective, classifier.image, batching_of(classifier, config)
    network = classifier.network(objective)
    if not isinstance(public, Prepared):
        view = public_view(network, params, image, public, batching.microbatch, mesh)
        public = prepare(objective, view, network, params, image)
    if config.backward_tokens:
        network = classifier.with_backward_tokens(config.backward_tokens).network(objective)
    adaptation = joined(network, objective, public, params, image)
    step = step_for(adaptation, method.selection, config.mode, batching, config.noise, steps)
    return Built(step, adaptation, batching)


def build_queries(classifier: Classifier, config: Config, mesh: Mesh, params: PyTree) -> Queries:
    return Queries(Forward(classifier, mesh, params, batching_of(classifier, config).microbatch, config.batch_size))


def build_engine(
    recipe: ResolvedRecipe,
    queries: Queries,
    gradient: GradientPrograms | None,
    public: Batches | None,
    folder: int | None = None,
) -> Engine:
    """`folder` is the count of its batches; None online."""
    return Engine(
        recipe, recipe.hyper, queries, gradient, images_for_queries(queries.forward.classifier, public), folder
    )


def images_for_queries(classifier: Classifier, public: Batches | None) -> Callable[[], np.ndarray]:
    image = classifier.image
    return functools.cache(
        lambda: first_images(public, FOR_QUERIES) if public else synthetic_images(image, FOR_QUERIES)
    )


def check_queries(classifier: Classifier, recipe: ResolvedRecipe) -> None:
    """Takes a user's own queries through a round of synthetic images, so that a fault shows before the stream."""
    phases = [Phase(phase.work, name=phase.name) for phase in recipe.phases if isinstance(phase.work, Query)]
    if not phases:
        return
    mesh, config = mesh_for([1], 1, jax.local_devices()[:1]), recipe.config.updated({"batch_size": 2})
    queries = build_queries(classifier, config, mesh, place(classifier.params, mesh, REPLICATED))
    engine = Engine(Recipe(phases), recipe.hyper, queries, None, images_for_queries(classifier, None), 1)
    arrivals = Arrivals(2, lambda: put_batch(synthetic_images(classifier.image, 2), np.ones(2), mesh), 0)
    try:
        state = engine.start(np.zeros(8, np.uint32))
        while engine.round_of(state):
            state = engine.close_batch(engine.gather(state, arrivals, answer=False)[0])
    except UserError:
        raise
    except Exception as error:  # it is the user's own code
        raise UserError(f"A query of {config.method.name} fails on synthetic images: {first_line(error)}") from error


def public_stream(source: str, model: Model, batch_size: int, data: DataConfig) -> Stream:
    """Its shuffle does not follow `seed`, so that all seeds share what is prepared, and one compiled step."""
    try:
        reading = data.model_dump(include={"tfds_dir", "white_level"})
        catalog = open_catalog(source, class_index(model), labels="none", **reading)
        visits = choose_visits(catalog, "clean" if catalog.has_severities else "all", 1)
    except UserError as error:
        raise UserError(f"public_data needs clean images. {error}") from None
    return arrange(visits, batch_size, shuffle=data.shuffle, limit=PUBLIC_IMAGES)


def batches_of(stream: Stream, model: Model, data: DataConfig) -> Batches:
    return lambda: load_batches(stream, model.layout.inputs, data.preprocess)

"""(classifier, config, public images) → step: the only assembly, for runs, the `Adapter` and the audit alike."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from dptta_jax.adapt.adaptation import Adaptation, Prepared
from dptta_jax.adapt.modes import step_for
from dptta_jax.adapt.state import Batching, Step
from dptta_jax.calibration.dry_run import check_objective
from dptta_jax.calibration.gradient_norms import GradientNorms, gradient_norms
from dptta_jax.calibration.public import Batches, joined, prepare, public_view
from dptta_jax.classifier import Classifier, class_index
from dptta_jax.config.method import method_for
from dptta_jax.config.options import Role
from dptta_jax.config.recipe import Survey
from dptta_jax.config.schema import Config, DataConfig, MethodConfig
from dptta_jax.data.loader import load_batches
from dptta_jax.data.order import Stream, arrange
from dptta_jax.data.visits import choose_visits, open_catalog
from dptta_jax.devices.microbatch import default_microbatch
from dptta_jax.errors import UserError
from dptta_jax.methods.equaliser import suits
from dptta_jax.methods.records import Method
from dptta_jax.methods.registry import METHODS
from dptta_jax.models.model import Model
from dptta_jax.trees import PyTree, named_leaves

PUBLIC_IMAGES = 2000  # at most


class Built(NamedTuple):
    step: Step
    adaptation: Adaptation
    batching: Batching


def step_config(config: Config) -> Config:
    """All that `build` reads. Trials that are equal in this can share a compiled step."""
    shared = config.without(Role.PER_TRIAL).model_copy(update={"data": DataConfig()})
    return shared.model_copy(update={"method": MethodConfig()}) if config.mode == "source" else shared


def build(
    classifier: Classifier,
    config: Config,
    mesh: Mesh,
    params: PyTree,
    *,
    own: Method | None = None,
    public: Batches | Prepared | None = None,
    steps: int | None = None,
) -> Built:
    """Fits the method to the classifier, and runs its `prepare`.

    Args:
        params: the classifier's, on `mesh`.
        own: stands in place of the method that `config` names.
        public: the public images, or what was made of them before. None: synthetic ones, if the method reads any.
        steps: the longest noise epoch, if it is known.
    """
    config = step_config(config)
    method = method_for(config, classifier.num_classes, None if config.mode == "source" else own)
    network, image = classifier.network(method.objective), classifier.image
    batching = Batching(config.batch_size, config.microbatch or default_microbatch(image.shape, jax.default_backend()))
    if not isinstance(public, Prepared):
        view = public_view(network, params, image, public, batching.microbatch, mesh)
        public = prepare(method.objective, view, network, params)
    network = classifier.with_backward_tokens(config.backward_tokens).network(method.objective)
    adaptation = joined(network, method.objective, public, params, image)
    return Built(
        step_for(adaptation, method.selection, config.mode, batching, config.noise, steps), adaptation, batching
    )


def check(classifier: Classifier, config: Config, own: Method | None = None) -> None:
    """Finds what `build` or the step would fail on, or silently learn nothing from."""
    objective = method_for(config, classifier.num_classes, own).objective
    network = classifier.with_backward_tokens(config.backward_tokens).network(objective)
    if config.mode != "source" and (own or config.method.name not in METHODS):
        check_objective(network, objective, classifier.params, classifier.image)


def survey(classifier: Classifier, public: Callable[[Config], Batches | None], own: Method | None = None) -> Survey:
    """`public(config)` gives the images that its `public_data` names."""

    @functools.cache
    def measured(config: Config, images: Batches | None) -> GradientNorms:
        check(classifier, config, own)
        objective = method_for(config, classifier.num_classes, own).objective
        return gradient_norms(classifier.network(objective), objective, classifier.params, classifier.image, images)

    def gauge_of(config: Config) -> GradientNorms:
        # It is the same in every mode, and for any noise and batch size.
        return measured(Config(method=config.method, adapts=config.adapts), public(config))

    model = classifier.model
    is_imagenet = model is not None and model.num_classes == 1000 and classifier.image.shape[2] == 3
    has_wide_stem = model is not None and suits(named_leaves(model.params)[model.stem].shape, classifier.image.shape)
    return Survey(gauge_of, has_wide_stem, is_imagenet)


def public_stream(source: str, model: Model, batch_size: int, data: DataConfig) -> Stream:
    """Its shuffle does not follow `seed`, so that all seeds share what is prepared, and one compiled step."""
    try:
        reading = data.model_dump(include={"tfds_dir", "white_level"})
        catalog = open_catalog(source, class_index(model), labels="none", **reading)
        visits = choose_visits(catalog, "clean" if catalog.has_severities else "all", 1)
    except UserError as error:
        raise UserError(f"public_data (or method.fisher_data) needs clean images. {error}") from None
    return arrange(visits, batch_size, shuffle=data.shuffle, limit=PUBLIC_IMAGES)


def batches_of(stream: Stream, model: Model, data: DataConfig) -> Batches:
    return lambda: load_batches(stream, model.layout.inputs, data.preprocess)

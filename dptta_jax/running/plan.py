"""Turns configs into trials that are ready to run. Every mistake in them is found here, before any long work."""

import dataclasses
import functools
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from dptta_jax import build
from dptta_jax.calibration.public import Batches
from dptta_jax.classifier import Classifier, class_index
from dptta_jax.config.options import Role
from dptta_jax.config.resolve import Setup, Stored, resolve
from dptta_jax.config.schema import Config, DataConfig
from dptta_jax.config.unread import unread_fields
from dptta_jax.data import identity
from dptta_jax.data.catalog import Catalog
from dptta_jax.data.copies import copies_note
from dptta_jax.data.labels.classes import NO_LABEL
from dptta_jax.data.order import Stream, arrange
from dptta_jax.data.sources.demo import is_demo
from dptta_jax.data.visits import Visit, check_exists, choose_visits, open_catalog, with_clean_domain
from dptta_jax.errors import UserError, listed
from dptta_jax.methods.registry import METHODS, canonical
from dptta_jax.models.hub import DEMO_MODEL, PAPER_MODEL
from dptta_jax.models.loading import load_model
from dptta_jax.models.model import Model
from dptta_jax.privacy.statement import TUNED_ON_THE_STREAM
from dptta_jax.running.stream_checks import check_readable, with_fitting_delta
from dptta_jax.running.trial import Trial
from dptta_jax.running.tuning import source_name
from dptta_jax.storage.exports import earlier_stages
from dptta_jax.storage.manifest import Identities, differences
from dptta_jax.verdict.check_data import CheckData, open_check_data


def plan_trials(configs: Sequence[Config], sweep: bool, planner: "Planner | None" = None) -> list[Trial]:
    """Configs that come to the same run, such as two ε in mode plain, give one trial."""
    planner = planner or Planner()
    trials = list({trial.key: trial for trial in (planner.trial(config, sweep) for config in configs)}.values())
    if not sweep:
        return trials
    given = [config.flat() for config in configs]
    varying = [name for name in given[0] if len({str(fields.get(name)) for fields in given}) > 1]
    return [dataclasses.replace(t, name=f"trials/{n:03d}{_label(t.config, varying)}") for n, t in enumerate(trials)]


def _label(config: Config, varying: Sequence[str]) -> str:
    fields, hidden = config.flat(), ("tuning_rates", "diagnostics") + ("noise",) * (config.mode != "dp")
    shown = [name for name in varying if fields.get(name) is not None and name not in hidden]
    parts = [fields[n] if isinstance(fields[n], str) else f"{n.split('.')[-1]}={fields[n]:g}" for n in shown]
    return "".join("-" + re.sub(r"[^A-Za-z0-9_.=]+", "_", part) for part in parts)[:120]


class _Source(NamedTuple):
    catalog: Catalog
    visits: tuple[Visit, ...]
    classes: tuple[int, ...] | None


class Planner:
    """Loads each model, and lists each source, once for all trials."""

    def __init__(self, stored: Identities | None = None) -> None:
        """`stored` has the trials that are to be resumed."""
        self._stored, self.trial = list((stored or {}).values()), functools.cache(self._resumed_or_new)
        self._batches = functools.cache(build.batches_of)
        self._model, self._earlier = functools.cache(load_model), functools.cache(earlier_stages)
        self._source, self._stream = functools.cache(_open), functools.cache(_arrange)
        self._classifier = functools.cache(Classifier.of)
        self._public, self._shared = functools.cache(build.public_stream), functools.cache(identity.shared_photo)
        self._copies = functools.cache(copies_note)
        self._readable = functools.cache(check_readable)
        self._checks: dict[Hashable, CheckData] = {}
        self._hashes: dict[tuple[Visit, ...], str] = {}

    def _resumed_or_new(self, given: Config, in_sweep: bool = False) -> Trial:
        """A stored trial is this one if it comes out the same, once it has settled what the config leaves open."""
        fields = given.model_dump(include={"mode", "setting", "seed", "batch_size"})
        for began in self._stored:
            if fields.items() <= began.items() and began["method.name"] == canonical(given.method.name):
                trial = self._trial(given, in_sweep, began)
                if not differences(began, trial.identity):
                    return trial
        return self._trial(given, in_sweep, None)

    def _trial(self, given: Config, in_sweep: bool, began: Stored | None) -> Trial:
        given = _completed(given)
        model = self._model(given.model, *given.model_options)
        catalog, visits, classes = self._source(model, given.data.without(Role.ORDER))
        stream = self._stream(visits, given.data, given.batch_size, given.seed)
        self._readable(stream, model.layout.inputs, given.data.preprocess)
        given = with_fitting_delta(given, stream, self._stored)
        classifier = self._classifier(model, classes)
        setup = Setup(
            classifier, stream, None, lambda config: self._batches_for(config, model), stream.labelling.classes
        )
        recipe = resolve(given, setup, began)
        config, public = recipe.config, self.public_stream(recipe.config, model, stream)
        if config.method.name not in METHODS:
            classifier.once(config.method, "dry run", lambda: build.check_queries(classifier, recipe))
        # In a sweep, a field that is meant for some trials does nothing in the others.
        unread = (*_unread_data_fields(config, catalog), *(() if in_sweep else unread_fields(given, config)))
        hashes = self._hash(stream), self._hash(public) if public else ""
        trial = Trial("", recipe, classifier, catalog, stream, hashes[0], public, hashes[1])
        copies = self._copies(stream) if config.mode == "dp" else None
        earlier = self._earlier(config.model, model.sha256)
        trial = dataclasses.replace(trial, earlier=earlier, unread=unread, copies=copies, check=self._check(trial))
        tuned_here = recipe.choice.tuned_on == source_name(config.data.source)
        return trial.with_caveat(TUNED_ON_THE_STREAM) if tuned_here else trial

    def public_stream(self, config: Config, model: Model, private: Stream) -> Stream | None:
        if (public := self._public_for(config, model)) and config.mode == "dp":
            self._check_is_public(public, private, config)
        return public

    def shared_photo(self, one: Stream, other: Stream) -> str | None:
        return self._shared(one, other)

    def _check(self, trial: Trial) -> CheckData | None:
        config, stream = trial.config, trial.stream
        if not config.check_data:
            return None
        if (key := (trial.classifier, stream, config.check_data, config.check_labels)) not in self._checks:
            self._checks[key] = open_check_data(config, trial.classifier, stream.labelling.classes, stream)
        return self._checks[key]

    def _public_for(self, config: Config, model: Model) -> Stream | None:
        reading = DataConfig(**config.data.model_dump(include={"shuffle", "tfds_dir", "white_level"}))
        return self._public(config.public_data, model, config.batch_size, reading) if config.public_data else None

    def _batches_for(self, config: Config, model: Model) -> Batches | None:
        public = self._public_for(config, model)
        return self._batches(public, model, config.data.without(Role.ORDER)) if public else None

    def _hash(self, stream: Stream) -> str:
        if (visits := tuple(stream.visits)) not in self._hashes:
            self._hashes[visits] = identity.fingerprint(stream)
        return self._hashes[visits]

    def _check_is_public(self, public: Stream, stream: Stream, config: Config) -> None:
        source = config.public_data
        if source == config.data.source or (source := self._shared(public, stream)):
            raise UserError(
                f"public_data holds the stream's own photos ({source}), and the guarantee "
                "does not protect it. Name other, public images, or for EATA set method.fisher_alpha=0."
            )


def _open(model: Model, data: DataConfig) -> _Source:
    shared = data.model_dump(include={"tfds_dir", "class_names", "white_level"})
    own = data.model_dump(include={"labels", "file_column", "label_column", "allow_absent", "generate", "ids"})
    catalog = open_catalog(data.source, class_index(model), split_into_domains=bool(data.domains), **own, **shared)
    if data.clean:
        catalog = with_clean_domain(catalog, open_catalog(data.clean, class_index(model), **shared))
    visits = choose_visits(
        catalog, data.domains or data.corruptions, data.severity, data.order == "gradual", data.rounds
    )
    labelling = visits[0].domain.labelling
    index, mask = labelling.classes, data.classes or labelling.mask or "all"
    classes = None if mask == "all" else index.subset(mask)
    for name, domain in visits if classes else ():
        if outside := sorted(set(domain.labels.tolist()) - {NO_LABEL, *(classes or ())}):
            strays = listed(index.names[label] for label in outside)
            raise UserError(f"{name} has labels outside the classes {mask}: {strays}. Set data.classes=all.")
    return _Source(catalog, tuple(visits), classes)


def _arrange(visits: Sequence[Visit], data: DataConfig, batch_size: int, seed: int) -> Stream:
    options = data.model_dump(include={"shuffle", "limit", "order", "concentration"})
    return arrange(visits, batch_size, seed=seed, **options)


def _completed(config: Config) -> Config:
    """Fills in the model, and refuses what is wrong whatever the model, before that is downloaded."""
    if config.data.source == "demo" and config.data.corruptions == "tuning":
        config = config.updated({"data.source": "demo:tuning", "data.corruptions": "all"})
    data = config.data
    check_exists(data.source)
    if data.domains and (data.corruptions != "all" or data.generate):
        raise UserError("data.domains cannot be combined with data.corruptions or data.generate. Set one of them.")
    if data.clean and "clean" not in (data.domains or data.corruptions):
        raise UserError("data.clean is set but not visited. Put it in the list, as data.corruptions=fog,clean,snow.")
    if data.order == "mixed" and config.setting == "episodic":
        raise UserError("A mixed stream has no domain boundaries to reset at. Use setting=continual.")
    return config.updated({"model": config.model or (DEMO_MODEL if is_demo(data.source) else PAPER_MODEL)})


def _unread_data_fields(config: Config, catalog: Catalog) -> Iterator[str]:
    data, default = config.data, DataConfig()
    sources = (data.source, data.clean, config.public_data, config.tuning_data, config.check_data)
    if data.concentration != default.concentration and data.order != "imbalanced":
        yield "data.concentration does nothing: it is for data.order=imbalanced."
    if data.severity != default.severity and not catalog.has_severities:
        yield "data.severity does nothing: these images have no severities. data.generate=True corrupts them."
    if data.tfds_dir and not any(source and source.startswith("tfds:") for source in sources):
        yield "data.tfds_dir does nothing: no source is named as tfds:NAME."

"""Turns settings into trials that are ready to run. Every mistake in them is found here, before any long work."""

import dataclasses
import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from dptta_jax.adapt.state import MOMENTUM
from dptta_jax.data import identity
from dptta_jax.data.catalog import NO_LABEL, Catalog
from dptta_jax.data.demo import is_demo
from dptta_jax.data.order import Stream, arrange
from dptta_jax.data.sources import Visit, check_exists, choose_visits, open_catalog, with_clean_domain
from dptta_jax.errors import UserError, listed
from dptta_jax.experiment.config import Settings
from dptta_jax.experiment.fields import OPERATIONAL
from dptta_jax.experiment.recipe import Recipe, make_recipe
from dptta_jax.experiment.task import Task, build_method, class_index, fisher_stream
from dptta_jax.methods.registry import source_hash
from dptta_jax.models.hub import DEMO_MODEL, PAPER_MODEL
from dptta_jax.models.loading import load_model
from dptta_jax.privacy.repeats import repeat_cost
from dptta_jax.privacy.strategies import strategy_for

_MODEL_FIELDS = ("model", "dtype", "image_size")
_SOURCE_FIELDS = tuple(
    f"data.{name}"
    for name in ("source", "corruptions", "severity", "domains", "labels", "classes", "clean", "generate", "tfds_dir")
)
_ORDER_FIELDS = ("data.order", "data.rounds", "data.limit", "data.shuffle", "data.concentration", "seed", "batch_size")


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    name: str  # its folder in the workdir; empty for a single run
    recipe: Recipe
    task: Task
    catalog: Catalog
    stream: Stream
    data_hash: str
    public: Stream | None = None  # for EATA's Fisher
    public_hash: str = ""

    @property
    def settings(self) -> Settings:
        return self.recipe.settings

    @property
    def identity(self) -> dict[str, Any]:
        """All that must be the same for this trial to be resumed."""
        computed = {name: value for name, value in self.settings.items() if name not in (*OPERATIONAL, "presets")}
        model, data = self.task.model, self.data_hash + self.public_hash
        code = source_hash(self.settings["method.name"])
        return computed | {"weights": model.sha256, "model_config": model.config_sha256, "data": data, "code": code}

    @property
    def key(self) -> str:
        """Equal for two trials that are the same run. The source model is the same under every method."""
        unused = ("method.", "code") if self.settings["mode"] == "source" else ()
        return json.dumps({n: value for n, value in self.identity.items() if not n.startswith(unused)}, sort_keys=True)


def noise_epochs(stream: Stream, setting: str) -> list[slice]:
    starts = stream.starts if setting == "episodic" else (0,)
    return [slice(start, end) for start, end in zip(starts, (*starts[1:], stream.steps), strict=True)]


def plan_trials(all_settings: Sequence[Settings], sweep: bool, planner: "Planner | None" = None) -> list[Trial]:
    """Settings that come to the same run, such as two ε in mode plain, give one trial."""
    trials = list({trial.key: trial for trial in map((planner or Planner()).trial, all_settings)}.values())
    if not sweep:
        return trials
    varying = [name for name in all_settings[0] if len({str(settings.get(name)) for settings in all_settings}) > 1]
    return [dataclasses.replace(t, name=f"trials/{n:03d}{_label(t.settings, varying)}") for n, t in enumerate(trials)]


def _label(settings: Settings, varying: Sequence[str]) -> str:
    hidden = ("tuning_rates", "diagnostics") + ("noise",) * (settings["mode"] != "dp")
    shown = [name for name in varying if settings[name] is not None and name not in hidden]
    parts = [settings[n] if isinstance(settings[n], str) else f"{n.split('.')[-1]}={settings[n]:g}" for n in shown]
    return "".join("-" + re.sub(r"[^A-Za-z0-9_.=]+", "_", part) for part in parts)[:120]


class Planner:
    """Loads each model, and lists each source, once for all trials."""

    def __init__(self) -> None:
        self._cache: dict[tuple[Any, ...], Any] = {}
        self._model = functools.cache(load_model)

    def trial(self, settings: Settings) -> Trial:
        settings = _completed(settings)
        source_key = tuple(settings[name] for name in (*_MODEL_FIELDS, *_SOURCE_FIELDS, "data.order", "data.rounds"))
        task, catalog, visits = self._once(("source", *source_key), lambda: self._open(settings))
        order = tuple(settings[name] for name in _ORDER_FIELDS)
        stream = self._once(("stream", *source_key, *order), lambda: _arrange(visits, settings))
        costs = ("costs", stream, settings["setting"], settings["noise"])
        repeats = self._once(costs, lambda: _costs(stream, settings)) if settings["mode"] == "dp" else ()
        recipe = make_recipe(settings, *repeats)
        task.network(build_method(recipe, task.num_classes))
        data_hash = self._once(("hash", *source_key), lambda: identity.fingerprint(stream))
        if not recipe.settings["method.fisher_data"]:
            return Trial("", recipe, task, catalog, stream, data_hash)
        public_key = [recipe.settings[n] for n in ("method.fisher_data", "batch_size", "data.shuffle", "data.tfds_dir")]
        public = self._once(("public", task, *public_key), lambda: fisher_stream(recipe.settings, task.model))
        if settings["mode"] == "dp":
            self._once(("overlap", public, stream), lambda: _check_is_public(public, stream, recipe.settings))
        public_hash = self._once(("hash", public), lambda: identity.fingerprint(public))
        return Trial("", recipe, task, catalog, stream, data_hash, public, public_hash)

    def _once(self, key: tuple[Any, ...], compute: Any) -> Any:
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def _open(self, settings: Settings) -> tuple[Task, Catalog, list[Visit]]:
        model = self._model(*(settings[name] for name in _MODEL_FIELDS))
        index, domains = class_index(model), settings["data.domains"]
        open_source = functools.partial(open_catalog, classes=index, tfds_dir=settings["data.tfds_dir"])
        catalog = open_source(
            settings["data.source"],
            labels=settings["data.labels"],
            split_into_domains=bool(domains),
            generate=settings["data.generate"],
        )
        if settings["data.clean"]:
            catalog = with_clean_domain(catalog, open_source(settings["data.clean"]))
        names, gradual = domains or settings["data.corruptions"], settings["data.order"] == "gradual"
        visits = choose_visits(catalog, names, settings["data.severity"], gradual, settings["data.rounds"])
        mask = settings["data.classes"] or catalog.classes or "all"
        classes = None if mask == "all" else index.subset(mask)
        for name, domain in visits if classes else ():
            if outside := sorted(set(domain.labels.tolist()) - {NO_LABEL, *(classes or ())}):
                strays = listed(index.names[label] for label in outside)
                raise UserError(f"{name} has labels outside the classes {mask}: {strays}. Set data.classes=all.")
        return Task(model, classes), catalog, visits


def _completed(settings: Settings) -> Settings:
    """Fills in the model, and refuses what is wrong whatever the model, before that is downloaded."""
    source = settings["data.source"]
    if source == "demo" and settings["data.corruptions"] == "tuning":
        settings = settings | {"data.source": "demo:tuning", "data.corruptions": "all"}
    check_exists(source)
    if settings["data.domains"] and (settings["data.corruptions"] != "all" or settings["data.generate"]):
        raise UserError("data.domains cannot be combined with data.corruptions or data.generate. Set one of them.")
    if settings["data.clean"] and "clean" not in (settings["data.domains"] or settings["data.corruptions"]):
        raise UserError("data.clean is set but not visited. Put it in the list, as data.corruptions=fog,clean,snow.")
    if settings["data.order"] == "mixed" and settings["setting"] == "episodic":
        raise UserError("A mixed stream has no domain boundaries to reset at. Use setting=continual.")
    return settings | {"model": settings["model"] or (DEMO_MODEL if is_demo(source) else PAPER_MODEL)}


def _arrange(visits: Sequence[Visit], settings: Settings) -> Stream:
    options = {name: settings[f"data.{name}"] for name in ("shuffle", "limit", "order", "concentration")}
    return arrange(visits, settings["batch_size"], seed=settings["seed"], **options)


def _costs(stream: Stream, settings: Settings) -> tuple[float, float | None]:
    """The factors on μ for the stream's repeats of an image, and of a photo if it shows one in several versions."""
    strategy, epochs = strategy_for(settings["noise"], MOMENTUM), noise_epochs(stream, settings["setting"])
    images, photos = identity.image_numbers(stream), identity.photo_numbers(stream)
    image_cost, photo_cost = (repeat_cost([numbers[e] for e in epochs], strategy) for numbers in (images, photos))
    return image_cost, photo_cost if len(np.unique(photos)) < len(np.unique(images)) else None


def _check_is_public(public: Stream, stream: Stream, settings: Settings) -> None:
    source = settings["method.fisher_data"]
    if source == settings["data.source"] or (source := identity.shared_photo(public, stream)):
        raise UserError(
            f"method.fisher_data holds the stream's own photos ({source}), and the guarantee does not protect it. "
            "Name other, public images, or set method.fisher_alpha=0."
        )

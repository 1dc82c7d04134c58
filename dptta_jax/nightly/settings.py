"""What a state was begun with. Later nights may read other images, and may change nothing else."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from dptta_jax.config import budget
from dptta_jax.config.class_mix import class_shares
from dptta_jax.config.options import Role
from dptta_jax.config.recipe import ResolvedRecipe
from dptta_jax.config.resolve import Setup, reopened
from dptta_jax.config.schema import Config
from dptta_jax.data.labels.classes import SORTED
from dptta_jax.errors import UserError
from dptta_jax.methods.registry import canonical, source_hash
from dptta_jax.models.export import FORMAT_VERSION, STATEMENT
from dptta_jax.nightly.backlog import COST
from dptta_jax.privacy.statement import ALL_NIGHTS, IN_ALL_FILES, TUNED_ON_THE_STREAM, privacy_statement, with_caveat
from dptta_jax.running.stream_checks import with_fitting_delta
from dptta_jax.running.trial import Trial
from dptta_jax.running.tuning import source_name
from dptta_jax.serving.options import adapter_recipe
from dptta_jax.serving.saved import FILE, Saved, read_saved
from dptta_jax.storage.manifest import differences
from dptta_jax.storage.workdir import Workdir

MODEL = "model"
_FIXED_OF_DATA = {"data.classes", "data.preprocess", "data.white_level", "data.ids"}
_UNSUITED = {"mode": "source", "setting": "episodic", "predictions": "online", "diagnostics": True}


def check_suits(given: Config) -> None:
    for name, value in _UNSUITED.items():
        if getattr(given, name) == value:
            raise UserError(f"{name}={value} cannot be combined with --state. Leave out one of the two.")


def completed(given: Config, listed: Trial) -> Config:
    """With what the listing has settled, in a form that `Adapter.restore` can read from any folder."""
    labelling, model = listed.stream.labelling, Path(listed.config.model or "").expanduser()
    names = given.data.class_names
    return given.updated(
        {
            "model": model.absolute() if listed.config.model != "demo" and model.exists() else listed.config.model,
            "predictions": None,
            "method.name": canonical(given.method.name),
            "data.classes": given.data.classes or labelling.mask,
            "data.class_names": labelling.classes.names if names and names.startswith(SORTED) else names,
        }
    )


def settings_of(given: Config, listed: Trial) -> dict[str, Any]:
    fields = _fixed(given) | {"weights": listed.model.sha256, "model_config": listed.model.config_sha256}
    shares = class_shares(given.class_mix, listed.stream.labelling.classes, listed.classifier.classes)
    return fields | {"code": source_hash(given.method.name), "class_mix": None, "class_shares": shares and list(shares)}


def saved_in(state: Workdir, settings: dict[str, Any]) -> Saved | None:
    """None on the first night."""
    saved, exported = read_saved(state.location) if state.exists(FILE) else None, 0
    if saved:
        nights = saved.about.get("nights")
        if not nights or nights["images"] != saved.about["counts"]["images"]:
            raise UserError(
                f"{state.location} was saved by an Adapter, so it does not know which pictures it has learnt from. "
                "Export that Adapter, and give the export as model with a new --state."
            )
        if changes := differences(_fixed(Config()) | nights["settings"], settings):
            raise UserError(
                f"{state.location} began with other settings: {'; '.join(changes[:4])}. Undo the change to carry on. "
                "A new --state would spend ε again on any image that both have read."
            )
    if state.exists(f"{MODEL}/{STATEMENT}"):
        with contextlib.suppress(KeyError, IndexError):
            last = state.read_json(f"{MODEL}/{STATEMENT}", FORMAT_VERSION)["history"]["stages"][-1]
            exported = last["images"] or 0
    if exported > (saved.about["counts"]["images"] if saved else 0):
        raise UserError(
            f"{state.location} has a {MODEL}/ that is newer than its {FILE}, so carrying on would spend ε twice. "
            "Put back the latest save, or use a new --state for images that it has not read."
        )
    return saved


def lasting_recipe(given: Config, listed: Trial, setup: Setup, saved: Saved | None) -> ResolvedRecipe:
    """That of the saved `Adapter`. Its noise pays for telling pictures apart by their content."""
    if saved:
        free = {name: given.flat()[name] for name in given.flat().keys() - _fixed(given).keys()}
        config = Config().updated(saved.about["settings"] | free)
        return reopened(config, setup, saved.about, saved.about["privacy"])
    given = with_fitting_delta(given, listed.stream)
    sigma = budget.noise_multiplier(given, COST)
    recipe = adapter_recipe(given.updated({"noise_multiplier": sigma}), setup)
    if not recipe.privacy:
        return recipe
    privacy: Any = privacy_statement(sigma, given.delta, given.noise, given.max_appearances, COST, ids=given.data.ids)
    privacy["adjacency"] += IN_ALL_FILES
    privacy["covers"].append(ALL_NIGHTS)
    if recipe.choice.tuned_on == source_name(given.data.source):
        privacy = with_caveat(privacy, TUNED_ON_THE_STREAM)
    epsilon = given.epsilon if given.noise_multiplier is None else max(privacy["epsilon"], 1e-29)
    return dataclasses.replace(recipe, config=recipe.config.updated({"epsilon": epsilon}), privacy=privacy)


def _fixed(config: Config) -> dict[str, Any]:
    """The model is known by its hash, wherever it is."""
    of_data = {name for name in Config.options() if name.startswith("data.")} - _FIXED_OF_DATA
    free = {"model", *of_data, *Config.fields_with(Role.OPERATIONAL)}
    return {name: value for name, value in config.flat().items() if name not in free}

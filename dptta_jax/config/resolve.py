"""Config → recipe, in one direction: the phases, then σ, then η and C. Runs, `Adapter` and the audit all use it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from dptta_jax.adapt.dynamics import dynamics_of
from dptta_jax.adapt.modes import CLIPPING_MODES
from dptta_jax.calibration.dry_run import check_objective
from dptta_jax.calibration.gradient_norms import gradient_norms
from dptta_jax.calibration.public import Batches
from dptta_jax.classifier import Classifier
from dptta_jax.config import budget
from dptta_jax.config.class_mix import UNKNOWN, class_shares
from dptta_jax.config.method import Own, phases_for, with_method_defaults, with_options
from dptta_jax.config.options import Role
from dptta_jax.config.presets import choose_preset, has_presets
from dptta_jax.config.recipe import GradientSpan, ResolvedRecipe, StepChoice, is_one_pass
from dptta_jax.config.schema import LIMITS, Config
from dptta_jax.config.step_sizes import PRECONDITIONED, step_sizes
from dptta_jax.data.labels.classes import ClassIndex
from dptta_jax.data.order import PADDING, Stream
from dptta_jax.data.sources.demo import is_demo
from dptta_jax.engine.schedule import schedule
from dptta_jax.errors import UserError
from dptta_jax.methods.inputs import Facts
from dptta_jax.methods.phases import Recipe
from dptta_jax.methods.records import Method, Objective
from dptta_jax.methods.registry import METHODS, canonical, declared, reads_facts

Stored = Mapping[str, Any]  # a resolved config by dotted name, with `ResolvedRecipe.stored()`
_OF_GRADIENTS = (*LIMITS, "tuning_rates", "tuning_data", "diagnostics", "pull", "adapts", "backward_tokens")
_TUNED_TOO = ("rho", "fisher_alpha")  # a preset's learning rate only holds with those that it was tuned with


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a config is resolved for.

    Attributes:
        stream: None in an `Adapter`.
        public: `public(config)` gives the images that its `public_data` names.
        class_index: of all the model's classes; None for a user's own `predict`.
    """

    classifier: Classifier
    stream: Stream | None = None
    own: Own = None
    public: Callable[[Config], Batches | None] = lambda config: None
    class_index: ClassIndex | None = None


def resolve(given: Config, setup: Setup, began: Stored | None = None) -> ResolvedRecipe:
    """With `began`, what `given` leaves open is as a stored run had it, and is not chosen again."""
    config = given if setup.own else given.updated({"method.name": canonical(given.method.name)})
    if config.public_data is None and is_demo(config.data.source):
        config = config.updated({"public_data": "demo:public"})
    if setup.own or config.mode == "source" or not reads_facts(config.method.name):
        config = config.updated({"class_mix": UNKNOWN})
    facts = _facts(config, setup, _version(config, setup.own, began), _class_shares(config, setup))
    phases = phases_for(config, setup.classifier.num_classes, facts, setup.own)
    config = _with_fields_of(phases, config, facts)
    objective = with_options(phases.method, config).objective if phases.method else None
    span = _span(phases, config, setup.stream)
    if config.mode == "dp":
        alone = objective if is_one_pass(phases, config) else None
        strategy = dynamics_of(alone).strategy(config.noise, span.epoch) if alone else None
        config, privacy = budget.with_noise(config, setup.stream, strategy)
    else:
        config, privacy = config.without(Role.DP_ONLY).updated({"epsilon": None}), None
    config = _without_unread(config, objective)
    if objective and config.mode != "source":
        _check(objective, config, setup)
    config, choice = _with_step_sizes(config, objective, span, setup, began)
    # Again, since a preset may have brought settings of the method's own.
    recipe = _resolved(with_method_defaults(config, setup.own), setup, facts, privacy, choice)
    return dataclasses.replace(recipe, config=_with_public_data(recipe, bool(began and began["public_data"])))


def reopened(config: Config, setup: Setup, stored: Stored, privacy: dict[str, Any] | None) -> ResolvedRecipe:
    """From a config that was resolved before."""
    shares = stored.get("class_shares")  # the file that they came from may be gone
    facts = _facts(config, setup, _version(config, setup.own, stored), shares and tuple(shares))
    recipe = _resolved(config, setup, facts, privacy, StepChoice(**stored["choice"]))
    if recipe.stored()["phases"] != stored["phases"]:
        raise UserError(f"The phases of {config.method.name} are not those that were saved. Give the same recipe.")
    return recipe


def _resolved(config: Config, setup: Setup, facts: Facts, privacy: Any, choice: StepChoice) -> ResolvedRecipe:
    recipe = phases_for(config, setup.classifier.num_classes, facts, setup.own)
    recipe = recipe.with_method(with_options(recipe.method, config)) if recipe.method else recipe
    span = _span(recipe, config, setup.stream)
    stated: dict[str, Any] = vars(recipe) | {"version": facts.version, "class_shares": facts.class_mix}
    return ResolvedRecipe(**stated, config=config, privacy=privacy, choice=choice, span=span)


def _version(config: Config, own: Own, began: Stored | None) -> int:
    latest = 1 if own or config.mode == "source" else declared(config.method.name)[0]
    if began and began["recipe_version"] > latest:
        raise UserError(f"This began with a later version of {config.method.name} than is here. Upgrade it.")
    return began["recipe_version"] if began else latest


def _class_shares(config: Config, setup: Setup) -> tuple[float, ...] | None:
    if setup.class_index:
        return class_shares(config.class_mix, setup.class_index, setup.classifier.classes)
    if config.class_mix != UNKNOWN:
        raise UserError("class_mix corrects the model's last layer, which a predict of your own hides. Give model=.")
    return None


def _facts(config: Config, setup: Setup, version: int, shares: tuple[float, ...] | None) -> Facts:
    stream, classifier, images, online = setup.stream, setup.classifier, None, True
    if stream:
        episodes = budget.episodes(stream, config.setting)
        images = min(int((stream.visit[episode.start : episode.stop] != PADDING).sum()) for episode in episodes)
        # A model that is finished on one domain after another suits the last alone.
        online = config.predictions == "online" if config.predictions else len(episodes) < len(stream.starts)
    sigma, has_public = budget.noise_multiplier(config), bool(config.public_data)
    index = setup.class_index
    names = tuple(index.names[number] for number in classifier.classes or range(index.num_classes)) if index else None
    stated = (images, online, sigma, config.batch_size, has_public, names, version, shares)
    return Facts(classifier.anatomy, classifier.image, *stated)


def _with_fields_of(recipe: Recipe, config: Config, facts: Facts) -> Config:
    if config.mode == "source":
        return config.updated({"equaliser": None, "predictions": "online"})
    fields, given = {"predictions": "online" if facts.online else "final", **recipe.fields}, config.flat()
    config = config.updated({name: value for name, value in fields.items() if given.get(name) is None})
    return config if recipe.method else config.updated({"equaliser": None})


def _span(recipe: Recipe, config: Config, stream: Stream | None) -> GradientSpan:
    if stream is None:
        return GradientSpan()
    lengths = {len(episode) for episode in budget.episodes(stream, config.setting)}
    if config.predictions == "online" or not recipe.method:
        return GradientSpan(max(lengths), max(lengths))
    number = next(number for number, phase in enumerate(recipe.phases) if isinstance(phase.work, Method))
    rounds = [one for length in lengths for one in schedule(recipe, config.batch_size, length)[number]]
    epoch = max(len(one.batches) for one in rounds)
    return GradientSpan(epoch * len(recipe.phases[number].weights), epoch, max(one.noise for one in rounds))


def _without_unread(config: Config, objective: Objective | None) -> Config:
    unread = ["clip_norm"] * (config.mode not in CLIPPING_MODES) + ["diagnostics"] * (config.predictions == "final")
    if config.mode == "source" or not (objective and objective.learns):
        unread += ["learning_rate", "clip_norm", *_OF_GRADIENTS]
    # An `Adapter` of a user's own `predict` needs `adapts` in every mode.
    return config.updated({n: Config.model_fields[n].default for n in unread if config.model or n != "adapts"})


def _check(objective: Objective, config: Config, setup: Setup) -> None:
    """Finds what the step would fail on, or silently learn nothing from."""
    classifier = setup.classifier
    network = classifier.with_backward_tokens(config.backward_tokens).network(objective)
    if classifier.image and (setup.own or config.method.name not in METHODS):
        classifier.once(
            objective, "dry run", lambda: check_objective(network, objective, classifier.params, classifier.image)
        )


def _with_step_sizes(
    config: Config, objective: Objective | None, span: GradientSpan, setup: Setup, began: Stored | None
) -> tuple[Config, StepChoice]:
    needed = ["learning_rate"] + ["clip_norm"] * (config.mode in CLIPPING_MODES)
    unset = tuple(name for name in needed if getattr(config, name) in (None, "auto"))
    if objective is None or config.mode == "source" or not (objective.learns and unset):
        return config, StepChoice("the best on the tuning data" if config.tuning_rates else "as given")
    has_table = bool(config.presets) if objective.preconditioner else has_presets(config) or not config.model
    by_rule = config.learning_rate == "auto" or (config.learning_rate is None and not has_table)
    # Where it is not recorded what was chosen, a table can be asked again, but the rule rounds as its hardware does.
    if began and (by_rule if (chosen := began["choice"]["fields"]) is None else tuple(chosen) == unset):
        tuned = {name: began.get(f"method.{name}") for name in _TUNED_TOO}
        config = with_method_defaults(config.updated({name: began[name] for name in unset}), setup.own, tuned)
        return config, StepChoice(**began["choice"])._replace(fields=unset)

    noised = config.updated({"noise_multiplier": (config.noise_multiplier or 0) * span.noise})
    if by_rule:
        rate, clip, reasons = step_sizes(noised, objective, _norms(config, objective, setup), span.steps)
        return config.updated({"learning_rate": rate, "clip_norm": clip}), StepChoice(reasons, unset)
    if objective.preconditioner and unset == ("clip_norm",):
        return config.updated({"clip_norm": 1.0}), StepChoice(fields=unset)
    if not (config.model or config.presets):
        raise UserError(
            f"There are no presets for your own model. Give {' and '.join(needed)}, or learning_rate='auto'."
        )
    found = choose_preset(config, noised.noise_multiplier or 0.0)
    config = config.updated({name: getattr(found.preset, name) for name in unset})
    if "learning_rate" in unset:
        config = with_method_defaults(config, setup.own, {name: getattr(found.preset, name) for name in _TUNED_TOO})
    origin = found.origin if len(unset) == len(needed) else f"{unset[0]} {found.origin}"
    return config, StepChoice(origin, unset, bool(found.misfits), found.preset.tuned_on)


def _norms(config: Config, objective: Objective, setup: Setup) -> Any:
    if objective.preconditioner:
        return PRECONDITIONED
    classifier, public = setup.classifier, setup.public(config)
    if classifier.image is None:
        raise UserError("learning_rate=auto needs the shape of your images. Give some public ones as public_data.")
    bare = dataclasses.replace(objective, pull=0.0, parts=())  # they are the same in every mode, and for any noise
    given = (classifier.network(bare), bare, classifier.params, classifier.image, public)
    return classifier.once(bare, public, lambda: gradient_norms(*given))


def _with_public_data(recipe: ResolvedRecipe, is_read: bool) -> Config:
    config, objective = recipe.config, recipe.method.objective if recipe.method else None
    is_read |= recipe.has_queries or recipe.choice.origin.startswith("auto:")
    if config.mode == "source" or (objective and not (objective.reads_public_data or is_read)):
        return config.updated({"public_data": None})
    if config.public_data is None and objective and objective.prepare and objective.needs_public_data:
        off = ", or turn its penalty off with method.fisher_alpha=0" * bool(config.method.fisher_alpha)
        raise UserError(f"{config.method.name} needs public clean images. Name them with public_data{off}.")
    return config

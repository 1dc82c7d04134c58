"""What the commands print before and after a job."""

from collections.abc import Sequence

from dptta_jax.errors import listed
from dptta_jax.experiment import environment
from dptta_jax.experiment.plan import Trial
from dptta_jax.experiment.recipe import Recipe
from dptta_jax.experiment.results import Results
from dptta_jax.experiment.waves import split_into_waves, step_key
from dptta_jax.privacy.accounting import composed_epsilon


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A text table: the first column to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


def describe_steps(recipe: Recipe) -> str:
    settings = recipe.settings
    values = {name: settings[name] for name in ("learning_rate", "clip_norm") if settings[name] is not None}
    return (
        ", ".join(f"{name} {value:g}" for name, value in values.items()) + f" ({recipe.origin})" if values else "none"
    )


def run_opening(trial: Trial) -> str:
    settings, own = trial.settings, trial.recipe.method_settings
    method = settings["method.name"] + "".join(f", {name} {value}" for name, value in own.items())
    lines = [
        f"Method   {method}; mode {settings['mode']}, {settings['setting']}, batch size {settings['batch_size']}",
        f"Steps    {describe_steps(trial.recipe)}",
    ]
    if settings["mode"] == "dp":
        budget = f"ε = {settings['epsilon']:.4g}, δ = {settings['delta']:g}" if trial.recipe.privacy else "no guarantee"
        lines.append(f"Noise    σ = {settings['noise_multiplier']:.7g}, {settings['noise']}: {budget}")
    return "\n".join([*lines, *_setup([trial])])


def sweep_opening(trials: Sequence[Trial], search: Sequence[Trial], list_trials: bool) -> str:
    """`search` has the trials that choose the learning rates first."""
    waves, images = split_into_waves(trials), sum(trial.stream.images for trial in trials)
    steps = _count(len({step_key(trial) for trial in trials}), "kind")
    lines = [f"{trial.name}: {_planned_steps(trial)}" for trial in trials] if list_trials else []
    if search:
        lines.append(f"Tuning   {len(search)} trials first, on {sum(trial.stream.images for trial in search):,} images")
    lines += [
        f"Sweep    {_count(len(trials), 'trial')} in {_count(len(waves), 'wave')}, with {steps} of step",
        f"Work     {sum(wave[0].stream.images for wave in waves):,} images to decode, {images:,} to predict",
        *_setup(trials),
    ]
    if inexact := sum("No preset fits" in trial.recipe.origin for trial in trials):
        lines.append(f"Note     No preset fits {inexact} of the trials exactly; --dry_run lists why.")
    return "\n".join(lines)


def _planned_steps(trial: Trial) -> str:
    rates = trial.settings["tuning_rates"]
    return f"the best learning_rate of {rates}" if rates else describe_steps(trial.recipe)


def _setup(trials: Sequence[Trial]) -> list[str]:
    lines = []
    for trial in trials:
        settings, stream, found = trial.settings, trial.stream, environment.devices()
        masked = f", {trial.task.num_classes} classes in play" if trial.task.classes else ""
        severity = f", severity {settings['data.severity']}" if trial.catalog.has_severities else ""
        domains = _count(len(stream.visits), "domain")
        lines += [
            f"Model    {settings['model']}, {settings['dtype']}{masked}, on {found['count']} × {found['kind']}",
            f"Data     {trial.catalog.description}{severity}: {stream.images:,} images in {domains}",
            *(f"Note     {note}" for note in (*trial.task.model.layout.notes, *trial.catalog.notes)),
        ]
    return list(dict.fromkeys(lines))


def run_closing(results: Results) -> str:
    rows = [[d["name"], f"{d['images']:,}", _percent(d["top1"]), _percent(d["top5"])] for d in results["domains"]]
    lines = [
        "",
        aligned([["domain", "images", "top-1", "top-5"], *rows, ["mean", "", _percent(results["mean_top1"]), ""]]),
    ]
    if results["status"] == "diverged":
        lines.append("\nThe run diverged: its outputs or weights are not finite. Lower learning_rate.")
    if results["diagnostics"]:
        lines.append("\ndiagnostics.csv has each image's loss and gradient norm. They are not private.")
    return "\n".join([*lines, *_unreadable(results), "", _guarantee(results)])


def sweep_closing(trials: Sequence[Trial], results: Sequence[Results]) -> str:
    rows = [
        [trial.name, _percent(result["mean_top1"]), "diverged" if result["status"] == "diverged" else ""]
        for trial, result in zip(trials, results, strict=True)
    ]
    return "\n".join(["", aligned([["trial", "top-1", ""], *rows]), *_unreadable(results[0]), "", composition(results)])


def composition(results: Sequence[Results]) -> str:
    """What releasing all the models of these runs would cost, if they all saw the same images."""
    private = [result["privacy"] for result in results if result["privacy"]]
    exposed = sum(not result["privacy"] and result["config"]["mode"] != "source" for result in results)
    if not private:
        return "No run here has a privacy guarantee."
    delta = min(statement["delta"] for statement in private)
    total = composed_epsilon([2 / statement["mu"] for statement in private], delta)
    text = f"Releasing all {len(private)} private models would compose to ε = {total:.4g} per image at δ = {delta:g}"
    if all(statement["mu_per_photo"] for statement in private):
        text += f" ({composed_epsilon([2 / statement['mu_per_photo'] for statement in private], delta):.4g} per photo)"
    others = f" The {exposed} other adapted models have no guarantee at all." if exposed else ""
    return f"{text}.{others} Accuracies are not covered."


def _guarantee(results: Results) -> str:
    privacy, config = results["privacy"], results["config"]
    if privacy:
        photo = privacy["epsilon_per_photo"]
        versions = f" (ε = {photo:.4g} per photo, since the stream shows each in several versions)" if photo else ""
        return (
            f"ε = {privacy['epsilon']:.4g} at δ = {privacy['delta']:g} covers the pixels of any one {privacy['unit']}"
            f"{versions} in the adapted model, but not its own prediction or these scores: only model/ may be released."
        )
    if config["mode"] == "source":
        return (
            "The model was not adapted, so it holds nothing of the images; the predictions and scores are not private."
        )
    cause = "noise_seed is set" if config["noise_seed"] is not None else "there is no noise"
    return f"No privacy guarantee: {cause if config['mode'] == 'dp' else 'the mode is ' + config['mode']}."


def _unreadable(results: Results) -> list[str]:
    files = [f"{entry['file']} ({entry['reason']})" for entry in results["unreadable"]]
    return [f"\n{len(files)} unreadable, with no prediction (see results.json): {listed(files, 3)}"] if files else []


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"

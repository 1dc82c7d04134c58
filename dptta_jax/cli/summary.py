"""What the commands print before and after a job."""

from collections.abc import Sequence

from dptta_jax.errors import listed
from dptta_jax.privacy.history import describe_history
from dptta_jax.running import environment
from dptta_jax.running.trial import Trial
from dptta_jax.running.waves import split_into_waves, step_key
from dptta_jax.screen import aligned
from dptta_jax.storage.results import Results, composition


def run_opening(trial: Trial) -> str:
    config = trial.config
    parts = config.model_dump(include={"pull", "adapts", "equaliser", "backward_tokens"}, exclude_none=True)
    own = config.method.settings | parts
    method = config.method.name + "".join(f", {name} {value}" for name, value in own.items())
    lines = [
        f"Method   {method}; mode {config.mode}, {config.setting}, batch size {config.batch_size}",
        f"Steps    {trial.recipe.describe_steps()}",
    ]
    if not trial.recipe.is_one_pass:
        phases = [f"{phase['name']} ({_count(phase['rounds'], 'round')})" for phase in trial.recipe.outline()]
        lines.append(f"Phases   {', '.join(phases) or 'none'}")
    if config.mode == "dp":
        budget = f"ε = {config.epsilon:.4g}, δ = {config.delta:g}" if trial.recipe.privacy else "no guarantee"
        budget = f"this stage alone has {budget}" if trial.earlier else budget
        lines.append(f"Noise    σ = {config.noise_multiplier:.7g}, {config.noise}: {budget}")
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
    if inexact := sum(trial.recipe.choice.is_borrowed for trial in trials):
        lines.append(f"Note     No preset fits {inexact} of the trials exactly; --dry_run lists why.")
    return "\n".join(lines)


def _planned_steps(trial: Trial) -> str:
    rates = trial.config.tuning_rates
    return f"the best learning_rate of {rates}" if rates else trial.recipe.describe_steps()


def _setup(trials: Sequence[Trial]) -> list[str]:
    lines = []
    for trial in trials:
        config, stream, found = trial.config, trial.stream, environment.devices()
        masked = f", {trial.classifier.num_classes} classes in play" if trial.classifier.classes else ""
        severity = f", severity {config.data.severity}" if trial.catalog.has_severities else ""
        domains = _count(len(stream.visits), "domain")
        lines += [
            f"Model    {config.model}, {config.dtype}{masked}, on {found['count']} × {found['kind']}",
            f"Data     {trial.catalog.description}{severity}: {stream.images:,} images in {domains}",
            f"Labels   {stream.labelling.how}",
            *(f"Note     {note}" for note in trial.notes),
            *([f"History  {describe_history(trial.provenance.history)}"] if trial.earlier else []),
        ]
    return list(dict.fromkeys(lines))


def _phases(results: Results) -> list[str]:
    if not (phases := results["phases"]):
        return []
    # Online, rounds read different images, so each has the whole budget.
    is_final = results["predictions"] == "final"
    third = [f"{phase['share']:.0%}" if is_final else str(phase["times_kept"]) for phase in phases]
    rows = [[phase["name"], phase["outcome"], cell] for phase, cell in zip(phases, third, strict=True)]
    header = ["phase", "outcome", "share of the budget"] if is_final else ["phase", "last outcome", "times kept"]
    notes = dict.fromkeys(phase["note"] for phase in phases if phase.get("note"))
    return ["", aligned([header, *rows]), *(f"Note     {note}" for note in notes)]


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
    history = results.get("history", {"stages": []})
    earlier = [describe_history(history)] if len(history["stages"]) > (results["config"]["mode"] != "source") else []
    return "\n".join(
        [
            *lines,
            *_phases(results),
            *_health(results),
            *_unreadable(results),
            "",
            _guarantee(results),
            *_caveats([results]),
            *earlier,
        ]
    )


def sweep_closing(trials: Sequence[Trial], results: Sequence[Results]) -> str:
    rows = [
        [trial.name, _percent(result["mean_top1"]), _trouble(result)]
        for trial, result in zip(trials, results, strict=True)
    ]
    table = aligned([["trial", "top-1", ""], *rows])
    return "\n".join(["", table, *_unreadable(results[0]), "", composition(results), *_caveats(results)])


def total_with(others: Sequence[Results], own: Sequence[Results]) -> str:
    return (
        f"Total    {_count(len(others), 'other run')} beside this one saw these images. {composition([*others, *own])}"
    )


def _caveats(results: Sequence[Results]) -> list[str]:
    found = (caveat for result in results for caveat in (result["privacy"] or {}).get("caveats", ()))
    return [f"Warning  {caveat}" for caveat in dict.fromkeys(found)]


def _trouble(results: Results) -> str:
    warns = (results.get("health") or {}).get("status") == "warning"
    return "diverged" if results["status"] == "diverged" else "health warning" * warns


def _health(results: Results) -> list[str]:
    health = results.get("health")
    if not health or not health["images"]:
        return []
    figures = (
        f"of the last {health['images']} predictions, {health['largest_class_share']:.0%} are of one class and "
        f"{health['agreement_with_source']:.0%} are the source model's"
    ) + f"; noise of {health['piled_up_noise']:.2g} has piled up in each value" * bool(health["piled_up_noise"])
    if rollbacks := health.get("rollbacks"):
        figures += f"; the guard made {_count(rollbacks, 'rollback')} to the source model"
    return [f"\nHealth   {health['status']}: {figures}.", *(f"Warning  {reason}" for reason in health["reasons"])]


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
        return "This run did not adapt the model to the images. The predictions and scores are not private."
    if (stages := results.get("history", {}).get("stages")) and stages[-1]["privacy"]:
        return "No privacy guarantee: the source model had none."
    cause = "noise_seed is set" if config["noise_seed"] is not None else "there is no noise"
    return f"No privacy guarantee: {cause if config['mode'] == 'dp' else 'the mode is ' + config['mode']}."


def _unreadable(results: Results) -> list[str]:
    files = [f"{entry['file']} ({entry['reason']})" for entry in results["unreadable"]]
    return [f"\n{len(files)} unreadable, with no prediction (see results.json): {listed(files, 3)}"] if files else []


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"

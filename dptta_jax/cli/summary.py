"""What the commands print before and after a job."""

from collections.abc import Sequence

from dptta_jax.errors import listed
from dptta_jax.privacy.history import describe_history
from dptta_jax.privacy.statement import rounded_up
from dptta_jax.running import environment
from dptta_jax.running.trial import Trial
from dptta_jax.running.waves import split_into_waves, step_key
from dptta_jax.screen import aligned, counted, labelled
from dptta_jax.storage.results import Results, composition
from dptta_jax.verdict import text
from dptta_jax.verdict.page import REPORT


def run_opening(trial: Trial, with_steps: bool = True) -> str:
    config = trial.config
    parts = config.model_dump(include={"pull", "adapts", "equaliser", "backward_tokens"}, exclude_none=True)
    own = config.method.settings | parts
    method = config.method.name + "".join(f", {name} {value}" for name, value in own.items())
    lines = [
        f"Method   {method}; mode {config.mode}, {config.setting}, batch size {config.batch_size}",
        *[f"Steps    {trial.recipe.describe_steps()}"] * with_steps,
    ]
    if with_steps and not trial.recipe.is_one_pass:
        phases = [f"{phase['name']} ({counted(phase['rounds'], 'round')})" for phase in trial.recipe.outline()]
        lines.append(f"Phases   {', '.join(phases) or 'none'}")
    if config.mode == "dp":
        privacy = trial.recipe.privacy
        budget = f"ε = {rounded_up(privacy['epsilon'])}, δ = {config.delta:g}" if privacy else "no guarantee"
        budget = f"this stage alone has {budget}" if trial.earlier else budget
        lines.append(f"Noise    σ = {config.noise_multiplier:.7g}, {config.noise}: {budget}")
    return "\n".join([*lines, *_setup([trial])])


def sweep_opening(trials: Sequence[Trial], search: Sequence[Trial], list_trials: bool) -> str:
    """`search` has the trials that choose the learning rates first."""
    waves, images = split_into_waves(trials), sum(trial.stream.images for trial in trials)
    steps = counted(len({step_key(trial) for trial in trials}), "kind")
    lines = [f"{trial.name}: {_planned_steps(trial)}" for trial in trials] if list_trials else []
    if search:
        lines.append(f"Tuning   {len(search)} trials first, on {sum(trial.stream.images for trial in search):,} images")
    lines += [
        f"Sweep    {counted(len(trials), 'trial')} in {counted(len(waves), 'wave')}, with {steps} of step",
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
        domains = counted(len(stream.visits), "domain")
        lines += [
            f"Model    {config.model}, {config.dtype}{masked}, on {found['count']} × {found['kind']}",
            f"Input    {trial.model.layout.describe_inputs(config.data.preprocess)}",
            f"Data     {trial.catalog.description}{severity}: {stream.images:,} images in {domains}",
            f"Labels   {stream.labelling.how}",
            *([f"Check    {config.check_data}: {trial.check.stream.images:,} labelled images"] if trial.check else []),
            *(f"Note     {note}" for note in trial.notes),
            *([f"History  {describe_history(trial.provenance.history)}"] if trial.earlier else []),
        ]
    return list(dict.fromkeys(lines))


def run_closing(results: Results, workdir: str, others: Sequence[Results] = ()) -> str:
    """`others` are the runs beside this one that saw the same images. The verdict comes last."""
    lines = []
    if results["mean_top1"] is not None:
        lines += ["", text.about_scores(results), aligned(text.domain_rows(results))]
    if results["phases"]:
        lines += ["", aligned(text.phase_rows(results)), *(labelled("Note", one) for one in text.phase_notes(results))]
    lines += [*_unreadable(results), "", *text.health_lines(results.get("health"))]
    if results["status"] == "diverged":
        lines.append("Warning  The run diverged: its outputs or weights are not finite. Lower learning_rate.")
    if results["diagnostics"]:
        lines.append("Note     diagnostics.csv has each image's loss and gradient norm. They are not private.")
    history, comparison = results.get("history", {"stages": []}), results.get("comparison")
    earlier = [describe_history(history)] if len(history["stages"]) > (results["config"]["mode"] != "source") else []
    choosing = [text.cost_of_choosing(comparison)] if comparison and results["privacy"] else []
    lines += [labelled("Privacy", *_guarantee(results), *earlier, *choosing), *_caveats([results])]
    lines += [total_with(others, [results])] if others else []
    lines += [f"Report   {workdir.rstrip('/')}/{REPORT} (do not share)"] if "comparison" in results else []
    return "\n".join([*lines, *text.verdict_lines(results)])


def sweep_closing(trials: Sequence[Trial], results: Sequence[Results]) -> str:
    rows = [[trial.name, *_sweep_row(result)] for trial, result in zip(trials, results, strict=True)]
    table = aligned([["trial", "top-1", "source", "gain", "95% interval", "verdict", ""], *rows])
    kinds = dict.fromkeys(one["predictions"] for one in results if one["mean_top1"] is not None)
    about = [f"{'Top-1 is' if len(kinds) == 1 else 'Some are'} {text.TIMING[kind]}." for kind in kinds]
    about += ["The source, gain and verdict are on check_data."] * any(trial.check is not None for trial in trials)
    return "\n".join(["", table, *about, *_unreadable(results[0]), "", composition(results), *_caveats(results)])


def total_with(others: Sequence[Results], own: Sequence[Results]) -> str:
    return (
        f"Total    {counted(len(others), 'other run')} beside this one saw these images. {composition([*others, *own])}"
    )


def _caveats(results: Sequence[Results]) -> list[str]:
    found = (caveat for result in results for caveat in (result["privacy"] or {}).get("caveats", ()))
    return [f"Warning  {caveat}" for caveat in dict.fromkeys(found)]


def _trouble(results: Results) -> str:
    warns = (results.get("health") or {}).get("status") == "warning"
    return "diverged" if results["status"] == "diverged" else "health warning" * warns


def _guarantee(results: Results) -> list[str]:
    privacy, config = results["privacy"], results["config"]
    if privacy:
        photo = privacy["epsilon_per_photo"]
        return [
            f"ε = {rounded_up(privacy['epsilon'])} at δ = {privacy['delta']:g} covers the pixels of any one "
            f"{privacy['unit']} in the adapted model.",
            *(
                [f"That is ε = {rounded_up(photo)} per photo, since the stream shows each in several versions."]
                if photo
                else []
            ),
            "It does not cover the predictions or these scores: only model/ may be released.",
        ]
    if config["mode"] == "source":
        return ["This run did not adapt the model to the images. The predictions and scores are not private."]
    if (stages := results.get("history", {}).get("stages")) and stages[-1]["privacy"]:
        return ["No privacy guarantee: the source model had none."]
    cause = "noise_seed is set" if config["noise_seed"] is not None else "there is no noise"
    return [f"No privacy guarantee: {cause if config['mode'] == 'dp' else 'the mode is ' + config['mode']}."]


def _unreadable(results: Results) -> list[str]:
    files = [f"{entry['file']} ({entry['reason']})" for entry in results["unreadable"]]
    return [f"\n{len(files)} unreadable, with no prediction (see results.json): {listed(files, 3)}"] if files else []


def _sweep_row(results: Results) -> list[str]:
    top1, found = results["mean_top1"], results["config"]["mode"] != "source" and results.get("comparison")
    compared = (
        [
            f"{found['source_top1']:.2f}",
            f"{found['gain']:+.2f}",
            "{:+.1f} to {:+.1f}".format(*found["interval"]),
            found["verdict"],
        ]
        if found
        else [""] * 4
    )
    return ["-" if top1 is None else f"{top1:.2f}", *compared, _trouble(results)]

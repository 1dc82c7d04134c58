"""What the report says in words of each comparison."""

from dptta_jax.privacy.history import history_of
from dptta_jax.privacy.statement import rounded_up
from dptta_jax.reporting.collect import Comparison
from dptta_jax.reporting.protocol import has_severities
from dptta_jax.reporting.scores import gain
from dptta_jax.verdict.text import TIMING

_MOST_NOTES = 10


def title(comparison: Comparison) -> str:
    run = comparison.sample
    return f"{run['config']['setting'].capitalize()} adaptation on {run['data']['description']}"


def remarks(comparison: Comparison) -> list[str]:
    runs, said = comparison.runs, [_protocol(comparison)]
    if comparison.has_labels:
        said += _on_accuracy(comparison)
    else:
        said.append("The adapted images have no labels, so there is no accuracy on them.")
    if any(run["config"]["noise_seed"] is not None for run in runs):
        said.append("Some runs have seeded noise: their ε is nominal, and they have no guarantee.")
    said += _on_earlier_stages(comparison)
    notes = list(dict.fromkeys(f"Note: {note}" for run in runs for note in run.get("notes") or ()))
    more = [f"The runs' results.json have {len(notes) - _MOST_NOTES} more notes."] * (len(notes) > _MOST_NOTES)
    return [*said, *notes[:_MOST_NOTES], *more]


def _protocol(comparison: Comparison) -> str:
    run = comparison.sample
    config, data, domains = run["config"], run["config"]["data"], run["domains"]
    size = f" at {config['image_size']} pixels" if config["image_size"] else ""
    tags = [one["weights_tag"] for one in comparison.runs if one.get("weights_tag")]
    weights = [*tags[:1], run["weights_sha256"][:8], config["dtype"], f"{run['num_classes']} classes"]
    images = f"{sum(domain['images'] for domain in domains):,} images"
    parts = [
        f"Model {config['model']}{size} ({', '.join(weights)})",
        f"{images} in {len(domains)} domain{'s' * (len(domains) > 1)} ({run['data_sha256'][:8]})",
        *[f"severity {data['severity']}"] * has_severities(run),
        f"{data['order']} order, {'shuffled' if data['shuffle'] else 'sorted'}",
        f"{data['preprocess']} preprocessing",
        f"batch {config['batch_size']}.",
    ]
    return "; ".join(parts)


def _on_accuracy(comparison: Comparison) -> list[str]:
    most = max(map(len, comparison.arms.values()))
    said = [
        "Top-1 in percent" + (f": mean ± standard deviation over {most} runs." if most > 1 else ", from one run each.")
    ]
    said += [f"Predictions are {TIMING[kind]}." for kind in comparison.predictions]
    source = comparison.source
    if unpaired := sum(not gain([run], source) for run in comparison.runs):
        which = f"{unpaired} of these runs" if unpaired < len(comparison.runs) else "these runs"
        said.append(f"To see the gain of {which} over the source model, add runs of mode=source with their seeds.")
    if any(arm.variant for arm in comparison.arms):
        said.append("Where settings differ within a cell, the tables show each and the plots the best.")
    return said


def _on_earlier_stages(comparison: Comparison) -> list[str]:
    """The tables name a run by its own ε, which is not the model's if the source had been adapted before."""
    for run in comparison.runs:
        stages = (run.get("history") or {}).get("stages", [])
        if earlier := stages if run["config"]["mode"] == "source" else stages[:-1]:
            epsilon = history_of(earlier)["epsilon_in_all_stages"]
            how = (
                "with no guarantee, so these models have none"
                if epsilon is None
                else f"at ε = {rounded_up(epsilon)} in all"
            )
            return [f"The source model had been adapted before, {how}. The tables give the ε of this stage alone."]
    return []

"""Puts the tables and plots together: their files, and one self-contained page."""

import base64
import html
from collections.abc import Sequence

from dptta_jax.experiment.results import Results
from dptta_jax.experiment.summary import composition
from dptta_jax.reporting import formats, paper, plots
from dptta_jax.reporting.collect import Comparison, comparisons
from dptta_jax.reporting.tables import accuracy_table, corruption_table

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>Test-time adaptation report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
h2 { margin-top: 2.5rem; overflow-wrap: anywhere } img { max-width: 100% } .wide { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #ddd; white-space: nowrap }
.name { text-align: left } .score { text-align: right }
</style>
<h1>Test-time adaptation report</h1>"""


def report_files(results: Sequence[Results], unfinished: int) -> tuple[dict[str, bytes], str]:
    """The files by name, and the headline tables as Markdown."""
    notes = [f"Finished runs: {len(results)}." + (f" Not finished: {unfinished}." if unfinished else "")]
    notes.append(composition(results))
    page, text = [_HEAD, *map(_paragraph, notes)], list(notes)
    files, groups = {}, comparisons(results)
    for number, comparison in enumerate(groups, 1):
        suffix, title = f"-{number}" if len(groups) > 1 else "", _title(comparison)
        title, remarks = f"{number}. {title}" if suffix else title, _remarks(comparison)
        page += [f"<h2>{html.escape(title)}</h2>", *map(_paragraph, remarks)]
        text += [f"## {formats.escape_markdown(title)}", *map(formats.escape_markdown, remarks)]
        if comparison.sample["mean_top1"] is None:
            continue
        tables = {"accuracy": accuracy_table(comparison), "corruptions": corruption_table(comparison)}
        images = {"epsilon": plots.epsilon_plot(comparison), "stream": plots.stream_plot(comparison)}
        for name, table in tables.items():
            for extension, write in (("md", formats.as_markdown), ("csv", formats.as_csv), ("tex", formats.as_latex)):
                files[f"{name}{suffix}.{extension}"] = write(table).encode(errors="backslashreplace")
        files |= {f"{name}{suffix}.png": image for name, image in images.items()}
        text.append(formats.as_markdown(tables["accuracy"]))
        page += [
            formats.as_html(tables["accuracy"]),
            _figure("Accuracy against ε", images["epsilon"]),
            _figure("Accuracy along the stream", images["stream"]),
            "<h3>By corruption</h3>",
            formats.as_html(tables["corruptions"]),
        ]
    return files | {"index.html": "\n".join(page).encode(errors="backslashreplace")}, "\n\n".join(text)


def _title(comparison: Comparison) -> str:
    run = comparison.sample
    return f"{run['config']['setting'].capitalize()} adaptation on {run['data']['description']}"


def _remarks(comparison: Comparison) -> list[str]:
    run, arms = comparison.sample, comparison.arms
    config, data = run["config"], run["config"]["data"]
    size = f" at {config['image_size']} pixels" if config["image_size"] else ""
    images, shuffled = sum(domain["images"] for domain in run["domains"]), "shuffled" if data["shuffle"] else "sorted"
    protocol = [
        f"Model {config['model']}{size} ({run['weights_sha256'][:8]}, {config['dtype']}, {run['num_classes']} classes)",
        f"{images:,} images in {len(run['domains'])} domains ({run['data_sha256'][:8]})",
        f"severity {data['severity']}; {data['order']} order, {shuffled}",
        f"{data['preprocess']} preprocessing; batch {config['batch_size']}.",
    ]
    remarks = ["; ".join(protocol)]
    if run["mean_top1"] is None:
        return [*remarks, "These images have no labels, so there is no accuracy to show."]
    most = max(map(len, arms.values()))
    remarks.append(
        "Top-1 in percent" + (f": mean ± standard deviation over {most} runs." if most > 1 else ", from one run each.")
    )
    if any(arm.variant for arm in arms):
        remarks.append("Where settings differ within a cell, the tables show each and the plots the best.")
    if any(member["config"]["noise_seed"] is not None for runs in arms.values() for member in runs):
        remarks.append("Some runs have seeded noise: their ε is nominal, and they have no guarantee.")
    return remarks + [paper.CAVEAT] * paper.follows_the_paper(comparison)


def _paragraph(text: str) -> str:
    return f"<p>{html.escape(text)}</p>"


def _figure(title: str, png: bytes) -> str:
    return f'<h3>{title}</h3><img alt="{title}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'

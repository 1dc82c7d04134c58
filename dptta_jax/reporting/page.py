"""Puts the tables and plots together: their files, and one self-contained page."""

import base64
import functools
import html
from collections.abc import Callable, Sequence

from dptta_jax.experiment.results import Results
from dptta_jax.experiment.summary import composition
from dptta_jax.experiment.workdir import Workdir
from dptta_jax.reporting import formats, paper, plots, responses, tables
from dptta_jax.reporting.collect import Comparison, comparisons, read_workdirs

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
_KINDS = {"md": formats.as_markdown, "csv": formats.as_csv, "tex": formats.as_latex}
_RESPONSES = ("learning_rate", "clip_norm", "max_gradient_norm", "max_loss")
# A file's name, its heading, and what makes it: a table, a PNG, or None if the runs have nothing for it.
_PARTS: list[tuple[str, str, Callable[[Comparison], tables.Table | bytes | None]]] = [
    ("accuracy", "Accuracy", tables.accuracy_table),
    ("epsilon", "Accuracy against ε", plots.epsilon_plot),
    *((name, f"Accuracy against {name}", functools.partial(responses.response_plot, name)) for name in _RESPONSES),
    ("stability", "Accuracy in each round", responses.stability_plot),
    ("stream", "Accuracy along the stream", plots.stream_plot),
    ("clipping", "Per-sample clipping against none", plots.clipping_plot),
    ("corruptions", "By corruption", tables.corruption_table),
    ("diagnostics", "Diagnostics (not private)", tables.diagnostics_table),
    ("gradients", "Gradient norm against loss (not private)", plots.gradients_plot),
    ("time", "Time", tables.time_table),
    ("time", "Time by mode", plots.time_plot),
]


def write_report(locations: Sequence[str], folder: str | None = None) -> str:
    """Returns what to print. The default folder is report/ in the first workdir."""
    files, text = report_files(*read_workdirs(locations))
    if not folder:
        Workdir(locations[0]).remove("report")  # an earlier report may have had other protocols
    out = Workdir(folder or f"{locations[0].rstrip('/')}/report")
    for name, content in files.items():
        with out.writing(name) as path:
            path.write_bytes(content)
    return f"{text}\n\nThe page is {out.location}/index.html"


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
        for name, heading, make in _PARTS:
            part, stem = make(comparison), f"{name}{suffix}."
            if isinstance(part, bytes):
                files[stem + "png"] = part
                page.append(_figure(heading, part))
            elif part:
                files |= {stem + kind: write(part).encode(errors="backslashreplace") for kind, write in _KINDS.items()}
                page += [f"<h3>{heading}</h3>", formats.as_html(part)]
                text += [formats.as_markdown(part)] * (name != "corruptions")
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

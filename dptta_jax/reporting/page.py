"""Puts the tables and plots together: their files, and one self-contained page."""

import base64
import functools
import html
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from dptta_jax.errors import UserError, listed, printable
from dptta_jax.reporting import formats, plots, remarks, responses, score_tables, stream_plot
from dptta_jax.reporting.collect import Comparison, comparisons, read_workdirs
from dptta_jax.storage.results import Results, composition
from dptta_jax.storage.workdir import Workdir

_INDEX, _TITLE = "index.html", "<title>Test-time adaptation report</title>"
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>Test-time adaptation report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
h2 { margin-top: 2.5rem; overflow-wrap: anywhere } img { max-width: 100% } .wide { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #ddd; white-space: nowrap; text-align: left }
</style>
<h1>Test-time adaptation report</h1>"""
_KINDS = {"md": formats.as_markdown, "csv": formats.as_csv, "tex": formats.as_latex}
_RESPONSES = ("learning_rate", "clip_norm", "max_gradient_norm", "max_loss")
# A file's name, its heading, and what makes it: a table, a PNG, or None if the runs have nothing for it.
Part = tuple[str, str, Callable[[Comparison], score_tables.Table | bytes | None]]
_WITH_LABELS: list[Part] = [
    ("accuracy", "Accuracy", score_tables.accuracy_table),
    ("gain", "Gain over the source model, on the same images", score_tables.gain_table),
    ("epsilon", "Accuracy against ε", plots.epsilon_plot),
    ("gain", "Gain against ε", plots.gain_plot),
    *((name, f"Accuracy against {name}", functools.partial(responses.response_plot, name)) for name in _RESPONSES),
    ("stability", "Accuracy in each round", responses.stability_plot),
    ("stream", "Accuracy along the stream", stream_plot.stream_plot),
    ("clipping", "Per-sample clipping against none", plots.clipping_plot),
    ("corruptions", "Accuracy by domain", score_tables.domain_table),
    ("gain_by_domain", "Gain by domain", score_tables.domain_gain_table),
]
_ALWAYS: list[Part] = [
    ("check_gain", "Gain over the source model, on the check images", score_tables.check_gain_table),
    ("check_gain", "Gain on the check images against ε", plots.check_gain_plot),
    ("verdicts", "Runs that were better or worse than the source model", score_tables.verdict_table),
    ("phases", "Times that a run kept each phase's result, on average", score_tables.phase_table),
    ("health", "Health (needs no labels; not private)", score_tables.health_table),
    ("diagnostics", "Diagnostics (not private)", score_tables.diagnostics_table),
    ("gradients", "Gradient norm against loss (not private)", plots.gradients_plot),
    ("time", "Time", score_tables.time_table),
    ("time", "Time by mode", plots.time_plot),
]
_TOO_WIDE_TO_PRINT = ("corruptions", "gain_by_domain")


def write_report(locations: Sequence[str], folder: str | None = None) -> str:
    """Returns what to print. The default folder is report/ in the first workdir."""
    files, text = report_files(*read_workdirs(locations))
    out = Workdir(folder or f"{locations[0].rstrip('/')}/report")
    ours = _earlier_files(out, files)
    if foreign := [name for name in files if name not in ours and out.exists(name)]:
        raise UserError(
            f"{out.location} has files that no report wrote ({listed(foreign, 3)}). Move them, or give "
            "python -m dptta_jax.report another folder with --out."
        )
    for name in ours - set(files):  # an earlier report may have had other protocols
        out.remove(name)
    for name, content in files.items():
        with out.writing(name) as path:
            path.write_bytes(content)
    return f"{text}\n\nThe page is {printable(out.location)}/{_INDEX}"


def _earlier_files(out: Workdir, files: Collection[str]) -> set[str]:
    """Those that the page in `out` lists as its own. A page of ours with no list owns only what is written again."""
    page = out.read_bytes(_INDEX).decode(errors="replace") if out.exists(_INDEX) else ""
    if _TITLE not in page:
        return set()
    found = re.search(r'<meta name="files" content="((?:[\w-]+\.\w+ ?)*)">', page)
    return {_INDEX, *(found[1].split() if found else files)}


def report_files(results: Sequence[Results], unfinished: int) -> tuple[dict[str, bytes], str]:
    """The files by name, and the headline tables as Markdown."""
    results = _legible(list(results))
    notes = [f"Finished runs: {len(results)}." + (f" Not finished: {unfinished}." if unfinished else "")]
    notes.append(composition(results))
    page, text = list(map(_paragraph, notes)), list(notes)
    files, groups = {}, comparisons(results)
    for number, comparison in enumerate(groups, 1):
        suffix, title = f"-{number}" if len(groups) > 1 else "", remarks.title(comparison)
        title, said = f"{number}. {title}" if suffix else title, remarks.remarks(comparison)
        page += [f"<h2>{html.escape(title)}</h2>", *map(_paragraph, said)]
        text += [f"## {formats.escape_markdown(title)}", *map(formats.escape_markdown, said)]
        for name, heading, make in _WITH_LABELS * comparison.has_labels + _ALWAYS:
            part, stem = make(comparison), f"{name}{suffix}."
            if isinstance(part, bytes):
                files[stem + "png"] = part
                page.append(_figure(heading, part))
            elif part:
                files |= {stem + kind: write(part).encode() for kind, write in _KINDS.items()}
                page += [f"<h3>{heading}</h3>", formats.as_html(part)]
                text += [f"### {heading}", formats.as_markdown(part).rstrip()] * (name not in _TOO_WIDE_TO_PRINT)
    page.insert(0, _HEAD.replace(_TITLE, f'{_TITLE}<meta name="files" content="{" ".join(files)}">'))
    # The page is written first, so that a report that is cut short has listed its files.
    return {_INDEX: "\n".join(page).encode()} | files, "\n\n".join(text)


def _legible(value: Any) -> Any:
    """With escape codes, and the bytes of a file name that are not UTF-8, spelled out in all its text."""
    if isinstance(value, dict):
        return {_legible(key): _legible(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_legible(inner) for inner in value]
    return printable(value) if isinstance(value, str) else value


def _paragraph(text: str) -> str:
    return f"<p>{html.escape(text)}</p>"


def _figure(title: str, png: bytes) -> str:
    return f'<h3>{title}</h3><img alt="{title}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'

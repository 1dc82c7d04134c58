"""Writes a table as Markdown, CSV, LaTeX and HTML. Names come from users, so each format escapes them."""

import csv
import html
import io
import re
from collections.abc import Callable

from tabulate import tabulate

from dptta_jax.reporting.score_tables import Table
from dptta_jax.reporting.scores import Score
from dptta_jax.tables import as_text

_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "ε": r"$\varepsilon$",
    "σ": r"$\sigma$", "±": r"$\pm$",
}  # fmt: skip


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)


def as_markdown(table: Table) -> str:
    notes = "".join(f"- {escape_markdown(_one_line(note))}\n" for note in table.notes)
    return "\n".join(filter(None, [_laid_out(table, "pipe", escape_markdown), notes]))


def as_latex(table: Table) -> str:
    notes = "".join(f"% {_one_line(note)}\n" for note in table.notes)
    return _laid_out(table, "latex_raw", lambda text: text.translate(str.maketrans(_LATEX))) + notes


def as_html(table: Table) -> str:
    notes = "".join(f"<p>{html.escape(note)}</p>\n" for note in table.notes)
    return f'<div class="wide">{_laid_out(table, "unsafehtml", html.escape)}</div>\n{notes}'


def as_csv(table: Table) -> str:
    """A line for each cell, so that its numbers stay numbers."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*table.labels, "column", f"mean_{table.quantity}", "std", "runs", "diverged"])
    for labels, scores in table.rows:
        for column, cell in zip(table.columns, scores, strict=True):
            if cell:
                numbers = [round(cell.mean, 4), cell.spread and round(cell.spread, 4), cell.runs, cell.diverged]
                writer.writerow([*map(as_text, [*labels, column]), *numbers])
    return text.getvalue()


def _laid_out(table: Table, layout: str, escape: Callable[[str], str]) -> str:
    usual = max((cell.runs or 0 for _, scores in table.rows for cell in scores if cell), default=0)
    rows = [[*labels, *(_cell(cell, usual, table.style) for cell in scores)] for labels, scores in table.rows]
    header, *body = ([escape(_one_line(text)) for text in row] for row in ([*table.labels, *table.columns], *rows))
    sides = ["left"] * len(table.labels) + ["right"] * len(table.columns)
    return tabulate(body, header, layout, disable_numparse=True, colalign=sides) + "\n"


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _cell(cell: Score | None, usual_runs: int, style: str) -> str:
    if cell is None:
        return ""
    if cell.is_count:
        cell, style = (cell, ",.1f") if cell.spread else (cell._replace(spread=None), ",.0f")
    spread = "" if cell.spread is None else f" ± {cell.spread:{style.lstrip('+')}}"
    fewer = f" (n = {cell.runs})" if cell.runs not in (None, usual_runs) else ""
    return f"{cell.mean:{style}}{spread}{fewer}" + (f" ({cell.diverged} diverged)" if cell.diverged else "")

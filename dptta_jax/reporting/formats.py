"""Writes a table as Markdown, CSV, LaTeX and HTML. Names come from users, so each format escapes them."""

import csv
import html
import io
import re
from collections.abc import Callable

from dptta_jax.reporting.tables import Score, Table
from dptta_jax.tables import as_text

_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "ε": r"$\varepsilon$",
    "σ": r"$\sigma$", "±": r"$\pm$",
}  # fmt: skip


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)


def as_markdown(table: Table) -> str:
    header, *rows = _texts(table, escape_markdown)
    rule = ["---"] * len(table.labels) + ["---:"] * len(table.columns)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def as_latex(table: Table) -> str:
    header, *rows = (
        " & ".join(row) + r" \\" for row in _texts(table, lambda text: text.translate(str.maketrans(_LATEX)))
    )
    begin = rf"\begin{{tabular}}{{{'l' * len(table.labels)}{'r' * len(table.columns)}}}"
    return "\n".join([begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])


def as_html(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        kinds = ["name"] * len(table.labels) + ["score"] * len(table.columns)
        return (
            "<tr>"
            + "".join(f'<{tag} class="{k}">{cell}</{tag}>' for k, cell in zip(kinds, cells, strict=True))
            + "</tr>"
        )

    header, *rows = _texts(table, html.escape)
    return "\n".join(['<div class="wide"><table>', row(header, "th"), *(row(r, "td") for r in rows), "</table></div>"])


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


def _texts(table: Table, escape: Callable[[str], str]) -> list[list[str]]:
    usual = max((cell.runs or 0 for _, scores in table.rows for cell in scores if cell), default=0)
    rows = [[*labels, *(_cell(cell, usual, table.digits) for cell in scores)] for labels, scores in table.rows]
    return [[escape(" ".join(text.split())) for text in row] for row in ([*table.labels, *table.columns], *rows)]


def _cell(cell: Score | None, usual_runs: int, digits: int) -> str:
    if cell is None:
        return ""
    spread = "" if cell.spread is None else f" ± {cell.spread:.{digits}f}"
    fewer = f" (n = {cell.runs})" if cell.runs not in (None, usual_runs) else ""
    return f"{cell.mean:.{digits}f}{spread}{fewer}" + (f" ({cell.diverged} diverged)" if cell.diverged else "")

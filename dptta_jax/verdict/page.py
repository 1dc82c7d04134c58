"""`report.html`: one run's verdict, on a page that needs no other file. The template escapes all that it is given."""

from collections.abc import Mapping
from typing import Any

import jinja2

from dptta_jax.errors import printable
from dptta_jax.privacy.statement import rounded_up
from dptta_jax.verdict import text

REPORT = "report.html"


def report_page(results: Mapping[str, Any]) -> str:
    """`results` is as in `results.json`. What it lacks is left out."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("dptta_jax.verdict", "."),
        autoescape=True,
        undefined=jinja2.ChainableUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return printable(templates.get_template(REPORT).render(results, results=results, text=text, rounded_up=rounded_up))

"""Tables for a terminal."""

from collections.abc import Sequence

from tabulate import tabulate

from dptta_jax.errors import printable


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A text table: the first column to the left, the others to the right."""
    sides = ["left"] + ["right"] * (len(rows[0]) - 1)
    return tabulate(
        [list(map(printable, row)) for row in rows], tablefmt="plain", colalign=sides, disable_numparse=True
    )

"""Tables and lines for a terminal."""

from collections.abc import Sequence

from tabulate import tabulate

from dptta_jax.errors import printable


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A text table: the first column to the left, the others to the right."""
    sides = ["left"] + ["right"] * (len(rows[0]) - 1)
    return tabulate(
        [list(map(printable, row)) for row in rows], tablefmt="plain", colalign=sides, disable_numparse=True
    )


def labelled(label: str, *lines: str) -> str:
    """The label in the margin, and the lines beside it."""
    return f"{label:9}" + f"\n{'':9}".join(lines)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)

"""The one kind of error that users are meant to see."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message names the cause and the mend; the commands print it without a traceback."""


def listed(names: Iterable[object], most: int = 6) -> str:
    """Names for a message, cut short when there are many."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else all of them."""
    choices = list(choices)
    near = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {near[0]}?" if near else f"Choose from: {listed(choices, 24)}."


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]

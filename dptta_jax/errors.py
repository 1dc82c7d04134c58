"""The errors that users are meant to see, and help with their messages."""

import difflib
import re
from collections.abc import Iterable

# Controls but tab and newline, marks that reorder text, and the stand-ins for a file name's undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(ValueError):
    """Bad input. The message names the cause and the mend; the commands print it without a traceback."""


class NoImages(UserError):
    """A source has no image that can be read."""


class SourceLost(OSError):
    """The images' storage has failed, through no fault of a picture. A run stops, and resumes once it is back."""


class BadImage(ValueError):
    """One picture cannot be used, because of the bytes that it holds. It keeps its slot, and the run goes on."""


def printable(text: str) -> str:
    """Text that is safe on a terminal and in UTF-8: escape codes are spelled out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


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

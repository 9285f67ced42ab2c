"""Errors that a user can mend. Each message gives the place, the value and the fix."""

import difflib
from collections.abc import Iterable

from train_io.errors import printable, redact


class WdsprepError(Exception):
    """The run failed: exit status 1."""

    def __init__(self, *lines: str) -> None:
        super().__init__(printable(redact("\n".join(lines))))


class RecipeError(WdsprepError):
    """The recipe or the usage is wrong: exit status 2."""


def first_line(error: BaseException | None) -> str:
    """Of a library's message, which can run to pages."""
    return str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__


def closest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is probably a slip for."""
    by_folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None

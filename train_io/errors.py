"""The errors that reading a dataset can end in, and what their messages may show."""

import numbers
import re
from typing import Any

_URL = re.compile(r"(?P<scheme>\b[a-zA-Z][\w+.-]{0,20}://)(?:[^\s/@]+@)?(?P<place>[^\s?'\"]*)(?P<query>\?[^\s'\"]*)?")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class DatasetError(Exception):
    """A dataset is missing, damaged, out of reach, or not the one that was expected."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(redact(message)))


class NotFoundError(DatasetError):
    """A file does not exist."""


class DamagedError(DatasetError):
    """A file does not hold what was written."""


class UnreachableError(DatasetError):
    """A store kept failing for as long as we would wait. That says nothing about its files."""


class ChangedError(DatasetError):
    """A file was replaced while it was being read."""

    @classmethod
    def of(cls, url: str) -> "ChangedError":
        return cls(f"{url} has changed since this run began. Run the command again when it is complete")


def redact(text: str) -> str:
    """Remove the passwords and query strings, where signatures live, from every URL in `text`."""

    def public(url: re.Match[str]) -> str:
        query = url["query"] or ""
        return url["scheme"] + url["place"] + ("" if "=" in query else query)  # A bare "?" is a glob.

    return _URL.sub(public, text)


def printable(text: str) -> str:
    """Spell out control codes other than tab and newline, so that data cannot steer a terminal."""
    return _CONTROL.sub(lambda code: ascii(code[0])[1:-1], text)


def whole_number(name: str, value: Any, least: int) -> int:
    """`value` as an int, for an argument that must be one."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) < 1 << 64:
        raise ValueError(f"{name} is {value!r}. Give an int of at least {least}.")
    return int(value)

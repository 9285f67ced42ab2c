"""The steps of `clean`."""

import html
import html.entities
import re
from collections.abc import Sequence

import pyarrow as pa

from wdsprep.sources import strings

_ENTITY = re.compile(r"&(?:#[0-9]{1,8};|#[xX][0-9a-fA-F]{1,8};|(?P<name>\w{1,32};))")
_BEFORE_STOP = re.compile(r"(?<=\S) +(?=[,:]|\.(?!\w))")  # Not before .5 or .NET
_BEFORE_CONTRACTION = re.compile(r"(?<=\w) +(?='(?:s|t|d|m|re|ve|ll)\b(?!'))", re.IGNORECASE)
_QUOTE = re.compile(r"""(?<! )( *)(["'])(?=( *)(.?))""", re.DOTALL)


def unescape_html(text: str) -> str:
    """Undo complete entities only: `html.unescape` alone would also spoil a URL such as "?a=1&copy=2"."""

    def character(entity: re.Match[str]) -> str:
        return html.entities.html5.get(entity["name"], entity[0]) if entity["name"] else html.unescape(entity[0])

    return _ENTITY.sub(character, text)


def remove_punctuation_spaces(text: str) -> str:
    """Join , . : and closing quotes to the word before, and opening quotes to the word after."""
    text = _BEFORE_CONTRACTION.sub("", _BEFORE_STOP.sub("", text))
    pieces, copied = [], 0
    is_open = {'"': False, "'": False}
    for quote in _QUOTE.finditer(text):
        space_before, mark, space_after, following = quote.groups()
        preceding = text[quote.start() - 1 : quote.start()]
        follows_word = not space_before and preceding.strip() != "" and preceding not in "([{"
        precedes_word = not space_after and following.isalnum()
        if follows_word and precedes_word:  # An apostrophe.
            continue
        ends_text = not following or (following in ",.:;!?)" and not text.startswith("...", quote.end()))
        if precedes_word or not (follows_word or ends_text or is_open[mark]):
            if mark == "'" and not precedes_word and text.find(" '", quote.end()) < 0:  # It has no partner.
                if preceding == "s":  # the parents ' house
                    pieces.append(text[copied : quote.start()] + mark)
                    copied = quote.end()
                continue
            is_open[mark] = True
            pieces.append(text[copied : quote.end()])
            copied = quote.end() + len(space_after)
        else:
            is_open[mark] = False
            pieces.append(text[copied : quote.start()] + mark)
            copied = quote.end()
    return "".join(pieces) + text[copied:]


_STEPS = {"html": unescape_html, "punctuation_spaces": remove_punctuation_spaces}


def clean(texts: pa.LargeStringArray, steps: Sequence[str]) -> pa.LargeStringArray:
    if not steps:
        return texts
    values = texts.to_pylist()
    for step in steps:
        values = list(map(_STEPS[step], values))
    return strings.from_strings(values)

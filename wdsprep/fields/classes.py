"""The classes of a kept number: from what a row holds to its class's name, and from that to its number.

A class passes through the shuffle as the hash of its name, since under `classes: auto` its number is not known yet.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal

import numpy as np
import xxhash

from wdsprep.errors import RecipeError, closest

SourceNames = list[str] | None  # What a source's own numbers stand for, where its files say so.
NO_CLASS = "-1"  # As `datasets` marks a row without a label.


def meaning_of(name: str) -> str:
    """The same for the usual spellings of a whole number or a truth value, such as the 1.0 that pandas writes."""
    return name.lower() if name.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0+$", r"\1", name)


def hash_of(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode())


def is_numeral(name: str) -> bool:
    return bool(re.fullmatch(r"[+-]?\d+(\.\d+)?", name))


def loose_form(name: str) -> str:
    """The same for names that differ only in case, Unicode form, the mark between words, or a final full stop."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", folded).removesuffix(".")


class Numbering:
    """Classes in the order of their numbers."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self.hashes = np.array(list(map(hash_of, self.names)), np.uint64)
        self._by_hash = np.argsort(self.hashes)

    def numbers_of(self, hashes: np.ndarray) -> np.ndarray:
        return self._by_hash[np.searchsorted(self.hashes, hashes, sorter=self._by_hash)]


class Classes:
    """`listed` are the recipe's. Without any, they are those that the sources name."""

    def __init__(self, key: str, listed: list[str] | None, by_source: Sequence[SourceNames] = ()) -> None:
        self._by_source, self._are_listed = by_source, bool(listed)
        named = [names for names in by_source if names]
        self._names = listed or _widest(key, named)
        self.numbering = Numbering(name.strip() for name in self._names)
        self._known = set(self.numbering.names)
        self._by_meaning = {meaning_of(name): name for name in self.numbering.names}
        self._has_numbers = any(map(str.isdecimal, self._known))
        # A recipe may list the numbers of a column that has names. They are then those of the source with the most.
        lists_numbers = all(map(str.isdecimal, self._known)) and any(set(names) - self._known for names in named)
        self._numbers = {name: str(number) for number, name in enumerate(_widest(key, named))} if lists_numbers else {}

    def __bool__(self) -> bool:
        return bool(self._known)

    def __contains__(self, name: str) -> bool:
        return name in self._known

    def class_of(self, value: str, source_number: int) -> str | None:
        name = self._name_of(value, source_number)
        return name if name in self._known else self._by_meaning.get(meaning_of(name))

    def _names_of(self, source_number: int) -> SourceNames:
        return self._by_source[source_number] if self._by_source else None

    def _name_of(self, value: str, source_number: int) -> str:
        names = self._names_of(source_number) or (None if self._are_listed else self._names)
        number = meaning_of(value)
        if names and number.isdecimal() and int(number) < len(names):
            return self._numbers.get(names[int(number)], names[int(number)].strip())
        return value

    def fix_for(self, value: str, source_number: int, with_guess: bool) -> str:
        """For a value that has no class. A guess takes as long as a thousand good rows."""
        if (name := self._name_of(value, source_number)) != value:
            return f"It stands for {name}. Add that there"
        if value.isdecimal() and not self._has_numbers and self._are_listed:
            return "If the column holds the classes' numbers already, remove classes"
        guess = closest(value, self.numbering.names) if with_guess else None
        return f"Add it there, or correct it to {guess}" if guess else "Add it there"


class FoundClasses:
    """`classes: auto`: any name is one. Numerals come first, by their value, and then words, as Python sorts them."""

    def __init__(self, by_source: Sequence[SourceNames] = ()) -> None:
        self._by_source, self.numbering = by_source, Numbering([])
        self.add(name.strip() for names in by_source for name in names or [])

    def __contains__(self, name: str) -> bool:
        """Whether it is listed."""
        return False

    def add(self, names: Iterable[str]) -> None:
        if new := set(names).difference(self.numbering.names):
            self.numbering = Numbering(sorted([*self.numbering.names, *new], key=_sort_key))

    def class_of(self, value: str, source_number: int) -> str | None:
        name, names = meaning_of(value), self._by_source[source_number] if self._by_source else None
        if names and name.isdecimal() and int(name) < len(names):
            return names[int(name)].strip()
        return None if name in ("", NO_CLASS) else name

    def fix_for(self, value: str, source_number: int, with_guess: bool) -> str:
        return f"A blank or {NO_CLASS} is a class only where classes lists it"


def _sort_key(name: str) -> tuple[bool, Decimal, str]:
    return (False, Decimal(name), name) if is_numeral(name) else (True, Decimal(0), name)


def _widest(key: str, named: list[list[str]]) -> list[str]:
    widest = max(named, key=len, default=[])
    for names in named:
        if others := sorted(set(names) - set(widest)):
            raise RecipeError(
                f"{key}: one source has the class {others[0]}, and another has {', '.join(widest[:10])}. "
                "If they differ, list them all in classes; if not, give them one name with a map function."
            )
    return widest

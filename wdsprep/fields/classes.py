"""The classes of a kept number: from what a row holds to its number, by the class's name."""

import re
from collections.abc import Sequence

from wdsprep.errors import RecipeError, closest

SourceNames = list[str] | None  # What a source's own numbers stand for, where its files say so.


def meaning_of(name: str) -> str:
    """The same for the usual spellings of a whole number or a truth value, such as the 1.0 that pandas writes."""
    return name.lower() if name.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0+$", r"\1", name)


class Classes:
    """`listed` are the recipe's. Without any, they are those that the sources name."""

    def __init__(self, key: str, listed: list[str] | None, by_source: Sequence[SourceNames] = ()) -> None:
        self._by_source, self._are_listed = by_source, bool(listed)
        named = [names for names in by_source if names]
        self._names = listed or _widest(key, named)
        self.numbers = {name.strip(): number for number, name in enumerate(self._names)}
        self._numbers_by_meaning = {meaning_of(name): number for name, number in self.numbers.items()}
        self._has_numbers = any(map(str.isdecimal, self.numbers))
        # A recipe may list the numbers of a column that has names. They are then those of the source with the most.
        lists_numbers = all(map(str.isdecimal, self.numbers)) and any(
            set(names) - self.numbers.keys() for names in named
        )
        self._numbers = {name: str(number) for number, name in enumerate(_widest(key, named))} if lists_numbers else {}

    def number_of(self, value: str, source_number: int) -> int | None:
        name = self._name_of(value, source_number)
        return self.numbers.get(name, self._numbers_by_meaning.get(meaning_of(name)))

    def _names_of(self, source_number: int) -> SourceNames:
        return self._by_source[source_number] if self._by_source else None

    def _name_of(self, value: str, source_number: int) -> str:
        names = self._names_of(source_number) or (None if self._are_listed else self._names)
        number = meaning_of(value)
        if names and number.isdecimal() and int(number) < len(names):
            return self._numbers.get(names[int(number)], names[int(number)].strip())
        return value

    def fix_for(self, value: str, source_number: int, with_guess: bool) -> str:
        """For a value that has no number. A guess takes as long as a thousand good rows."""
        if (name := self._name_of(value, source_number)) != value:
            return f"It stands for {name}. Add that there"
        if value.isdecimal() and not self._has_numbers and self._are_listed:
            return "If the column holds the classes' numbers already, remove classes"
        guess = closest(value, self.numbers) if with_guess else None
        return f"Add it there, or correct it to {guess}" if guess else "Add it there"


def _widest(key: str, named: list[list[str]]) -> list[str]:
    widest = max(named, key=len, default=[])
    for names in named:
        if others := sorted(set(names) - set(widest)):
            raise RecipeError(
                f"{key}: one source has the class {others[0]}, and another has {', '.join(widest[:10])}. "
                "If they differ, list them all in classes; if not, give them one name with a map function."
            )
    return widest

"""Which back end runs each of a write's tokenizers."""

from collections.abc import Collection

from wdsprep.console import note
from wdsprep.errors import first_line
from wdsprep.tokenizing.backend import Backend, Reference
from wdsprep.tokenizing.guard import GuardedGigatoken
from wdsprep.tokenizing.resolve import ResolvedTokenizer
from wdsprep.tokenizing.word_table import WordTable

FAST_BACKENDS: list[type[Backend]] = [GuardedGigatoken, WordTable]  # The best first.


class BackendChoice:
    """For one attempt at a write. `failed` has the names of what earlier attempts found wrong.

    It loads each back end before the workers fork, so that they share it and errors come early.
    """

    def __init__(self, failed: Collection[str]) -> None:
        self.failed = failed
        self.fast_names: set[str] = set()  # Of those that it has chosen.

    def choose(self, tokenizer: ResolvedTokenizer, parse_specials: bool, what: str = "") -> Backend:
        """The first fast back end that suits the tokenizer, or else the reference."""
        passed_over, doing = "", f"Tokenizing {what}".rstrip()
        for fast in FAST_BACKENDS:
            has_failed = fast.name in self.failed
            reason = "an earlier attempt with it had a mismatch" if has_failed else fast.objection(tokenizer)
            if reason is None:
                try:
                    backend = fast.load(tokenizer, parse_specials)
                except Exception as error:
                    reason = f"it cannot load this tokenizer ({first_line(error)})"
                else:
                    self.fast_names.add(backend.name)
                    note(f"{doing} with {backend.name}.")
                    return backend
            passed_over += f"; not with {fast.name}: {reason}"
        backend = Reference.load(tokenizer, parse_specials)
        note(f"{doing} with {backend.name}{passed_over}.")
        return backend

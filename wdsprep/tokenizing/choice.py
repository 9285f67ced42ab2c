"""Which back end tokenizes a write."""

from collections.abc import Mapping

from wdsprep.console import note
from wdsprep.errors import first_line
from wdsprep.tokenizing.backend import Backend, Reference
from wdsprep.tokenizing.guard import GuardedGigatoken
from wdsprep.tokenizing.resolve import ResolvedTokenizer

FAST_BACKENDS: list[type[Backend]] = [GuardedGigatoken]  # The best first.


def choose_backend(tokenizer: ResolvedTokenizer, parse_specials: bool, refused: Mapping[str, str]) -> Backend:
    """The first fast back end that suits the tokenizer, or else the reference. `refused` has reasons, by name."""
    passed_over = ""
    for fast in FAST_BACKENDS:
        reason = refused.get(fast.name) or fast.objection(tokenizer)
        if reason is None:
            try:
                backend = fast.load(tokenizer, parse_specials)
                break
            except Exception as error:
                reason = f"it cannot load this tokenizer ({first_line(error)})"
        passed_over += f", and not {fast.name}: {reason}"
    else:
        backend = Reference.load(tokenizer, parse_specials)
    note(f"Tokenizing with {backend.name}{passed_over}.")
    return backend

"""A text and its `pair` in one sequence, as the tokenizer joins and truncates two texts."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from train_io.format.manifest import Field
from train_io.ragged import Ragged
from wdsprep.arrays import join_rows, truncate
from wdsprep.errors import RecipeError
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.special_tokens import without_specials
from wdsprep.fields.tokens import TokenField
from wdsprep.records import TokenColumns
from wdsprep.tokenizing.backend import Reference

_FIRST_PROBE, _SECOND_PROBE = "one two three", "four five six"


class _Span(NamedTuple):
    ids: list[int]
    types: list[int]


class _PairLayout(NamedTuple):
    """The special tokens before, between and after two texts, and the token type of each text."""

    prefix: _Span
    first_type: int
    middle: _Span
    second_type: int
    suffix: _Span


class PairedTokenField(TokenField):
    """For a recipe in which some source has a `pair`. The rows of the other sources are all of type 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.tokenizer is not None
        self._layout = layout = _find_layout(Reference.load(self.tokenizer, self.recipe.parses_specials))
        if self.eos and self.eos[0] not in layout.suffix.ids:
            suffix = _Span(layout.suffix.ids + self.eos, [*layout.suffix.types, layout.second_type])
            self._layout = layout = layout._replace(suffix=suffix)
        self._specials = len(layout.prefix.ids) + len(layout.middle.ids) + len(layout.suffix.ids)

    def per_token_fields(self, highest_id: int) -> list[Field]:
        """A model that takes no types would add them to its input as words, as GPT-2 does, or refuse them."""
        assert self.tokenizer is not None
        types = [Field("token_type_ids", "uint8")] if self.tokenizer.has_token_types else []
        return [*super().per_token_fields(highest_id), *types]

    def leaves_room_for_text(self) -> bool:
        return super().leaves_room_for_text() and self.mode.length >= self._specials + 2

    def from_candidates(self, candidates: Candidates) -> TokenColumns:
        return self._from_pairs(candidates) if "pair" in candidates.rendered else super().from_candidates(candidates)

    def _from_pairs(self, candidates: Candidates) -> TokenColumns:
        layout = self._layout
        first = without_specials(candidates.tokenize("text"), layout.prefix.ids, layout.middle.ids)
        second = without_specials(candidates.tokenize("pair"), layout.prefix.ids + layout.middle.ids, layout.suffix.ids)
        full_lengths = first.lengths + second.lengths + self._specials
        self._count_lengths(candidates, full_lengths, overflows=full_lengths > self.mode.length)
        candidates.truncated_tokens = np.maximum(full_lengths - self.mode.length, 0)
        first_room = self._room_for_first(first.lengths, second.lengths)
        first = truncate(first, first_room, self.truncation_side)
        second = truncate(second, self.mode.length - self._specials - first.lengths, self.truncation_side)
        self._check_stored_ids(candidates, join_rows(first, second))
        ids = join_rows(layout.prefix.ids, first, layout.middle.ids, second, layout.suffix.ids)
        first_types, second_types = _all(first, layout.first_type), _all(second, layout.second_type)
        types = join_rows(layout.prefix.types, first_types, layout.middle.types, second_types, layout.suffix.types)
        candidates.drop(ids.lengths == 0, "blank")
        return replace(self.learnt_whole(ids), types=types)

    def _room_for_first(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Tokens go from the longer text. Where both lose some, the two kinds of tokenizer differ on the odd one."""
        assert self.tokenizer is not None
        room = self.mode.length - self._specials
        gets_odd_one = first > second if self.tokenizer.json else True
        return np.maximum(room - second, np.where(gets_odd_one, room - room // 2, room // 2))

    def _finish(
        self, candidates: Candidates, ids: Ragged, loss: Ragged | None, prefix: list[int], suffix: list[int]
    ) -> TokenColumns:
        tokens = super()._finish(candidates, ids, loss, prefix, suffix)
        return replace(tokens, types=_all(tokens.ids, 0))


def _all(ids: Ragged, token_type: int) -> Ragged:
    return Ragged(np.full(len(ids.values), token_type, np.uint8), ids.offsets)


def _find_layout(reference: Reference) -> _PairLayout:
    first, second = reference.encode_text(_FIRST_PROBE), reference.encode_text(_SECOND_PROBE)
    if reference.rust:
        encoding = reference.rust.encode(_FIRST_PROBE, _SECOND_PROBE)
        ids, types = encoding.ids, encoding.type_ids
    else:
        encoding = reference.python(_FIRST_PROBE, _SECOND_PROBE, return_token_type_ids=True)
        ids, types = encoding["input_ids"], encoding["token_type_ids"]
    first_start = _start_of(first, ids, 0)
    second_start = None if first_start is None else _start_of(second, ids, first_start + len(first))
    if first_start is None or second_start is None or len(types) != len(ids):
        raise RecipeError(
            f"{reference.tokenizer.name} does not join two texts with special tokens alone. "
            'Remove pair, and join them in text, as in "{premise}\\n{hypothesis}".'
        )

    def stretch(start: int, end: int) -> _Span:
        return _Span(ids[start:end], types[start:end])

    middle, suffix = stretch(first_start + len(first), second_start), stretch(second_start + len(second), len(ids))
    return _PairLayout(stretch(0, first_start), types[first_start], middle, types[second_start], suffix)


def _start_of(part: list[int], whole: list[int], earliest: int) -> int | None:
    return next((at for at in range(earliest, len(whole)) if whole[at : at + len(part)] == part), None)

"""A kept sequence of tokens: a text, a prompt and its target, or a chat, made as the row's main one is."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
import pydantic

from train_io.format.manifest import Field, Summary, kept_member
from wdsprep.errors import RecipeError
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.kind import KeptField
from wdsprep.fields.tokens import TokenField
from wdsprep.modes import MODES
from wdsprep.modes.mode import token_members
from wdsprep.recipe.schema import KeptSection
from wdsprep.recipe.values import Length, Overflow, Section, Strings
from wdsprep.records import Columns, Records, TokenColumns
from wdsprep.tokenizing.backend import Reference
from wdsprep.tokenizing.resolve import ResolvedTokenizer

_TRUNCATED = 1  # The value of `is_truncated` that is counted.


class _Parts(Section):
    prompt: str | None = None
    target: str | None = None
    messages: Strings | None = None


def _checked_parts(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if set(value) not in ({"prompt", "target"}, {"messages"}):
        raise ValueError("it must be a template, have a prompt and a target, or have messages")
    return _Parts.model_validate(value)


class SequenceField(KeptField):
    class Settings(KeptSection):
        may_be_blank, may_be_labels, holds_tokens = False, True, True

        tokens: Annotated[str | _Parts, pydantic.BeforeValidator(_checked_parts)]
        length: Length | None = None  # Default: sequence.length.
        overflow: Overflow | None = None  # Default: sequence.overflow.

        def templates(self, key: str) -> dict[str, str]:
            if isinstance(self.tokens, str):
                return {key: self.tokens}
            parts = self.tokens.model_dump(include={"prompt", "target"}, exclude_none=True)
            return {f"{key}.tokens.{part}": template for part, template in parts.items()}

        @property
        def message_columns(self) -> list[str]:
            return [] if isinstance(self.tokens, str) else self.tokens.messages or []

    def __init__(self, name: str, settings: Settings, tokens: TokenField) -> None:
        super().__init__(name, settings, tokens)
        if tokens.recipe.sequence_settings.prompt_length and not isinstance(settings.tokens, str):
            raise RecipeError(
                f"{self.key} has no slots for its prompt, so it would be cut otherwise than the main one. "
                "Remove sequence.prompt_length."
            )
        length = settings.length or tokens.mode.length
        self.sequence = msgspec.structs.replace(tokens.mode.sequence, length=length, prompt_length=None)
        self._mode = MODES[self.sequence.mode](self.sequence)
        is_target = name == "labels" and isinstance(settings.tokens, str)
        tokenizer = _for_targets(tokens.tokenizer) if is_target else tokens.tokenizer
        self._own_tokens = _KeptTokenField(tokens.recipe, self._mode, tokenizer, self.key, bool(settings.length))
        self._own_tokens.overflow = settings.overflow or self._own_tokens.overflow
        self._own_tokens.has_loss_mask = not isinstance(settings.tokens, str)
        if not self._own_tokens.leaves_room_for_text():
            raise RecipeError(f"{self.key}.length is {length}, and special tokens leave no room for text. Raise it.")

    def stored_fields(self) -> list[Field]:
        stored = self._own_tokens.stored_fields(0)
        return [msgspec.structs.replace(field, name=kept_member(self.name, field.name)) for field in stored]

    def to_columns(self, candidates: Candidates) -> Columns:
        tokenizer, recipe = self._own_tokens.tokenizer, self.tokens.recipe
        backend = Reference.load(tokenizer, recipe.parses_specials) if tokenizer and tokenizer.encodes_targets else None
        own = candidates.for_kept_sequence(self.key, backend)
        own.compose_text(recipe, self._mode.length)
        tokens = own.tokens = self._own_tokens.from_candidates(own)
        columns = tokens.to_columns() | {"is_truncated": own.truncated_tokens > 0}
        return {f"{self.key}.{name}": column for name, column in columns.items()}

    def to_members(self, columns: Columns) -> Columns:
        records = self._records(columns)
        return self._named(self._mode.to_rows(records, 0, len(records)))

    def member_outlines(self, columns: Columns) -> Columns:
        return self._named(token_members(self._records(columns)))

    def _records(self, columns: Columns) -> Records:
        own = {name.removeprefix(f"{self.key}."): column for name, column in columns.items()}
        count = len(own["ids"])
        return Records(TokenColumns.from_columns(own), {}, np.zeros(count, np.uint16), np.ones(count, bool))

    def _named(self, members: Columns) -> Columns:
        return {kept_member(self.name, name): values for name, values in members.items() if name != "source"}

    def count(self, columns: Columns) -> Mapping[float, int]:
        return {_TRUNCATED: int(columns[f"{self.key}.is_truncated"].sum())}

    def summary(self, counts: Mapping[float, int]) -> Summary:
        return Summary(truncated_rows=counts.get(_TRUNCATED, 0))


def _for_targets(tokenizer: ResolvedTokenizer | None) -> ResolvedTokenizer | None:
    if tokenizer and tokenizer.target.fault:
        raise RecipeError(
            f"keep.labels: {tokenizer.name} cannot tokenize a target, as {tokenizer.target.fault}. Load it with "
            "AutoTokenizer.from_pretrained(name, src_lang=..., tgt_lang=...), save_pretrained it, and name that folder."
        )
    return tokenizer and tokenizer.for_targets()


class _KeptTokenField(TokenField):
    @property
    def _has_targets(self) -> bool:
        return f"{self.key}.tokens.target" in self.recipe.templates_of(next(iter(self.recipe.sources.values())))

    def _count_lengths(self, candidates: Candidates, full_lengths: np.ndarray, overflows: np.ndarray) -> None:
        """The manifest's histogram of lengths is the main sequence's."""
        self._drop_overflows(candidates, overflows)

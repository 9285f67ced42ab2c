"""The row's sequence of tokens: a text, a prompt and its target, or a chat, truncated and with special tokens."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from train_io.format.manifest import Dtype, Field
from train_io.ragged import Ragged, offsets_of
from wdsprep.arrays import emptied, join_rows, truncate
from wdsprep.counts import Finding, Tally
from wdsprep.errors import RecipeError
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.special_tokens import OwnSpecials, has_id_at, without_specials
from wdsprep.modes import Mode
from wdsprep.recipe.schema import Recipe
from wdsprep.records import TokenColumns
from wdsprep.tokenizing.backend import Reference
from wdsprep.tokenizing.resolve import ResolvedTokenizer

if TYPE_CHECKING:
    from wdsprep.tokenizing.chats.batches import EncodedChats


def narrowest_dtype(highest: int) -> Dtype:
    return "uint8" if highest < 1 << 8 else "uint16" if highest < 1 << 16 else "uint32"


@dataclass
class TokenField:
    recipe: Recipe
    mode: Mode
    tokenizer: ResolvedTokenizer | None  # Token files need none.
    key: str | None = None  # That of a kept sequence.
    has_own_length: bool = False  # A kept sequence that is given one is meant to be cut there.

    def __post_init__(self) -> None:
        tokenizer, sources = self.tokenizer, self.recipe.sources.values()
        self.prefix = tokenizer.prefix if tokenizer else []
        self.own_suffix = tokenizer.suffix if tokenizer else []
        # What the recipe appends to a plain text, and to a target: one id, or none.
        self.eos = self._eos(by_default=self.mode.ends_documents_with_eos)
        self.target_eos = self._eos(by_default=self._has_targets)
        self.suffix, self.target_suffix = self._suffix_with(self.eos), self._suffix_with(self.target_eos)
        self.truncation_side = tokenizer.truncation_side if tokenizer else "right"
        self.overflow = self.recipe.sequence_settings.overflow
        self.highest_id = tokenizer.highest_id if tokenizer else 0
        self.has_loss_mask = any(source.messages or source.prompt is not None for source in sources)
        may_be_wide = self.highest_id >= 1 << 16 or any(source.tokens for source in sources)
        self.column_dtype = np.dtype(np.uint32 if may_be_wide else np.uint16)

    @property
    def _has_targets(self) -> bool:
        return any(source.prompt is not None for source in self.recipe.sources.values())

    def _eos(self, by_default: bool) -> list[int]:
        """Where a tokenizer names none, the token that it ends texts with counts as one, such as BERT's [SEP]."""
        tokenizer, setting = self.tokenizer, self.recipe.sequence_settings.eos
        if tokenizer is None or not (by_default if setting is None else setting):
            return []
        if tokenizer.eos_id is None and not tokenizer.suffix:
            raise RecipeError(f"{tokenizer.name} has no eos token to end documents with. Set sequence.eos: false.")
        return tokenizer.suffix[-1:] if tokenizer.eos_id is None else [tokenizer.eos_id]

    def _suffix_with(self, eos: list[int]) -> list[int]:
        """mBART has its language after its eos."""
        return self.own_suffix + [id_ for id_ in eos if id_ not in self.own_suffix]

    @functools.cached_property
    def bos_id(self) -> int | None:
        if self.tokenizer is None or "bos_token" not in self.tokenizer.named_tokens:
            return None
        reference = Reference.load(self.tokenizer, True)  # The one that chats have loaded.
        return reference.token_id(self.tokenizer.named_tokens["bos_token"])

    def stored_fields(self, highest_id: int) -> list[Field]:
        """`highest_id` is the highest in the data, which token files can have above the tokenizer's."""
        return self.mode.stored_fields(self.per_token_fields(highest_id))

    def per_token_fields(self, highest_id: int) -> list[Field]:
        ids = Field("input_ids", narrowest_dtype(max(highest_id, self.highest_id)))
        return [ids, Field("loss_mask", "uint8")] if self.has_loss_mask else [ids]

    def leaves_room_for_text(self) -> bool:
        limit = self.mode.token_limit(self.has_loss_mask)
        return limit is None or limit > len(self.prefix) + max(len(self.suffix), len(self.target_suffix))

    def from_candidates(self, candidates: Candidates) -> TokenColumns:
        if candidates.chats is not None:
            return self.from_chats(candidates, candidates.chats)
        if "prompt" in candidates.rendered:
            return self.from_prompts(candidates)
        return self.from_ids(candidates, candidates.tokenize("text"))

    def from_prompts(self, candidates: Candidates) -> TokenColumns:
        """The prompt and the target are tokenized as one text, and a token that reaches past the prompt is learnt."""
        assert self.tokenizer is not None
        ids, prompt_ids = candidates.tokenize("text"), candidates.tokenize("prompt")
        token_chars = Reference.load(self.tokenizer, self.recipe.parses_specials).token_lengths
        char_offsets = offsets_of(token_chars[ids.values])
        prompt_ends = char_offsets[ids.offsets[:-1]] + prompt_ids.sums(token_chars[prompt_ids.values])
        in_target = char_offsets[1:] > np.repeat(prompt_ends, ids.lengths)
        loss = Ragged(in_target.view(np.uint8), ids.offsets)
        own = OwnSpecials.find(ids, self.prefix, self.target_suffix)
        return self._finish(candidates, own.removed_from(ids), own.removed_from(loss), self.prefix, self.target_suffix)

    def from_chats(self, candidates: Candidates, chats: "EncodedChats") -> TokenColumns:
        """A template places the special tokens itself."""
        ids, loss = chats.ids, chats.loss
        if self.bos_id is not None:
            start = np.zeros(len(ids), np.int64)
            is_doubled = has_id_at(ids, start, self.bos_id) & has_id_at(ids, start + 1, self.bos_id)
            ids, loss = (truncate(each, each.lengths - is_doubled, "left") for each in (ids, loss))
        # It gets an eos where nothing else stops its last answer, or where the recipe asks for one outright.
        is_wanted = chats.needs_eos | bool(self.recipe.sequence_settings.eos)
        if is_wanted.any() and (eos := self._eos(by_default=True)):
            gets_none = ~is_wanted | has_id_at(ids, ids.lengths - 1, eos[0])
            ids = join_rows(ids, emptied(Ragged.from_matrix(np.full((len(ids), 1), eos, ids.values.dtype)), gets_none))
            loss = join_rows(loss, emptied(Ragged.from_matrix(chats.needs_eos[:, None].view(np.uint8)), gets_none))
        return self._finish(candidates, ids, loss, [], [])

    def from_ids(self, candidates: Candidates, ids: Ragged) -> TokenColumns:
        """From the ids of plain texts, to which no special tokens have been added."""
        return self._finish(candidates, without_specials(ids, self.prefix, self.suffix), None, self.prefix, self.suffix)

    def learnt_whole(self, ids: Ragged) -> TokenColumns:
        """Plain text has a loss mask only to line up with the prompts and chats of other sources."""
        loss = Ragged(np.ones(len(ids.values), np.uint8), ids.offsets) if self.has_loss_mask else None
        return TokenColumns(ids.astype(self.column_dtype), loss)

    def _finish(
        self, candidates: Candidates, ids: Ragged, loss: Ragged | None, prefix: list[int], suffix: list[int]
    ) -> TokenColumns:
        """Truncate or drop what is too long, apply the filters on tokens, and add the special tokens."""
        specials, length = len(prefix) + len(suffix), self.mode.length
        full_lengths = ids.lengths + candidates.truncated_tokens + specials
        self._count_lengths(candidates, full_lengths, overflows=full_lengths > length)
        if limit := self.mode.token_limit(has_answer=loss is not None):
            candidates.truncated_tokens = np.maximum(full_lengths - limit, 0)
            ids = truncate(ids, limit - specials, self.truncation_side)
            loss = None if loss is None else truncate(loss, limit - specials, self.truncation_side)
        self._check_stored_ids(candidates, ids)
        ids = join_rows(prefix, ids.astype(self.column_dtype), suffix)
        if loss is None:
            candidates.drop(ids.lengths == 0, "blank")
            return self.learnt_whole(ids)

        candidates.drop(loss.sums(loss.values) == 0, "nothing_to_learn")
        # An answer that was cut off must not teach the model to stop there.
        has_its_end = (candidates.truncated_tokens == 0) | (self.truncation_side == "left")
        suffix_loss = np.repeat(has_its_end[:, None], len(suffix), axis=1).view(np.uint8)
        return TokenColumns(ids, join_rows([0] * len(prefix), loss, Ragged.from_matrix(suffix_loss)))

    def _count_lengths(self, candidates: Candidates, full_lengths: np.ndarray, overflows: np.ndarray) -> None:
        candidates.tally.count_lengths(full_lengths[candidates.kept], self.mode.length)
        self._drop_overflows(candidates, overflows)

    def _drop_overflows(self, candidates: Candidates, overflows: np.ndarray) -> None:
        if self.overflow == "drop":
            candidates.drop(overflows, "overflow")

    def count_lost_tokens(self, tally: Tally, ids: Ragged, truncated: int = 0) -> None:
        """`ids` are those that truncation has left."""
        among = f"tokens of {self.key}" if self.key else "tokens"
        tally.count_total(f"stored {among}", len(ids.values))
        if not self.has_own_length:
            other_modes = "" if self.key else ", use mode: pack or fit for plain text,"
            problem = f"are cut off. Raise sequence.length{other_modes} or write sequence.overflow: truncate."
            tally.count_total(among, len(ids.values) + truncated)
            tally.count_finding(Finding("truncation", problem, among), truncated)
        if self.tokenizer and self.tokenizer.unknown_id is not None:
            unknown = np.count_nonzero(ids.values == self.tokenizer.unknown_id)
            problem = "are the unknown token, as the tokenizer cannot spell their text. Use one for its language."
            tally.count_finding(Finding("unknown_tokens", problem, f"stored {among}"), unknown)

    def _check_stored_ids(self, candidates: Candidates, ids: Ragged) -> None:
        """Those that truncation has left, without special tokens."""
        kept = candidates.kept
        self.count_lost_tokens(candidates.tally, emptied(ids, ~kept), int(candidates.truncated_tokens[kept].sum()))
        if size := self.recipe.filter.vocab_size:
            candidates.drop(ids.sums(ids.values >= size) > 0, "vocab_size")


class NoTokenField(TokenField):
    """For a recipe without a sequence. Its records have no ids, and its rows no field for them."""

    def per_token_fields(self, highest_id: int) -> list[Field]:
        return []

    def from_candidates(self, candidates: Candidates) -> TokenColumns:
        return TokenColumns(Ragged.from_matrix(np.zeros((candidates.count, 0), self.column_dtype)))


class SlottedTokenField(TokenField):
    """With `prompt_length`: the prompt and the target are tokenized and truncated apart."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.has_loss_mask = False  # The slots say what is learnt.
        prompt_slots = self.recipe.sequence_settings.prompt_length or 0
        self._prompt_room = prompt_slots - len(self.prefix) - len(self.own_suffix)
        self._target_room = self.mode.length - prompt_slots - len(self.target_eos)

    def leaves_room_for_text(self) -> bool:
        return min(self._prompt_room, self._target_room) > 0

    def from_prompts(self, candidates: Candidates) -> TokenColumns:
        prompts = without_specials(candidates.tokenize("prompt"), self.prefix, self.own_suffix)
        targets = without_specials(candidates.tokenize("target"), [], self.target_eos)
        text_lengths, is_cut = prompts.lengths + targets.lengths, targets.lengths > self._target_room
        prompts = truncate(prompts, self._prompt_room, self.truncation_side).astype(self.column_dtype)
        targets = truncate(targets, self._target_room, self.truncation_side).astype(self.column_dtype)
        candidates.truncated_tokens = text_lengths - prompts.lengths - targets.lengths
        prompt_specials = len(self.prefix) + len(self.own_suffix)
        full_lengths = text_lengths + prompt_specials + len(self.target_eos)
        self._count_lengths(candidates, full_lengths, overflows=candidates.truncated_tokens > 0)
        self._check_stored_ids(candidates, join_rows(prompts, targets))
        candidates.drop(targets.lengths == 0, "nothing_to_learn")
        ids = join_rows(self.prefix, prompts, self.own_suffix, targets, self.target_eos)
        if self.truncation_side == "right":  # All of a target's slots are learnt, so one that was cut off gets no eos.
            ids = truncate(ids, ids.lengths - len(self.target_eos) * is_cut)
        return TokenColumns(ids, prompt_lengths=prompts.lengths + prompt_specials)

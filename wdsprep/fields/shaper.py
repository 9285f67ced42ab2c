"""Documents to records: each is filtered, and gets its tokens and its other fields."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from train_io.ragged import Ragged
from wdsprep.arrays import from_arrow, to_strings
from wdsprep.blobs.column import fetch_blobs
from wdsprep.counts import EXAMPLES_A_REASON, Tally
from wdsprep.fields.candidates import Candidates, dropped_example
from wdsprep.fields.digests import Digests, digests_of, near_signatures, sum_of_hashes
from wdsprep.fields.own_text import OWN_PROMPTS, OWN_WORDS, OwnText
from wdsprep.fields.preferences import drop_spoilt_pairs, without_shared_answers
from wdsprep.fields.row_blobs import first_images
from wdsprep.fields.row_spec import RowSpec
from wdsprep.fields.text_checks import TextChecks
from wdsprep.recipe.values import TRAIN
from wdsprep.records import Columns, KeyedRecords, TokenColumns
from wdsprep.sources import Documents
from wdsprep.tokenizing.backend import Backend, Reference

_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))  # What str.strip removes.


@dataclass
class Shaper:
    """Shapes the documents of the source `source_name`, and counts in `tally` those that it drops."""

    spec: RowSpec
    backend: Backend | None
    source_name: str
    tally: Tally

    def __post_init__(self) -> None:
        self.recipe, self.source = self.spec.recipe, self.spec.recipe.sources[self.source_name]
        self._source_number = list(self.recipe.sources).index(self.source_name)
        self._examples_noted: Counter[str] = Counter()
        self._own_text = OwnText(self.recipe, self.source_name)
        checked = self.backend
        if checked and checked.tokenizer.own_json and self.source.messages:
            # The pipelines are compared as the recipe says, and the back end of chats always parses control tokens.
            checked = Reference.load(checked.tokenizer, self.recipe.parses_specials)
        self._checks = TextChecks(checked, self.tally) if checked else None

    def shape(self, documents: Documents) -> KeyedRecords:
        self.tally.add(self._counts_of(documents))
        candidates = self._candidates(documents)
        candidates.compose_text(self.recipe, self.spec.mode.length)
        if least := self.recipe.filter.min_chars:
            chats = candidates.chats
            chars = chats.content_chars if chats else _stripped_lengths(candidates.rendered["text"])
            candidates.drop(chars < least, "min_chars")
        fields: Columns = {}
        for field in self.spec.fields:
            fields |= field.to_columns(candidates)
        if self.spec.sequence:
            self._check_texts(candidates, "texts")
        for key, sequence in candidates.kept_sequences.items():
            self._check_texts(sequence, f"texts of {key}")
        tokens = candidates.tokens = self.spec.tokens.from_candidates(candidates)
        drop_spoilt_pairs(candidates, self.spec.tokens.truncation_side, self.spec.sequence is not None)
        self._note_examples(candidates)
        labels = self._label_hashes(fields)
        signatures = self._signatures(documents, candidates, labels) if self.recipe.near else None
        prompts = self._own_text.prompts(documents) if self.recipe.holdout else None
        digests = digests_of(candidates, self.recipe, prompts, labels) if self.recipe.needs_digests else None
        if self.recipe.decontaminate and self.source.into == TRAIN:
            fields[OWN_WORDS] = self._own_text.sentences(documents)
            if (short_prompts := self._own_text.short_prompts(documents)) is not None:
                fields[OWN_PROMPTS] = short_prompts
        return self.records(candidates, tokens, fields, digests, signatures)

    def _counts_of(self, documents: Documents) -> Tally:
        return Tally(
            read=documents.count + documents.dropped.total(),
            dropped=documents.dropped,
            bad_rows=documents.bad_rows,
            findings=documents.findings,
            totals={"rows": documents.count},
            empty_rows=documents.empty_rows,
            has_side_files=bool(self.source.map) or documents.names_files,
            sum_of_row_hashes=sum_of_hashes(documents) if self.source.map or documents.blobs else 0,
            blanks=documents.blanks,
            filled=documents.filled,
        )

    def _label_hashes(self, fields: Columns) -> np.ndarray | None:
        hashes = [each for field in self.spec.fields if (each := field.label_hashes(fields)) is not None]
        return np.bitwise_xor.reduce(hashes) if hashes else None

    def _signatures(self, documents: Documents, candidates: Candidates, labels: np.ndarray | None) -> np.ndarray:
        values = self._own_text.values(documents)
        return near_signatures(candidates, self.recipe, values, self._own_text.has_fixed_words, labels)

    def _candidates(self, documents: Documents) -> Candidates:
        candidates = Candidates(documents.count, self.source, self.backend, self.tally, documents.locate)
        candidates.source_number, candidates.takes_chat_shortcuts = self._source_number, self.spec.takes_chat_shortcuts
        candidates.rendered = {key: from_arrow(texts) for key, texts in documents.texts.items()}
        candidates.found_blobs, candidates.stored_chats = documents.blobs, without_shared_answers(documents.chats)
        return candidates

    def records(
        self,
        candidates: Candidates,
        tokens: TokenColumns,
        fields: Columns,
        digests: Digests | None,
        signatures: np.ndarray | None,
    ) -> KeyedRecords:
        """The candidates that are kept. Their ordinals and keys are their numbers among the candidates."""
        ordinals = np.arange(candidates.count, dtype=np.uint64)
        every = KeyedRecords(
            tokens=tokens,
            fields=fields,
            source=np.full(candidates.count, self._source_number, np.uint16),
            starts_document=np.ones(candidates.count, bool),
            truncated_tokens=candidates.truncated_tokens,
            ordinal=ordinals,
            sort_key=ordinals,
            digest=digests.whole if digests and self.recipe.needs_digests else None,
            holdout_hash=digests.for_holdout if digests else None,
            signature=signatures,
        )
        return every.select(candidates.kept)

    def _check_texts(self, candidates: Candidates, among: str) -> None:
        assert self._checks is not None
        if candidates.chats:  # Only the chat encoder can tell a message's control tokens from the template's.
            self._checks.compare_pipelines(candidates.texts("text"))
            return
        self._checks.check_plain(candidates.texts("text"), among)
        if "pair" in candidates.rendered:
            self._checks.check_plain(candidates.texts("pair"), "pairs")

    def _note_examples(self, candidates: Candidates) -> None:
        """The first rows that this shaper drops for each reason, however they were divided into batches."""
        first_drops = [(row, reason) for reason, rows in candidates.drops for row in rows[:EXAMPLES_A_REASON].tolist()]
        for row, reason in sorted(first_drops):
            if self._examples_noted[reason] < EXAMPLES_A_REASON:
                self._examples_noted[reason] += 1
                blob = first_images(candidates, self.recipe)[row]
                image = next(fetch_blobs([blob], self.source)) if blob else None
                text = candidates.own_texts(self.recipe).row(row)
                self.tally.add_examples([dropped_example(reason, candidates.origin(row), text, image)])


def _stripped_lengths(texts: Ragged) -> np.ndarray:
    return np.from_dlpack(pc.utf8_length(pc.utf8_trim(to_strings(texts), _SPACES)))

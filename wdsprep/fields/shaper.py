"""Documents to records: each is filtered, and gets its tokens and its other fields."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc
import xxhash

from train_io.ragged import Ragged
from wdsprep.arrays import from_arrow, join_rows, to_binary, to_strings
from wdsprep.counts import Tally
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.row_spec import RowSpec
from wdsprep.fields.text_checks import TextChecks
from wdsprep.records import Columns, KeyedRecords, TokenColumns
from wdsprep.sources import Documents
from wdsprep.tokenizing.backend import Backend
from wdsprep.tokenizing.chats.encoder import EncodedChat, chat_encoder_for
from wdsprep.tokenizing.chats.layouts import BadChatError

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
        self._checks = TextChecks(self.backend, self.tally) if self.backend else None

    def shape(self, documents: Documents) -> KeyedRecords:
        read = Tally(
            documents.count + documents.dropped.total(), dropped=documents.dropped, bad_rows=documents.bad_rows
        )
        read.blanks, read.filled, read.warnings = documents.blanks, documents.filled, documents.warnings
        self.tally.add(read)
        candidates = Candidates(documents.count, self.source, self.backend, self.tally, documents.locate)
        rendered = candidates.rendered = {key: from_arrow(texts) for key, texts in documents.texts.items()}
        chats = self._encode_chats(candidates, documents.chats or [])
        if self.source.messages:
            rendered["text"] = Ragged.from_texts([chat.text for chat in chats])
        elif "prompt" in rendered:
            rendered["text"] = join_rows(rendered["prompt"], rendered["target"])

        if least := self.recipe.filter.min_chars:
            chars = np.array([chat.content_chars for chat in chats]) if chats else _stripped_lengths(rendered["text"])
            candidates.drop(chars < least, "min_chars")
        fields: Columns = {}
        for field in self.spec.fields:
            fields |= field.to_columns(candidates)
        self._check_texts(candidates)
        tokens = self._tokens(candidates, chats)
        texts = to_binary(rendered["text"]).to_pylist() if self.recipe.needs_digests else []
        return self.records(candidates, tokens, fields, list(map(xxhash.xxh3_128_digest, texts)))

    def records(
        self, candidates: Candidates, tokens: TokenColumns, fields: Columns, digests: Sequence[bytes]
    ) -> KeyedRecords:
        """The candidates that are kept. Their places and keys count from 0."""
        source = np.full(candidates.count, list(self.recipe.sources).index(self.source_name), np.uint16)
        starts_document = np.ones(candidates.count, bool)
        digest = np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2) if self.recipe.needs_digests else None
        places = np.arange(candidates.count, dtype=np.uint64)
        every = KeyedRecords(
            tokens, fields, source, starts_document, candidates.truncated_tokens, places, places, digest
        )
        kept = every.select(candidates.kept)
        return replace(kept, place=places[: len(kept)], key=places[: len(kept)])

    def _check_texts(self, candidates: Candidates) -> None:
        assert self._checks is not None
        if self.source.messages:  # Only the chat encoder can tell a message's control tokens from the template's.
            self._checks.compare_pipelines(candidates.texts("text"), "chat")
        else:
            self._checks.check_plain(candidates.texts("text"))

    def _tokens(self, candidates: Candidates, chats: list[EncodedChat]) -> TokenColumns:
        if self.source.messages:
            return self.spec.tokens.from_chats(candidates, chats)
        if "prompt" in candidates.rendered:
            return self.spec.tokens.from_prompts(candidates)
        return self.spec.tokens.from_ids(candidates, candidates.tokenize("text"))

    def _encode_chats(self, candidates: Candidates, chats: Sequence[tuple[object, object]]) -> list[EncodedChat]:
        if not chats or not self.spec.tokenizer:
            return []
        encoder, encoded = chat_encoder_for(self.spec.tokenizer, self.recipe.parses_specials), []
        for row, (messages, tools) in enumerate(chats):
            try:
                encoded.append(encoder.encode(messages, tools, self.spec.mode.length))
            except BadChatError as error:
                candidates.reject(row, str(error))
                encoded.append(EncodedChat())
            for message in encoded[-1].warnings:
                self.tally.warn(message)
        return encoded


def _stripped_lengths(texts: Ragged) -> np.ndarray:
    return np.from_dlpack(pc.utf8_length(pc.utf8_trim(to_strings(texts), _SPACES)))

"""A batch of one source's documents, while their fields are made."""

import contextlib
import copy
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from train_io.errors import printable
from train_io.format.manifest import DroppedExample
from train_io.ragged import Ragged
from wdsprep.arrays import emptied, join_rows
from wdsprep.blobs.blob import BadBlobError, RowBlobs
from wdsprep.counts import Finding, Tally
from wdsprep.errors import WdsprepError
from wdsprep.images.pixels import thumbnail
from wdsprep.recipe.schema import Recipe
from wdsprep.recipe.source import Source
from wdsprep.records import TokenColumns
from wdsprep.sources.render.chat_layouts import StoredChat
from wdsprep.tokenizing.backend import Backend
from wdsprep.tokenizing.seams import UnbrokenTextError

TEXT_BYTES = 300
if TYPE_CHECKING:  # Chats need Jinja, which is slow to import.
    from wdsprep.tokenizing.chats.batches import EncodedChats


def dropped_example(reason: str, origin: str, text: np.ndarray, image: bytes | None) -> DroppedExample:
    example = DroppedExample(reason, origin, text[:TEXT_BYTES].tobytes().decode(errors="ignore"))
    if image:
        with contextlib.suppress(BadBlobError):
            example.thumbnail = thumbnail(image)
    return example


def bad_row_error(located_problem: str) -> WdsprepError:
    return WdsprepError(f"{located_problem}. Mend the row, or set on_error: skip on its source.")


class Candidates:
    """A dropped document keeps its place until every field has had its turn, so all columns line up."""

    def __init__(
        self, count: int, source: Source, backend: Backend | None, tally: Tally, locate: Callable[[int], str] = str
    ) -> None:
        self.count, self.source, self.tally = count, source, tally
        self.source_number = 0  # Its index in the recipe.
        self.kept = np.ones(count, bool)
        self.drops: list[tuple[str, np.ndarray]] = []  # Each reason, with the rows that it dropped.
        self.truncated_tokens = np.zeros(count, np.int64)
        # These four are by the key of their template or field. "text" is the document itself.
        self.rendered: dict[str, Ragged] = {}
        self.tokenized: dict[str, Ragged] = {}  # Those that `tokenize` was asked for.
        self.found_blobs: dict[str, list[RowBlobs]] = {}
        self.stored_chats: dict[str, list[StoredChat]] = {}
        self.chats: EncodedChats | None = None  # Where the document is one.
        self.tokens: TokenColumns | None = None  # As they are stored, once they are made.
        self.takes_chat_shortcuts = True
        self.kept_sequences: dict[str, Candidates] = {}
        self._backend, self._locate = backend, locate

    def for_kept_sequence(self, key: str, backend: Backend | None = None) -> "Candidates":
        """The same rows, with that field's templates or chats for their documents. A drop there is a drop here."""
        own = copy.copy(self)
        own._backend = backend or self._backend
        names = {key: "text", f"{key}.tokens.prompt": "prompt", f"{key}.tokens.target": "target"}
        own.rendered = {names[name]: texts for name, texts in self.rendered.items() if name in names}
        own.stored_chats = {"text": self.stored_chats[key]} if key in self.stored_chats else {}
        own.tokenized, own.chats, own.truncated_tokens = {}, None, np.zeros(self.count, np.int64)
        self.kept_sequences[key] = own
        return own

    @property
    def sequences(self) -> list["Candidates"]:
        """The main one, and then the kept ones by name, so that their order in the recipe changes no hash."""
        return [self, *(self.kept_sequences[key] for key in sorted(self.kept_sequences))]

    def own_texts(self, recipe: Recipe) -> Ragged:
        """What an example shows of each document: its text, or else a caption, or nothing."""
        keys = [key for key in ("text", *recipe.caption_keys) if key in self.rendered]
        return self.rendered[keys[0]] if keys else Ragged.from_bytes([b""] * self.count)

    def compose_text(self, recipe: Recipe, length: int) -> None:
        """Make the document's "text" from its prompt and target, or from its chat, which gets its `length` ids too."""
        if "text" in self.stored_chats:
            self.chats = self._encoded_chats(recipe, length)
            self.rendered["text"] = self.chats.texts
        elif "prompt" in self.rendered:
            self.rendered["text"] = join_rows(self.rendered["prompt"], self.rendered["target"])

    def _encoded_chats(self, recipe: Recipe, length: int) -> "EncodedChats":
        from wdsprep.tokenizing.chats.batches import encode_chats, parsing
        from wdsprep.tokenizing.chats.encoder import chat_encoder_for

        encoder = chat_encoder_for(self.backend.tokenizer, recipe.parses_specials)
        backend = parsing(self.backend) if self.takes_chat_shortcuts else None
        encoded = encode_chats(encoder, backend, self.stored_chats["text"], length)
        for row, problem in encoded.problems.items():
            self.reject(row, problem)
        problem = (
            "have a message that spells out a control token, which is tokenized as plain text. "
            "If it stands for that token, set tokenizer.special_tokens: parse."
        )
        self.tally.count_finding(Finding("control_tokens", problem), encoded.spelling_controls)
        if token := encoder.foreign_stop_token:
            problem = (
                f"have answers that end with {token}, and never with the tokenizer's eos, so the model would not stop. "
                "Save the tokenizer with that eos_token, and name its folder."
            )
            self.tally.count_finding(Finding("stop_token", problem), self.kept.sum())
        return encoded

    def origin(self, row: int) -> str:
        """As in "file:line"."""
        return printable(self._locate(row))

    def blobs(self, key: str) -> list[RowBlobs]:
        """Each document's blobs for a template. A dropped one has none."""
        return [blobs if kept else [] for blobs, kept in zip(self.found_blobs[key], self.kept, strict=True)]

    def texts(self, key: str) -> Ragged:
        """Each document's text for a template. That of a dropped one is empty, so it costs no more work."""
        return emptied(self.rendered[key], ~self.kept)

    def tokenize(self, key: str) -> Ragged:
        """The ids of those texts, without special tokens."""
        self.tokenized[key] = self.encode(self.rendered[key])
        return self.tokenized[key]

    def encode(self, texts: Ragged, encode: Callable[[Ragged], Ragged] | None = None) -> Ragged:
        """The ids of a text for each document, by default from the back end. One that cannot get any is a bad row."""
        while True:
            try:
                return (encode or self.backend.encode)(emptied(texts, ~self.kept))
            except UnbrokenTextError as error:
                self.reject(error.row, str(error))

    @property
    def backend(self) -> Backend:
        assert self._backend is not None
        return self._backend

    def drop(self, unwanted: np.ndarray, reason: str) -> None:
        """A document is counted under the first reason that drops it."""
        rows = np.flatnonzero(unwanted & self.kept)
        self.tally.count_drops(reason, len(rows))
        self.drops.append((reason, rows))
        self.kept[rows] = False

    def reject(self, row: int, problem: str) -> None:
        """Treat a document as a bad row: an error, or under `on_error: skip` a drop whose place is recorded."""
        if not self.kept[row]:
            return
        located = f"{self._locate(row)}: {problem}"
        if self.source.on_error == "fail":
            raise bad_row_error(located)
        self.tally.list_bad_rows([located])
        self.tally.count_drops("bad_row")
        self.kept[row] = False

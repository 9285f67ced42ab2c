"""Documents to records: filtered, tokenized and truncated. Every drop of a single row happens here.

A record table has these columns, the last five only where the recipe needs them:

    ids           the document's ids, with special tokens
    cut           how many tokens truncation removed
    hash          128 bits of its text, as two integers
    loss          for each id, whether to learn it
    prompt_size   how many of the ids go in the prompt's slots
    embed.NAME    the ids for an embedding model
    keep.NAME     a kept text
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from train_io.format.manifest import SourceCounts
from wdsprep.arrays import Ragged, Table, integers, offsets_of
from wdsprep.errors import WdsprepError
from wdsprep.recipe.schema import Source
from wdsprep.shaping.counts import add_to, count_lengths
from wdsprep.shaping.shape import Shape
from wdsprep.sources.types import Documents
from wdsprep.tokenizing.backends import reference_for
from wdsprep.tokenizing.chat import chat_encoder_for
from wdsprep.tokenizing.chat_layouts import BadChatError
from wdsprep.tokenizing.guard import backend_for

# What str.strip removes.
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))


def hash_columns(digests: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


class Shaper:
    """Shapes the documents of one source, and adds what it drops to `counts`."""

    def __init__(self, shape: Shape, source: Source, fast: bool, counts: SourceCounts) -> None:
        assert shape.pipeline is not None
        self.shape, self.source, self.counts = shape, source, counts
        self.pipeline, self.recipe, self.sequence = shape.pipeline, shape.recipe, shape.recipe.sequence
        self.backend = backend_for(self.pipeline, shape.parse_specials, fast and not source.messages)
        self.embed_truncations: dict[str, int] = {}
        self.left_out: dict[str, int] = {}  # Chats, by the part of them that the template does not render.

    def records(self, documents: Documents) -> Table:
        self.counts.read += documents.count + documents.dropped.total()
        add_to(self.counts.dropped, documents.dropped)
        self.counts.bad_rows += documents.bad_rows
        table = Table({name: Ragged.from_arrow(texts) for name, texts in documents.texts.items()})
        if self.source.messages:
            table = self._with_chats(table, documents)
        elif "prompt" in table:
            table["text"] = table["prompt"].join(table["target"])
        if least := self.recipe.filter.min_chars:
            chars = table.pop("chars") if "chars" in table else _stripped_lengths(table["text"].to_strings())
            table = self._drop(table, chars < least, "min_chars")
        for name in self.recipe.embed:
            table = self._with_embed_ids(table, name)

        table = self._in_slots(table) if self.sequence.prompt_length else self.truncated(self._with_ids(table))
        if self.recipe.dedup or self.recipe.holdout:
            table["hash"] = hash_columns(list(map(xxhash.xxh3_128_digest, table["text"].to_arrow().to_pylist())))
        for name in ("text", "prompt", "target", "chars"):
            table.pop(name, None)
        return table

    def truncated(self, table: Table) -> Table:
        """From ids without special tokens, and with `cut` tokens already removed."""
        chat = bool(self.source.messages)  # Its template has placed the special tokens.
        prefix, suffix = ([], []) if chat else (self.shape.prefix, self.shape.suffix)
        sizes = table["ids"].lengths + table["cut"] + len(prefix) + len(suffix)
        count_lengths(self.counts, sizes, self.sequence.length)
        if self.sequence.overflow == "drop":
            table = self._drop(table, sizes > self.sequence.length, "overflow")
        elif not self.sequence.packs or (
            "loss" in table and self.sequence.mode == "fit"
        ):  # An answer needs its prompt.
            room = self.sequence.length - len(prefix) - len(suffix)
            table["cut"] = np.maximum(sizes - self.sequence.length, 0)
            for name in table.keys() & {"ids", "loss"}:
                table[name] = table[name].truncate(room, self.shape.truncation_side)
        table = self._within_vocabulary(table, table["ids"])
        if "loss" in table:
            table = self._drop(table, table["loss"].sums(table["loss"].values) == 0, "nothing_to_learn")
            # An answer that was cut off must not teach the model to stop there.
            ends = (table["cut"] == 0) | (self.shape.truncation_side == "left")
            ending = Ragged(np.repeat(ends, len(suffix)).view(np.uint8), len(suffix) * np.arange(table.count + 1))
            table["loss"] = table["loss"].join(ending, before=[0] * len(prefix))
        table["ids"] = table["ids"].astype(self.shape.spill_dtype).join(suffix, before=prefix)
        if self.shape.has_loss_mask and "loss" not in table:
            table["loss"] = Ragged(np.ones(len(table["ids"].values), np.uint8), table["ids"].offsets)
        return self._drop(table, table["ids"].lengths == 0, "blank")

    def _drop(self, table: Table, unwanted: np.ndarray, reason: str) -> Table:
        add_to(self.counts.dropped, {reason: unwanted.sum()})
        return table.select(~unwanted)

    def _within_vocabulary(self, table: Table, ids: Ragged) -> Table:
        size = self.recipe.filter.vocab_size
        return self._drop(table, ids.sums(ids.values >= size) > 0, "vocab_size") if size else table

    def _with_ids(self, table: Table) -> Table:
        if "ids" not in table:
            table["ids"] = self.backend.encode(table["text"])
        if "prompt" in table:
            table["loss"] = self._in_target(table)
        table["cut"] = np.zeros(table.count, np.int64)
        return table

    def _in_target(self, table: Table) -> Ragged:
        """For each token of the joined text, whether it reaches past the prompt."""
        ids, alone = table["ids"], self.backend.encode(table["prompt"])
        spelled = reference_for(self.pipeline, self.shape.parse_specials).token_lengths
        reach = offsets_of(spelled[ids.values])
        prompt_ends = reach[ids.offsets[:-1]] + alone.sums(spelled[alone.values])
        return Ragged((reach[1:] > np.repeat(prompt_ends, ids.lengths)).view(np.uint8), ids.offsets)

    def _in_slots(self, table: Table) -> Table:
        prefix, suffix, eos = self.pipeline.prefix, self.pipeline.suffix, self.shape.eos
        slots = self.sequence.prompt_length or 0
        rooms = {"prompt": slots - len(prefix) - len(suffix), "target": self.sequence.length - slots - len(eos)}
        sizes = np.full(table.count, len(prefix) + len(suffix) + len(eos))
        table["cut"] = np.zeros(table.count, np.int64)
        for name, room in rooms.items():
            ids = self.backend.encode(table[name])
            sizes += ids.lengths
            table["cut"] += np.maximum(ids.lengths - room, 0)
            table[name] = ids.truncate(room, self.shape.truncation_side).astype(self.shape.spill_dtype)
        count_lengths(self.counts, sizes, self.sequence.length)
        if self.sequence.overflow == "drop":
            table = self._drop(table, table["cut"] > 0, "overflow")
        table = self._within_vocabulary(table, table["prompt"].join(table["target"]))
        table = self._drop(table, table["target"].lengths == 0, "nothing_to_learn")
        table["prompt_size"] = table["prompt"].lengths + len(prefix) + len(suffix)
        table["ids"] = table["prompt"].join(suffix, table["target"], eos, before=prefix)
        return table

    def _with_embed_ids(self, table: Table, name: str) -> Table:
        encoder, pipeline, column = self.shape.encoders[name], self.shape.embed_pipelines[name], f"embed.{name}"
        texts = table.get(column, table["text"])
        if encoder.lower_case:
            texts = Ragged.from_texts([text.lower() for text in texts.to_texts()])
        ids = reference_for(pipeline, False).encode(texts)
        room = encoder.max_tokens - len(pipeline.prefix) - len(pipeline.suffix)
        table[column] = ids.truncate(room, pipeline.truncation_side).join(pipeline.suffix, before=pipeline.prefix)
        if self.recipe.embed[name].overflow == "drop":
            return self._drop(table, ids.lengths > room, "embed_overflow")
        add_to(self.embed_truncations, {name: (ids.lengths > room).sum()})
        return table

    def _with_chats(self, table: Table, documents: Documents) -> Table:
        encoder = chat_encoder_for(self.pipeline, self.shape.parse_specials)
        chats, bad = [], np.zeros(documents.count, bool)
        for row, (messages, tools) in enumerate(documents.chats or []):
            try:
                chats.append(encoder.encode(messages, tools, self.sequence.length))
                add_to(self.left_out, dict.fromkeys(chats[-1].left_out, 1))
            except BadChatError as error:
                problem = f"{documents.locate(row)}: {error}"
                if self.source.on_error == "fail":
                    raise WdsprepError(f"{problem}. Mend the row, or set on_error: skip on its source.") from error
                self.counts.bad_rows.append(problem)
                bad[row] = True
        table = self._drop(table, bad, "bad_row")
        table["text"] = Ragged.from_texts([chat.text for chat in chats])
        table["chars"] = np.array([chat.content_chars for chat in chats], np.int64)
        # A template ends each turn itself, so eos is added only where the recipe asks for it in so many words.
        eos = self.shape.eos if self.sequence.eos else []
        table["ids"] = Ragged.from_lists([chat.ids for chat in chats], np.uint32).join(eos)
        table["loss"] = Ragged.from_lists([chat.loss for chat in chats], np.uint8).join([0] * len(eos))
        return table


def _stripped_lengths(texts: pa.Array) -> np.ndarray:
    return integers(pc.utf8_length(pc.utf8_trim(texts, _SPACES))) if len(texts) else np.zeros(0, np.int64)

"""An entry of `embed`. Its column holds the ids for its model, until the embed stage replaces them by vectors."""

from train_io.format.manifest import Field
from train_io.ragged import Ragged
from wdsprep.arrays import join_rows, to_texts, truncate
from wdsprep.counts import add_to
from wdsprep.embedding.models import describe
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.kind import FieldKind
from wdsprep.recipe.schema import Embed
from wdsprep.records import Columns
from wdsprep.tokenizing.backend import Reference
from wdsprep.tokenizing.resolve import resolve_tokenizer


class EmbeddingField(FieldKind):
    def __init__(self, name: str, settings: Embed) -> None:
        self.name, self.key, self.settings = name, f"embed.{name}", settings
        self.encoder = describe(settings)
        self.tokenizer = resolve_tokenizer(self.encoder.tokenizer)

    def stored_fields(self) -> list[Field]:
        return [Field(self.name, self.settings.dtype, (self.encoder.width,))]

    def to_columns(self, candidates: Candidates) -> Columns:
        texts = candidates.texts("text" if self.settings.text is None else self.key)
        if self.encoder.lower_case:
            texts = Ragged.from_texts([text.lower() for text in to_texts(texts)])
        ids = Reference.load(self.tokenizer, False).encode(texts)
        prefix, suffix = self.tokenizer.prefix, self.tokenizer.suffix
        room = self.encoder.max_tokens - len(prefix) - len(suffix)
        if self.settings.overflow == "drop":
            candidates.drop(ids.lengths > room, "embed_overflow")
        else:
            add_to(candidates.tally.truncated_texts, {self.name: (ids.lengths > room).sum()})
        return {self.key: join_rows(prefix, truncate(ids, room, self.tokenizer.truncation_side), suffix)}

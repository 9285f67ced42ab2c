"""From rows to documents: clean, the templates, max_chars, and the count of what is dropped."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from train_io.errors import printable
from wdsprep.arrays import from_arrow, take
from wdsprep.counts import Finding
from wdsprep.recipe.source import Source
from wdsprep.sources import limits, strings
from wdsprep.sources.render.chats import chats_of, lists_as_text, unread_chat_columns
from wdsprep.sources.render.cleaning import clean
from wdsprep.sources.render.templates import Template, optional_paths, sentences_key, values_key
from wdsprep.sources.render.values import are_empty, filled_in, texts_of
from wdsprep.sources.rows import RowBatch
from wdsprep.sources.types import BlobColumns, Documents


class Rendering:
    """The texts and chats of some rows. The faults that it finds are added to `rows`.

    `templates` and the chats' columns are by the keys of their fields.
    """

    def __init__(
        self, source: Source, templates: dict[str, Template], chat_columns: dict[str, list[str]], rows: RowBatch
    ) -> None:
        self._source, self._rows = source, rows
        self._templates = {key: template for key, template in templates.items() if template.role != "blob"}
        self._blob_templates = {key: template for key, template in templates.items() if template.role == "blob"}
        self._in_documents = [template for template in self._templates.values() if template.role != "kept text"]
        document_paths = {path for template in self._in_documents for path in template.paths}
        self._required = document_paths - optional_paths(self._in_documents)
        paths = dict.fromkeys(path for template in self._templates.values() for path in template.paths)
        as_typed = {path: texts_of(rows, path, objects=path not in document_paths) for path in paths}
        self._values = {path: clean(texts, source.clean) for path, texts in as_typed.items()}
        self._is_blank = {path: strings.is_blank(texts) for path, texts in self._values.items()}
        self._texts = self._filled_templates(as_typed)
        self._chats = {key: chats_of(source, columns, rows) for key, columns in chat_columns.items()}

    def usable_rows(self) -> list[int]:
        """Those that only their blobs could still drop."""
        return np.flatnonzero(~(self._lacks_a_text() | self._lost())).tolist()

    def documents(self, blobs: BlobColumns) -> Documents:
        """Of the rows that are not bad, blank or dropped."""
        rows, lost = self._rows, self._lost()
        blank = (self._lacks_a_text() | self._has_nothing(blobs)) & ~lost
        kept = np.flatnonzero(~(blank | lost))
        texts, chats, dropped = self._texts, self._chats, Counter[str]()
        if len(kept) < rows.count:
            dropped.update(rows.drop_reasons.values())
            dropped += Counter(bad_row=len(rows.faults), blank=int(np.count_nonzero(blank)))
            texts = {key: take(text, kept) for key, text in texts.items()}
            chats = {key: [each[row] for row in kept] for key, each in chats.items()}
            blobs = {key: [each[row] for row in kept] for key, each in blobs.items()}
        locate = rows.locate  # Taken out, so that the documents do not keep the rows in memory.
        skipped = sorted(rows.faults.items()) if self._source.on_error == "skip" else []
        blanks = {path: int(np.count_nonzero(self._is_blank[path] & ~lost)) for path in sorted(self._required)}
        return Documents(
            count=len(kept),
            texts=texts,
            locate=lambda row: locate(int(kept[row])),
            chats=chats,
            dropped=dropped,
            bad_rows=[printable(f"{locate(row)}: {fault}") for row, fault in skipped],
            blanks=Counter(blanks),
            filled=self._filled_counts(kept, blobs),
            findings=self._findings(kept, chats.get("text", [])),
            blobs=blobs,
            empty_rows=sum(are_empty(rows, np.flatnonzero(blank).tolist())),
            names_files=rows.names_files,
        )

    def _filled_templates(self, as_typed: dict[str, pa.LargeStringArray]) -> dict[str, pa.LargeStringArray]:
        rows, max_chars = self._rows, self._source.max_chars
        texts = {
            key: filled_in(template, self._values if template.is_cleaned else as_typed, rows.count)
            for key, template in self._templates.items()
        }
        if max_chars:
            for key in texts.keys() & {"text", values_key("text"), sentences_key("text")}:
                texts[key] = pc.utf8_slice_codeunits(texts[key], 0, min(max_chars, 2 * limits.ROW_BYTES))
        for text in texts.values():
            if text.get_total_buffer_size() > limits.ROW_BYTES:
                for row in np.flatnonzero(from_arrow(text).lengths > limits.ROW_BYTES).tolist():
                    rows.faults.setdefault(row, limits.TOO_LONG)
        return texts

    def _lost(self) -> np.ndarray:
        lost = np.zeros(self._rows.count, bool)
        lost[[*self._rows.faults, *self._rows.drop_reasons]] = True
        return lost

    def _lacks_a_text(self) -> np.ndarray:
        blank = np.zeros(self._rows.count, bool)
        for path in self._required:
            blank |= self._is_blank[path]
        for template in self._in_documents:  # Even with a ? on every path, a text must have some value.
            if template.role != "prompt" and self._required.isdisjoint(template.paths):
                blank |= np.logical_and.reduce([self._is_blank[path] for path in template.paths])
        for chats in self._chats.values():
            blank |= np.array([chat is None for chat, _ in chats], bool)
        return blank

    def _has_nothing(self, blobs: BlobColumns) -> np.ndarray:
        """Where every field may be blank, a row still needs one."""
        is_missing: list[Any] = [*self._is_blank.values(), *([not own for own in column] for column in blobs.values())]
        return np.zeros(self._rows.count, bool) if self._chats else np.logical_and.reduce(is_missing)

    def _filled_counts(self, kept: np.ndarray, blobs: BlobColumns) -> Counter[str]:
        """`blobs` are those of the rows `kept`."""
        optional = [path for path in self._values if path not in self._required]
        filled = Counter({path: int((~self._is_blank[path][kept]).sum()) for path in optional})
        for key, template in self._blob_templates.items():
            filled.update(dict.fromkeys(template.optional, sum(map(bool, blobs[key]))))
        return filled

    def _findings(self, kept: np.ndarray, kept_chats: list[Any]) -> Counter[Finding]:
        source = self._source
        findings = unread_chat_columns(source, self._rows, kept_chats, kept)
        tokenized = [key for key, template in self._templates.items() if template.is_tokenized]
        uses = {(path, key in source.templates) for key in tokenized for path in self._templates[key].paths}
        for path, is_main in uses:
            if source.has_sequence or not is_main:  # Otherwise the text is only compared, and never learnt.
                findings += lists_as_text(path, self._values[path], kept, is_main)
        return findings

"""A chunk's blocks of lines, parsed and rendered in one go, since each call of Arrow has a cost of its own.

Batches end where they would if each block had been taken alone. batches.py says why that matters.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from train_io.ragged import offsets_of
from wdsprep.arrays import from_arrow
from wdsprep.sources.documents import Converter
from wdsprep.sources.formats.registry import ColumnParser
from wdsprep.sources.rows import RowBatch, Unparsed
from wdsprep.sources.types import Documents

# What an Arrow array takes beside its texts: for each an offset and a bit, and at its ends a little more.
_MOST_BYTES_A_ROW, _MOST_BYTES_AN_ARRAY = 9, 16


@dataclass(frozen=True)
class JointBlocks:
    rows: RowBatch
    documents: Documents | None  # None if a bad row ends the run.
    row_edges: np.ndarray  # Where each block starts, and the last one ends.
    block_bytes: list[int]

    @classmethod
    def of(cls, blocks: Sequence[object], parser: ColumnParser, converter: Converter) -> Self | None:
        """None where the blocks must be parsed one by one."""
        unparsed = [block for block in blocks if isinstance(block, Unparsed)]
        raw = [block.raw for block in unparsed if block.raw]
        if len(raw) < max(len(blocks), 2):
            return None
        text = b"".join(each.text for each in raw)
        if (parsed := parser.columns(text)) is None:
            return None
        row_edges = offsets_of([block.lines for block in unparsed])
        columns, has_unread_columns = parsed
        rows = RowBatch(columns, int(row_edges[-1]), raw[0].locate, len(text), has_unread_columns=has_unread_columns)
        return cls(rows, converter.rendered(rows), row_edges, [block.nbytes for block in unparsed])

    def counts_as_one_block(self, room_rows: int, room_bytes: int) -> bool:
        """Whether it fills a batch with so much room left as its blocks would, and no sooner than at its end."""
        if self.documents is None or self.rows.count > room_rows or sum(self.block_bytes[:-1]) >= room_bytes:
            return False
        assert self.documents.kept_rows is not None
        # A block counts by its own bytes, or by those of its texts if they are more.
        edges, text_bytes = np.searchsorted(self.documents.kept_rows, self.row_edges), 0
        for texts in self.documents.texts.values():
            beside_texts = _MOST_BYTES_A_ROW * np.diff(edges) + _MOST_BYTES_AN_ARRAY
            text_bytes += np.diff(from_arrow(texts).offsets[edges]) + beside_texts
        return bool(np.all(text_bytes <= np.array(self.block_bytes)))

    def one_by_one(self) -> list[RowBatch]:
        edges = self.row_edges.tolist()
        spans = zip(edges[:-1], edges[1:], self.block_bytes, strict=True)
        return [replace(self.rows.slice(start, end), nbytes=size) for start, end, size in spans]

"""What the kinds of field that hold blobs have in common."""

from collections.abc import Iterator

import numpy as np

from train_io.ragged import Ragged
from wdsprep.arrays import lengths_only
from wdsprep.blobs.blob import RowBlobs
from wdsprep.blobs.column import blob_column, fetch_column
from wdsprep.fields.candidates import Candidates
from wdsprep.fields.kind import KeptField
from wdsprep.records import Columns


class BlobField(KeptField):
    """Its `Settings` are a BlobSection. The answers here are those for a member that is one blob, as it is."""

    def stored_blobs(self, candidates: Candidates) -> list[RowBlobs]:
        """For each candidate. It may change those that were found, and reject rows."""
        return candidates.blobs(self.key)

    def member_length(self, blobs: RowBlobs) -> int:
        return sum(blob.size for blob in blobs)

    def to_columns(self, candidates: Candidates) -> Columns:
        rows = self.stored_blobs(candidates)
        lengths = np.array(list(map(self.member_length, rows)), np.int64)
        return {self.key: blob_column(rows, candidates.source_number), f"{self.key}.length": lengths}

    def fetch(self, columns: Columns) -> Iterator[list[bytes]]:
        return fetch_column(columns[self.key], self.tokens.recipe)

    def to_members(self, columns: Columns) -> Columns:
        return {self.name: Ragged.from_bytes([data for (data,) in self.fetch(columns)])}

    def member_outlines(self, columns: Columns) -> Columns:
        return {self.name: lengths_only(columns[f"{self.key}.length"])}

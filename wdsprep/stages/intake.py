"""What the read stage hands to the later ones."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from wdsprep.counts import Tally
from wdsprep.sources import InputFile, Inputs
from wdsprep.storage.spill import Spill

Tombstones = dict[str, list[Spill]]  # By split: spills that hold the keys of records to drop.


class RecordSpill(msgspec.Struct, frozen=True):
    """Consecutive records of one source and split."""

    records: Spill
    source: str
    split: str
    documents: int  # Of the input that start in it, and so none for repeats.
    weight: int  # What it counts towards a limit.
    holds_pieces: bool  # Of one long document, which all have the same key.
    first_ordinal: int
    digests: Spill | None = None  # For dedup.
    texts: Spill | None = None  # For decontaminate, with their ordinals for keys. A long document has none.
    documents_before: int = 0  # Of its source, in the units before the one in which its documents start.


@dataclass(frozen=True)
class LongDocument:
    source: str
    split: str
    file_number: int  # In its source.
    file: InputFile
    ordinal: int


@dataclass
class Intake:
    inputs: Mapping[str, Inputs]
    tallies: dict[str, Tally]  # By source.
    spills: dict[str, list[RecordSpill]]  # By split, in source order.
    # For a split with a source that was not read to its end: how many of its spills come before the gap.
    gaps: dict[str, int] = field(default_factory=dict)
    whole_sources: dict[str, range] = field(default_factory=dict)  # The units of those that were read to their end.
    long_documents: list[LongDocument] = field(default_factory=list)

    @property
    def every_spill(self) -> list[RecordSpill]:
        return [spill for spills in self.spills.values() for spill in spills]

    @property
    def digests(self) -> list[Spill]:
        return [spill.digests for spill in self.every_spill if spill.digests]

    def spill_at(self, split: str, ordinal: int) -> RecordSpill:
        """The one that holds that record."""
        spills = self.spills[split]
        return spills[bisect_right(spills, ordinal, key=lambda spill: spill.first_ordinal) - 1]

"""What the read stage hands to the later ones."""

from dataclasses import dataclass, field

import msgspec

from wdsprep.counts import Tally
from wdsprep.storage.spill import Spill

Tombstones = dict[str, list[Spill]]  # By split: spills that hold the keys of records to drop.


class RecordSpill(msgspec.Struct, frozen=True):
    """Consecutive records of one source and split."""

    records: Spill
    digests: Spill | None  # For dedup.
    source: str
    split: str
    documents: int
    weight: int  # What it counts towards a limit.
    holds_pieces: bool  # Of one long document, which all have the same key.


@dataclass
class Intake:
    tallies: dict[str, Tally]  # By source.
    spills: dict[str, list[RecordSpill]]  # By split, in source order.
    # For a split with a source that was not read to its end: how many of its spills come before the gap.
    gaps: dict[str, int] = field(default_factory=dict)

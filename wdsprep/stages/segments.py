"""Segments: neighbouring records of a split, in their final order.

Most are never stored. A bucket is arranged once from its outlines, to count it, and again when its rows are written.
"""

from dataclasses import dataclass, replace

import msgspec
import numpy as np

from wdsprep.arrays import truncate
from wdsprep.execution.exchange import Bucket
from wdsprep.execution.job import Job
from wdsprep.modes.mode import token_members
from wdsprep.records import Columns, KeyedRecords, Records, take_rows
from wdsprep.stages.limit import Cutoff
from wdsprep.stages.ordinals import is_repeat
from wdsprep.storage.spill import Range, key_order, read_columns
from wdsprep.storage.tar import sample_sizes


class Selection(msgspec.Struct, frozen=True):
    """The records of a bucket that have no tombstone, and are not past the cutoff."""

    split: str
    bucket: Bucket
    cutoff: Cutoff | None
    is_embedded: bool = False  # The bucket is a segment that has its vectors, and its records must pass the filter.


class Segment(msgspec.Struct, frozen=True):
    stored: Range | Selection  # A file of its own, or what it is arranged from.
    positions: int
    marks: list[tuple[int, int]]  # Where rows vary in size: stretches of them, each as its rows and its tar bytes.


@dataclass(frozen=True)
class Selected:
    records: KeyedRecords  # In the order of their keys.
    dropped_rows: dict[str, np.ndarray]  # By reason: the bucket's rows at which the documents that it dropped start.
    tokens_past_limit: int


def load_segment(job: Job, stored: Range | Selection) -> Records:
    if isinstance(stored, Range):
        return Records.from_columns(read_columns(job.scratch, [stored]))
    records = select(job, stored, read_columns(job.scratch, stored.bucket.ranges)).records
    return job.spec.mode.arrange(records.without_keys(), job.recipe.shuffles(stored.split))


def row_sizes(job: Job, records: Records) -> np.ndarray:
    """The tar bytes of each record, where it is a row. They may be outlines."""
    members = token_members(records) | job.spec.varied_members(records)  # Padding them would change no size.
    return sample_sizes(members, len(records), job.spec.stored_fields(), job.recipe.output.group)


def select(job: Job, selection: Selection, columns: Columns) -> Selected:
    """From the `columns` of the selection's whole bucket, which may be outlines."""
    kept, dropped_rows = np.ones(len(columns["sort_key"]), bool), {}
    for reason, unwanted in _unwanted_rows(job, selection, columns).items():
        starts = np.flatnonzero(unwanted & kept & columns["starts_document"])
        dropped_rows[reason] = starts[~is_repeat(columns["ordinal"][starts])]  # Only rows of the input are counted.
        kept &= ~unwanted
    order = key_order(columns)
    if not kept.all():
        order = np.arange(len(kept))[order][kept[order]]
    records = KeyedRecords.from_columns(take_rows(columns, order))
    if selection.cutoff is None or not selection.cutoff.surplus_tokens:
        return Selected(records, dropped_rows, 0)
    surplus = np.where(records.ordinal == selection.cutoff.last_ordinal, selection.cutoff.surplus_tokens, 0)
    return Selected(_shortened(records, surplus), dropped_rows, int(surplus.sum()))


def kept_rows(job: Job, selection: Selection, columns: Columns) -> np.ndarray:
    """A mask of the rows that `select` keeps."""
    is_unwanted = [np.zeros(len(columns["sort_key"]), bool), *_unwanted_rows(job, selection, columns).values()]
    return ~np.logical_or.reduce(is_unwanted)


def _unwanted_rows(job: Job, selection: Selection, columns: Columns) -> dict[str, np.ndarray]:
    """By reason. A row is counted under the first."""
    unwanted = {"limit": columns["ordinal"] > selection.cutoff.last_ordinal} if selection.cutoff else {}
    for reason, tombstones in selection.bucket.companions.items():
        unwanted[reason] = np.isin(columns["sort_key"], read_columns(job.scratch, tombstones)["sort_key"])
    if selection.is_embedded and job.spec.embedded_filter:
        unwanted |= job.spec.embedded_filter.unwanted(columns)
    return unwanted


def _shortened(records: KeyedRecords, surplus: np.ndarray) -> KeyedRecords:
    tokens, lengths = records.tokens, records.tokens.ids.lengths - surplus
    loss = None if tokens.loss is None else truncate(tokens.loss, lengths)
    return replace(records, tokens=replace(tokens, ids=truncate(tokens.ids, lengths), loss=loss))

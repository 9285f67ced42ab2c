"""`fit`: whole documents packed into padded rows, so that few slots stay empty."""

from bisect import bisect_left, insort
from dataclasses import replace

import numpy as np

from train_io.arithmetic import ceil_div
from train_io.format.manifest import Field
from train_io.ragged import Ragged, offsets_of
from wdsprep.arrays import group_starts
from wdsprep.modes.pack import SharedRows
from wdsprep.modes.pad import Pad
from wdsprep.records import Columns, Records

_LEAST_ROWS_A_PILE = 32  # Each pile can leave a row nearly empty.


class Fit(SharedRows, Pad):
    """`arrange` joins each row's documents into one record, which is then padded as in `pad`."""

    def stored_fields(self, per_token: list[Field]) -> list[Field]:
        return [*super().stored_fields(per_token), self._starts_field()]

    def to_rows(self, records: Records, skip: int, count: int) -> Columns:
        rows = super().to_rows(records, skip, count)
        return rows | {"document_starts": np.packbits(rows["document_starts"], axis=1)}

    def token_limit(self, has_answer: bool) -> int | None:
        return self.length if has_answer else None  # An answer needs its prompt in the same row.

    def surplus_tokens(self, weight: int, wanted: int) -> int:
        """A document is cut only where it would be split anyway."""
        return max(0, weight - ceil_div(wanted, self.length) * self.length)

    def arrange(self, records: Records, shuffled: bool) -> Records:
        stretches = _split_into_stretches(records, self.length)
        lengths = stretches.tokens.ids.lengths
        bins = _fit_in_piles(lengths, self.length, self.passes if shuffled else 1)
        return _join_by_row(stretches, _assign_rows(lengths, bins, shuffled))


def _split_into_stretches(records: Records, length: int) -> Records:
    """Each document in stretches of `length`, and a shorter last one. A long document's pieces count as one."""
    first_records = np.flatnonzero(np.append(True, records.starts_document[1:]))
    document_offsets = records.tokens.ids.offsets[np.append(first_records, len(records))]
    stretch_counts = ceil_div(np.diff(document_offsets), length)
    documents = np.repeat(np.arange(len(first_records)), stretch_counts)
    earlier_stretches = np.arange(len(documents)) - offsets_of(stretch_counts)[documents]
    offsets = np.append(document_offsets[documents] + earlier_stretches * length, document_offsets[-1])
    sources = records.source[first_records[documents]]
    return Records(records.tokens.split_at(offsets), {}, sources, earlier_stretches == 0)


def _fit_in_piles(lengths: np.ndarray, row_length: int, most_piles: int) -> np.ndarray:
    """For each stretch, its bin.

    Best fit puts equal lengths together, and so would put a document beside its own repeats. Dealing the stretches
    into piles, in the order of their lengths, parts them.
    """
    piles = min(most_piles, int(lengths.sum()) // (_LEAST_ROWS_A_PILE * row_length), len(lengths))
    if piles <= 1:
        return best_fit(lengths, row_length)
    bins, by_length, opened = np.empty(len(lengths), np.int64), np.argsort(lengths, kind="stable"), 0
    for pile in (by_length[first::piles] for first in range(piles)):
        bins[pile] = opened + best_fit(lengths[pile], row_length)
        opened = int(bins[pile].max()) + 1
    return bins


def _assign_rows(lengths: np.ndarray, bins: np.ndarray, shuffled: bool) -> np.ndarray:
    """For each stretch, its row. Rows follow the order of their longest stretch or, unshuffled, of their first."""
    # By first stretch, a shuffled split's rows of many short documents would all come early.
    order = np.argsort(-lengths, kind="stable") if shuffled else np.arange(len(lengths))
    _, first_in_order = np.unique(bins[order], return_index=True)
    bins_by_row = np.argsort(order[first_in_order])
    return np.argsort(bins_by_row)[bins]


def _join_by_row(stretches: Records, rows: np.ndarray) -> Records:
    stretches = stretches.select(np.argsort(rows, kind="stable"))
    ids, first_stretches = stretches.tokens.ids, offsets_of(np.bincount(rows))
    starts = np.zeros(len(ids.values), np.uint8)
    starts[ids.offsets[:-1]] = 1
    offsets = ids.offsets[first_stretches]
    tokens = replace(stretches.tokens.split_at(offsets), document_starts=Ragged(starts, offsets))
    sources = stretches.source[first_stretches[:-1]]
    return Records(tokens, {}, sources, np.ones(len(sources), bool))


def best_fit(sizes: np.ndarray, capacity: int) -> np.ndarray:
    """For each size, its bin. Largest first, each goes to the fullest bin with room; equal sizes move together."""
    bins = np.empty(len(sizes), np.int64)
    bins_by_room: dict[int, list[np.ndarray]] = {}
    rooms: list[int] = []  # The keys of that, sorted.
    opened = 0

    def keep_open(room: int, open_bins: np.ndarray) -> None:
        if room and len(open_bins):
            if room not in bins_by_room:
                insort(rooms, room)
            bins_by_room.setdefault(room, []).append(open_bins)

    largest_first = np.argsort(-sizes, kind="stable")
    for items in np.split(largest_first, group_starts(sizes[largest_first])[1:-1]):
        while len(items):
            size = int(sizes[items[0]])
            tightest = bisect_left(rooms, size)
            if tightest < len(rooms):
                room = rooms.pop(tightest)
                chosen = np.concatenate(bins_by_room.pop(room))
            else:
                room = capacity
                chosen = opened + np.arange(ceil_div(len(items), room // size))
                opened += len(chosen)
            items_a_bin = room // size
            placed = min(len(items), items_a_bin * len(chosen))
            bins[items[:placed]] = chosen[np.arange(placed) // items_a_bin]
            items = items[placed:]
            filled, in_last_bin = divmod(placed, items_a_bin)
            used = ceil_div(placed, items_a_bin)
            keep_open(room - items_a_bin * size, chosen[:filled])
            keep_open(room - in_last_bin * size, chosen[filled:used])
            keep_open(room, chosen[used:])
    return bins

"""Best-fit-decreasing packing of whole documents into rows."""

from bisect import bisect_left, insort

import numpy as np

from wdsprep.arrays import Ragged, Table, offsets_of

TOKEN_COLUMNS = ("ids", "loss")


def best_fit(sizes: np.ndarray, capacity: int) -> np.ndarray:
    """For each size, its bin. Longest first, each goes to the fullest bin with room; equal sizes move together."""
    bins = np.empty(len(sizes), np.int64)
    order = np.argsort(-sizes, kind="stable")
    by_room: dict[int, list[np.ndarray]] = {}
    rooms: list[int] = []
    opened = 0

    def shelve(room: int, shelved: np.ndarray) -> None:
        if room and len(shelved):
            if room not in by_room:
                insort(rooms, room)
            by_room.setdefault(room, []).append(shelved)

    for items in np.split(order, np.flatnonzero(np.diff(sizes[order])) + 1):
        while len(items):
            size = int(sizes[items[0]])
            if (at := bisect_left(rooms, size)) < len(rooms):
                room = rooms.pop(at)
                candidates = np.concatenate(by_room.pop(room))
            else:
                room = capacity
                candidates = opened + np.arange(-(-len(items) // (room // size)))
                opened += len(candidates)
            each = room // size
            placed = min(len(items), each * len(candidates))
            bins[items[:placed]] = candidates[np.arange(placed) // each]
            items = items[placed:]
            filled, rest = divmod(placed, each)
            shelve(room - each * size, candidates[:filled])
            shelve(room - rest * size, candidates[filled : filled + bool(rest)])
            shelve(room, candidates[filled + bool(rest) :])
    return bins


def split_long(records: Table, length: int) -> Table:
    """Cut documents into stretches of at most `length`. The pieces of one long document are joined first."""
    heads = np.flatnonzero(np.append(True, records["key"][1:] != records["key"][:-1]))
    bounds = records["ids"].offsets[np.append(heads, records.count)]
    counts = -(-np.diff(bounds) // length)
    owners = np.repeat(np.arange(len(heads)), counts)
    ordinals = np.arange(len(owners)) - offsets_of(counts)[owners]
    offsets = np.append(bounds[owners] + ordinals * length, bounds[-1])
    stretches = Table({name: records[name][heads[owners]] for name in ("source", "first", "cut")})
    stretches["first"] &= ordinals == 0
    stretches.update({name: Ragged(records[name].values, offsets) for name in TOKEN_COLUMNS if name in records})
    return stretches


def assign_rows(stretches: Table, length: int, shuffled: bool) -> np.ndarray:
    """For each stretch, its row. Rows follow the order of their longest stretch or, unshuffled, of their first."""
    sizes = stretches["ids"].lengths
    bins = best_fit(sizes, length)
    # By first stretch, a shuffled split's rows of many short documents would all come early.
    order = np.argsort(-sizes, kind="stable") if shuffled else np.arange(len(sizes))
    leaders = order[np.unique(bins[order], return_index=True)[1]]
    return np.argsort(np.argsort(leaders))[bins]


def join_rows(stretches: Table, rows: np.ndarray) -> Table:
    """One record a row, with `starts` marking the first token of each stretch."""
    stretches = stretches.select(np.argsort(rows, kind="stable"))
    ids, heads = stretches["ids"], offsets_of(np.bincount(rows))
    starts = np.zeros(len(ids.values), np.uint8)
    starts[ids.offsets[:-1]] = 1
    columns = {name: stretches[name].values for name in TOKEN_COLUMNS if name in stretches} | {"starts": starts}
    joined = Table({name: Ragged(values, ids.offsets[heads]) for name, values in columns.items()})
    joined["source"] = stretches["source"][heads[:-1]]
    return joined

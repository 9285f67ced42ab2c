"""Best-fit-decreasing bin packing."""

from bisect import bisect_left, insort

import numpy as np

from train_io.arithmetic import ceil_div
from wdsprep.arrays import group_starts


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

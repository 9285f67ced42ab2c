"""A record's *ordinal*, which rises through the input, and its *sort key*, which gives the final order.

The sort key is a one-to-one hash of the seed and the ordinal, so sorting by it is the global shuffle. Without a
shuffle, it is the ordinal.
"""

import numpy as np

from wdsprep.arrays import seeded_hash, undo_seeded_hash
from wdsprep.recipe.schema import Recipe

ROW_BITS = 36  # A record's ordinal is its unit's number, and then this many bits for its row in the unit.
_REPEATED = np.uint64(1 << (ROW_BITS - 1))  # No unit has so many rows, so this bit is free to mark a repeat.


def sort_keys_of(recipe: Recipe, split: str, ordinals: np.ndarray) -> np.ndarray:
    """For the ordinals at which documents start."""
    return seeded_hash(ordinals, recipe.seed) if recipe.shuffles(split) else ordinals


def ordinals_of(recipe: Recipe, split: str, keys: np.ndarray) -> np.ndarray:
    """Where the documents with these keys start."""
    return undo_seeded_hash(keys, recipe.seed) if recipe.shuffles(split) else keys


def units_of(ordinals: np.ndarray) -> np.ndarray:
    return ordinals >> np.uint64(ROW_BITS)


def rows_of(ordinals: np.ndarray) -> np.ndarray:
    return ordinals & np.uint64((1 << ROW_BITS) - 1)


def repeated_ordinals(ordinals: np.ndarray, units_later: int) -> np.ndarray:
    return (ordinals + np.uint64(units_later << ROW_BITS)) | _REPEATED


def is_repeat(ordinals: np.ndarray) -> np.ndarray:
    """Whether `repeat` added the record, which is then no row of the input."""
    return (ordinals & _REPEATED) > 0

"""Integer arithmetic that the writer and the loader share."""

from typing import Any

import numpy as np


def ceil_div(amount: Any, divisor: Any) -> Any:
    """The quotient rounded up, exactly, for integers or arrays of them."""
    return -(-amount // divisor)


def mix_bits(values: np.ndarray) -> np.ndarray:
    """A one-to-one hash of uint64 values: SplitMix64's last step. Stored orders rest on it, so it can never change."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))

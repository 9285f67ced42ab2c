"""Notes and progress, which go to stderr."""

import sys
from collections.abc import Sequence

from tqdm import tqdm

from train_io.errors import printable, redact

tqdm.monitor_interval = 0  # Its thread would be running when the workers fork.


def note(message: str) -> None:
    tqdm.write(printable(redact(message)), file=sys.stderr)


def warn(message: str) -> None:
    note(f"warning: {message}")


def progress(stage: str, total: int | None, unit: str) -> tqdm:
    """A bar with the rate and the time left. In a log file it is redrawn seldom."""
    seconds = 0.2 if sys.stderr.isatty() else 15
    return tqdm(
        desc=stage, total=total, unit=unit, unit_scale=unit != "task", mininterval=seconds, miniters=0, smoothing=0
    )


def size_text(size: float) -> str:
    return tqdm.format_sizeof(size, "B")


def shape_text(shape: Sequence[int | None]) -> str:
    return " x ".join("varies" if size is None else str(size) for size in shape) or "one value"


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"

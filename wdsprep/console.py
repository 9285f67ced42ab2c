"""Notes and progress, which go to stderr."""

import io
import logging
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from train_io.errors import printable, redact

LOG_SECONDS = 20
_REASONS_SHOWN = 10
tqdm.monitor_interval = 0  # Its thread would be running when the workers fork.


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    return True


# These warn of a download that they try again, and quote its signed link.
logging.getLogger("huggingface_hub.file_download").addFilter(_redact_record)
logging.getLogger("huggingface_hub.utils._http").addFilter(_redact_record)


def note(message: str) -> None:
    tqdm.write(printable(redact(message)), file=sys.stderr)


def warn(message: str) -> None:
    note(f"warning: {message}")


class _ProgressLines(tqdm):
    """For a log file, where a bar cannot be redrawn: a plain line now and then, and one at the end."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.n or self.disable:  # Not at the start. It is disabled just before the last line.
            print(self, file=sys.stderr, flush=True)


def progress(stage: str, total: int | None, unit: str) -> tqdm:
    """It shows the rate and the time left."""
    options: dict[str, Any] = {"desc": stage, "total": total, "unit": unit, "miniters": 0, "smoothing": 0}
    if sys.stderr.isatty():
        return tqdm(unit_scale=unit != "task", mininterval=0.2, **options)
    # A bar of no width leaves the figures alone. The bar's own file would get a line end at the close.
    return _ProgressLines(unit_scale=unit != "task", mininterval=LOG_SECONDS, ncols=0, file=io.StringIO(), **options)


def size_text(size: float) -> str:
    return tqdm.format_sizeof(size, "B")


def shape_text(shape: Sequence[int | None]) -> str:
    return " x ".join("varies" if size is None else str(size) for size in shape) or "one value"


def drops_text(dropped: Mapping[str, int], word: str = "") -> str:
    """As in "7 blank, 2 duplicate". The commonest come first, and a map function's many reasons are summed up."""
    commonest = Counter(dropped).most_common()
    parts = [f"{count:,} {word}{' '.join(reason.split())}" for reason, count in commonest[:_REASONS_SHOWN]]
    if others := commonest[_REASONS_SHOWN:]:
        parts.append(f"{sum(count for _, count in others):,} for other reasons")
    return ", ".join(parts)


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"

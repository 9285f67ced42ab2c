"""What the sources hand to the rest of the writer."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from train_io.errors import redact
from wdsprep.blobs.blob import RowBlobs
from wdsprep.counts import Finding

BlobColumns = dict[str, list[RowBlobs]]  # By the keys of `Recipe.blob_templates`.
BY_CONTENT = "content-"  # Starts a stamp that is a hash of the file, which a server's headers cannot confirm.


@dataclass(frozen=True)
class CopiedRows:
    """What a file is that the driver has made of a source's `rows`."""

    setting: str  # As in "sources.web.rows".
    first_row: int
    checksum: str
    holds_pickles: bool
    folder: str  # Where its rows' paths start.


@dataclass(frozen=True)
class InputFile:
    url: str  # An absolute path or an fsspec URL. It can be signed, so show it only through `redact`.
    size: int
    stamp: str  # Changes when the file does.
    delimiter: str | None = None  # Where a Hub dataset's card gives one.
    ranges: bool = True  # False on a web server that can only send it from the start.
    copied: CopiedRows | None = None

    @property
    def name(self) -> str:
        """For messages."""
        return self.copied.setting if self.copied else redact(self.url)


@dataclass(frozen=True)
class Part:
    """A stretch of one file that can be read alone. Neighbouring parts give each row exactly once."""

    file: InputFile
    start: int  # Offsets into the stored bytes, for every format.
    end: int
    size: int  # About how many stored bytes it covers.
    # Its file is a single document too long to hold, which `read_text` or `read_tokens` streams.
    long: bool = False
    true_names: tuple[str, ...] | None = None  # Its file's columns that are named like `input?`, if known.
    # Where a cut task has copied its rows out of that stretch: its file in scratch, and how many it cut before.
    stored_as: str | None = None
    number: int = 0

    @property
    def is_whole(self) -> bool:
        return (self.start, self.end) == (0, self.file.size)

    @property
    def starts_file(self) -> bool:
        """The copies of a source's `rows` count as one file."""
        return self.start == self.number == 0 and not (self.file.copied and self.file.copied.first_row)

    @classmethod
    def whole(cls, file: InputFile, *, long: bool = False) -> "Part":
        return cls(file, 0, file.size, file.size, long)


@dataclass(frozen=True)
class Inputs:
    """The files of one source, in order."""

    files: list[InputFile]
    fingerprint: str  # Of the files, and not of where they lie.
    revision: str | None = None  # The commit of a Hub source.
    # Under a limit, only the first `rows` are copied: this share of them, where their number is known.
    is_whole: bool = True
    share: float | None = 1


@dataclass
class Documents:
    """A batch of rows, after `map`, `clean`, the templates and `max_chars`."""

    count: int  # Rows kept. Rows read are these and the dropped.
    texts: dict[str, pa.LargeStringArray]  # By the keys of `Recipe.templates_of`: valid UTF-8, and no nulls.
    locate: Callable[[int], str]  # "file:line" of a kept row; may be slow.
    # For "text" and kept sequences that are chats: the messages and the tools of each, in the layout of their columns.
    chats: dict[str, list[tuple[Any, Any]]] = field(default_factory=dict)
    dropped: Counter[str] = field(default_factory=Counter)  # "blank", "bad_row", and a map function's reasons.
    bad_rows: list[str] = field(default_factory=list)  # "file:line: what is wrong", under `on_error: skip`.
    blanks: Counter[str] = field(default_factory=Counter)  # By column path: the rows that its blanks dropped.
    filled: Counter[str] = field(default_factory=Counter)  # By a path that may be blank: the rows that have a value.
    findings: Counter[Finding] = field(default_factory=Counter)
    blobs: BlobColumns = field(default_factory=dict)
    empty_rows: int = 0  # As `Tally` counts them.
    names_files: bool = False  # Some row, kept or not, gives the path of a blob.

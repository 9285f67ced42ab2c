"""A text or token file that is one document of any size, read by many tasks in bounded memory."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import xxhash

from wdsprep.arrays import Ragged
from wdsprep.errors import WdsprepError
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Task
from wdsprep.recipe.schema import Source
from wdsprep.shaping.shape import Shape
from wdsprep.sources import read_text, read_tokens
from wdsprep.sources.types import Part
from wdsprep.tokenizing.backends import reference_for
from wdsprep.tokenizing.guard import backend_for
from wdsprep.tokenizing.seams import CONTEXT_CHARS, MAX_UNBROKEN_CHARS, Encode, encode_pieces, find_seam, unbroken_error

_TOKENS_A_PIECE = 1 << 20
_SEARCH_CHARS = 1 << 13


class Measure(Task, frozen=True):
    source: str
    file_number: int
    parts: list[Part]

    def identity(self) -> Any:
        return self.source, self.file_number


class Measured(Result):
    digest: bytes
    drop_reason: str | None = None


def measure(job: Job, task: Measure) -> Measured:
    """What must be known of the whole document before any piece of it is kept."""
    recipe, source = job.recipe, job.recipe.sources[task.source]
    hasher, needs_digest = xxhash.xxh3_128(), recipe.dedup or bool(recipe.holdout)
    if source.tokens:
        for part in task.parts:
            hasher.update(np.ascontiguousarray(read_tokens(source, part)).data)
        return Measured(hasher.digest())
    seen = stripped = 0  # Characters since the first that is no space, and up to the last such.
    for chunk in _text(source, task.parts):
        hasher.update(chunk.encode())
        chunk = chunk if seen else chunk.lstrip()
        stripped = seen + len(chunk.rstrip()) if chunk.strip() else stripped
        seen += len(chunk)
        if not needs_digest and stripped >= max(1, recipe.filter.min_chars):
            break
    reason = "blank" if not stripped else "min_chars" if stripped < recipe.filter.min_chars else None
    return Measured(hasher.digest() if needs_digest else bytes(16), reason)


def pieces_of_ids(
    shape: Shape, fast: bool, source: Source, parts: list[Part], is_first: bool, is_last: bool
) -> Iterator[np.ndarray]:
    """The ids, without special tokens, that these neighbouring parts contribute."""
    if source.tokens:
        for ids in (read_tokens(source, part) for part in parts):
            yield from (ids[start : start + _TOKENS_A_PIECE] for start in range(0, len(ids), _TOKENS_A_PIECE))
        return
    assert shape.pipeline is not None
    backend = backend_for(shape.pipeline, shape.parse_specials, fast)
    reference = reference_for(shape.pipeline, shape.parse_specials).encode_text

    def lead_in(start: int) -> str:
        return _up_to_seam(reference, read_text(source, replace(parts[0], start=start, end=parts[0].file.size)))

    def encode(text: str) -> np.ndarray:
        return backend.encode(Ragged.from_texts([text])).values

    # A unit starts at the first seam after its first byte, and ends at the first one after its last.
    skipped = "" if is_first else lead_in(parts[0].start)
    chunks = _without(len(skipped), chain(_text(source, parts), [] if is_last else [lead_in(parts[-1].end)]))
    yield from encode_pieces(encode, reference, chunks, skipped[-CONTEXT_CHARS:])


def _text(source: Source, parts: list[Part]) -> Iterator[str]:
    room = source.max_chars
    for chunk in chain.from_iterable(read_text(source, part) for part in parts):
        yield chunk[:room]
        if room is not None and (room := room - len(chunk)) <= 0:
            return


def _without(count: int, chunks: Iterable[str]) -> Iterator[str]:
    for chunk in chunks:
        yield chunk[count:]
        count = max(0, count - len(chunk))
    if count:  # The next unit starts before this one does, so both would hold the text between.
        raise WdsprepError("a long document has too few breaks between words to be cut. Split it into several files.")


def _up_to_seam(reference: Encode, chunks: Iterator[str]) -> str:
    """The text before the first seam, or all of it. Two neighbouring units must agree on it, however it is chunked."""
    text, start = "", 0
    while start <= MAX_UNBROKEN_CHARS:
        while len(text) < start + 2 * _SEARCH_CHARS and (chunk := next(chunks, None)) is not None:
            text += chunk
        if (seam := find_seam(reference, text, start, start + _SEARCH_CHARS)) or start >= len(text):
            return text[:seam]
        start += _SEARCH_CHARS
    raise unbroken_error(text)

"""A text or token file that is one document of any size, read in bounded memory."""

import contextlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, ClassVar

import numpy as np
import xxhash
from msgspec import structs

from train_io.errors import printable, redact
from train_io.ragged import Ragged
from wdsprep.arrays import join_rows, truncate
from wdsprep.counts import Tally
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Runner, Task
from wdsprep.fields.candidates import Candidates, bad_row_error
from wdsprep.fields.digests import Digests, as_integers, speller
from wdsprep.fields.row_spec import RowSpec
from wdsprep.fields.shaper import Shaper
from wdsprep.fields.special_tokens import without_specials
from wdsprep.fields.text_checks import TextChecks
from wdsprep.matching.minhash import SLOTS, signature_of_stream
from wdsprep.recipe.allow import stop_unless_allowed
from wdsprep.recipe.source import Source
from wdsprep.records import KeyedRecords, TokenColumns
from wdsprep.sources import Part, read_text, read_tokens
from wdsprep.stages.intake import RecordSpill
from wdsprep.stages.ordinals import ROW_BITS
from wdsprep.stages.read_task import ReadResult, ReadTask
from wdsprep.storage.folder import Folder
from wdsprep.tokenizing.seams import UnbrokenTextError, encode_pieces, up_to_seam

_TOKENS_A_PIECE = 1 << 20


class MeasureTask(Task, frozen=True):
    unit: ReadTask

    def identity(self) -> Any:
        return self.unit.source, self.unit.file_number


class Measures(Result):
    """What must be known of the whole document before any of it is kept."""

    digest: bytes = bytes(16)  # Zeros where the recipe does not need it.
    signature: bytes = bytes(SLOTS)  # Likewise.
    drop_reason: str | None = None


def measured(runner: Runner, unit: ReadTask) -> Measures:
    recipe = runner.job.recipe
    if recipe.sources[unit.source].tokens and not recipe.needs_digests:
        return Measures()
    return next(runner.each(measure, [MeasureTask(unit)]))[1]


def measure(job: Job, task: MeasureTask) -> Measures:
    measures = _measured_without_ids(job, task)
    if job.recipe.near and not measures.drop_reason:
        whole = _LongDocumentTask(**structs.asdict(task.unit), measures=measures, first_unit=task.unit.number)
        with contextlib.suppress(UnbrokenTextError):  # Its unit makes it a bad row.
            measures.signature = _signature(Shaper(job.spec, job.backend, task.unit.source, Tally()), whole).tobytes()
    return measures


def _signature(shaper: Shaper, whole: "_LongDocumentTask") -> np.ndarray:
    unknown_id = shaper.backend.tokenizer.unknown_id if shaper.backend and not shaper.source.tokens else None
    has_unknown = False

    def watched() -> Iterator[np.ndarray]:
        nonlocal has_unknown
        for ids in whole.ids(shaper):
            has_unknown |= unknown_id is not None and unknown_id in ids
            yield ids

    signature = signature_of_stream(watched())
    if has_unknown and shaper.backend:
        return signature_of_stream(map(speller(shaper.backend), text_of(shaper.source, whole.parts)))
    return signature


def _measured_without_ids(job: Job, task: MeasureTask) -> Measures:
    recipe, source, hasher = job.recipe, job.recipe.sources[task.unit.source], xxhash.xxh3_128()
    if source.tokens:
        for part in task.unit.parts:
            hasher.update(np.ascontiguousarray(read_tokens(source, part)).data)
        return Measures(hasher.digest())
    seen = stripped = 0  # Characters since the first that is no space, and up to the last such.
    for text in text_of(source, task.unit.parts):
        hasher.update(text.encode())
        text = text if seen else text.lstrip()
        stripped = seen + len(text.rstrip()) if text.strip() else stripped
        seen += len(text)
        if not recipe.needs_digests and stripped >= max(1, recipe.filter.min_chars):
            return Measures()
    if stripped < max(1, recipe.filter.min_chars):
        return Measures(drop_reason="min_chars" if stripped else "blank")
    return Measures(hasher.digest())


def long_document_tasks(spec: RowSpec, whole: ReadTask, measures: Measures) -> list[ReadTask]:
    """The units of the document whose parts `whole` holds, numbered from its number on."""
    recipe = spec.recipe
    quota = None if recipe.filter.vocab_size else whole.quota  # Under that filter, its last id can still drop it.
    common: dict[str, Any] = structs.asdict(whole) | {"quota": quota, "measures": measures, "first_unit": whole.number}
    if spec.mode.token_limit(has_answer=False):
        return [ReadTruncatedTask(**common)]
    shares = [whole.parts] if recipe.sources[whole.source].max_chars else [[part] for part in whole.parts]
    return [
        structs.replace(ReadPiecesTask(**common), number=number, parts=share, ends_document=share is shares[-1])
        for number, share in enumerate(shares, whole.number)
    ]


class _LongDocumentTask(ReadTask, frozen=True, kw_only=True):
    measures: Measures
    first_unit: int

    @property
    def starts_document(self) -> bool:
        return self.number == self.first_unit

    def records(
        self, shaper: Shaper, scratch: Folder | None, result: ReadResult
    ) -> Generator[KeyedRecords, None, None]:
        result.tally.read = 1 if self.starts_document else 0
        result.drop_reason = self.measures.drop_reason
        if result.drop_reason:
            return
        try:
            yield from self._records(shaper, result)
        except UnbrokenTextError as error:
            problem = printable(redact(f"{self.parts[0].file.url}: {error}"))
            if shaper.source.on_error == "fail":
                raise bad_row_error(problem) from None
            result.tally.list_bad_rows([problem])
            result.drop_reason = "bad_row"

    def _records(self, shaper: Shaper, result: ReadResult) -> Iterator[KeyedRecords]:
        raise NotImplementedError

    def _record(self, shaper: Shaper, candidates: Candidates, tokens: TokenColumns) -> KeyedRecords:
        signatures = np.frombuffer(self.measures.signature, np.uint8)[None] if shaper.recipe.near else None
        return shaper.records(candidates, tokens, {}, Digests(as_integers([self.measures.digest])), signatures)

    def kept_spills(self, spec: RowSpec, results: Sequence[ReadResult], tally: Tally) -> list[RecordSpill]:
        if reasons := [result.drop_reason for result in results if result.drop_reason]:
            tally.count_drops(reasons[0])
            return []
        return super().kept_spills(spec, results, tally)

    def ids(self, shaper: Shaper) -> Iterator[np.ndarray]:
        """This unit's ids, without special tokens. It runs from the first seam in it to the first one after it."""
        source, backend = shaper.source, shaper.backend
        if source.tokens:
            for ids in (read_tokens(source, part) for part in self.parts):
                yield from (ids[start : start + _TOKENS_A_PIECE] for start in range(0, len(ids), _TOKENS_A_PIECE))
            return
        assert backend is not None
        first = self.parts[0]

        def text_up_to_seam(start: int) -> str:
            return up_to_seam(backend.probe, read_text(source, replace(first, start=start, end=first.file.size)))

        previous_units_end = "" if self.starts_document else text_up_to_seam(first.start)
        own_end = "" if self.ends_document else text_up_to_seam(self.parts[-1].end)
        texts = _without_start(len(previous_units_end), chain(text_of(source, self.parts), [own_end]))
        checks = TextChecks(backend, shaper.tally)

        def encode(pieces: Ragged) -> Ragged:
            checks.check_plain(pieces)
            return backend.encode(pieces)

        yield from encode_pieces(encode, backend.probe, texts, previous_units_end)


class ReadTruncatedTask(_LongDocumentTask, frozen=True):
    """Where a document is one row: it is one unit, which holds only the end that truncation keeps."""

    def _records(self, shaper: Shaper, result: ReadResult) -> Iterator[KeyedRecords]:
        field, kept, total = shaper.spec.tokens, Ragged.single(np.zeros(0, np.uint32)), 0
        for ids in self.ids(shaper):
            kept = truncate(join_rows(kept, Ragged.single(ids)), field.mode.length, field.truncation_side)
            total += len(ids)
        candidates = Candidates(1, shaper.source, shaper.backend, result.tally)
        candidates.truncated_tokens += total - len(kept.values)
        yield self._record(shaper, candidates, field.from_ids(candidates, kept))


class ReadPiecesTask(_LongDocumentTask, frozen=True):
    """Where a document runs on through rows: each piece is a record, and their one key keeps them together."""

    gives_pieces: ClassVar[bool] = True

    def _records(self, shaper: Shaper, result: ReadResult) -> Iterator[KeyedRecords]:
        is_first_piece = self.starts_document
        for ids in filter(len, self._with_special_tokens(shaper, result)):
            candidates = Candidates(1, shaper.source, shaper.backend, result.tally)
            piece = self._record(shaper, candidates, shaper.spec.tokens.learnt_whole(Ragged.single(ids)))
            yield replace(piece, starts_document=np.array([is_first_piece]))
            is_first_piece = False
        if is_first_piece and not result.drop_reason:
            result.drop_reason = "blank"

    def _with_special_tokens(self, shaper: Shaper, result: ReadResult) -> Iterator[np.ndarray]:
        field, vocab_size = shaper.spec.tokens, shaper.recipe.filter.vocab_size
        # A token file has the tokenizer's own special tokens already.
        prefix, suffix = ([], field.eos) if shaper.source.tokens else (field.prefix, field.suffix)
        prefix, suffix = prefix if self.starts_document else [], suffix if self.ends_document else []
        yield np.array(prefix)
        for ids in _without_own_specials(self.ids(shaper), prefix, suffix):
            if vocab_size and ids.max(initial=0) >= vocab_size:
                result.drop_reason = "vocab_size"
                return
            if shaper.source.tokens:
                self._require_known_ids(shaper, int(ids.max(initial=0)))
            field.count_lost_tokens(result.tally, Ragged.single(ids))
            yield ids
        yield np.array(suffix)

    def _require_known_ids(self, shaper: Shaper, highest: int) -> None:
        tokenizer = shaper.spec.tokenizer
        if tokenizer and highest > tokenizer.highest_id:
            problem = (
                f"{self.parts[0].file.url} holds the id {highest:,}, and the highest of {tokenizer.name} is "
                f"{tokenizer.highest_id:,}. Check the tokenizer, and the source's dtype and its byte order."
            )
            stop_unless_allowed(shaper.recipe.allow, ("vocabulary", problem))

    def document_starts(self, ordinals: np.ndarray) -> np.ndarray:
        return np.full_like(ordinals, self.first_unit << ROW_BITS)

    def kept_spills(self, spec: RowSpec, results: Sequence[ReadResult], tally: Tally) -> list[RecordSpill]:
        """Only now is the document's length known."""
        spills = super().kept_spills(spec, results, tally)
        if tokens := sum(spill.weight for spill in spills):
            tally.count_lengths(np.array([tokens]), spec.mode.length)
        if spec.recipe.sequence_settings.overflow == "drop" and tokens > spec.mode.length:
            tally.count_drops("overflow")
            return []
        return spills


def _without_own_specials(pieces: Iterable[np.ndarray], prefix: list[int], suffix: list[int]) -> Iterator[np.ndarray]:
    """Of the first piece and the last, so that adding `prefix` and `suffix` doubles none."""
    end = np.zeros(0, np.uint32)
    for piece, following in pairwise(chain(filter(len, pieces), [end])):
        yield without_specials(Ragged.single(piece), prefix, suffix if following is end else []).values
        prefix = []


def text_of(source: Source, parts: list[Part]) -> Iterator[str]:
    room = source.max_chars
    for text in chain.from_iterable(read_text(source, part) for part in parts):
        yield text[:room]
        if room is not None:
            room -= len(text)
            if room <= 0:
                return


def _without_start(count: int, texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        yield text[count:]
        count = max(0, count - len(text))
    if count:  # The next unit starts before this one does, so both would hold the text between.
        raise UnbrokenTextError("the text has too few breaks between words to be cut")

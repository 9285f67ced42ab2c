"""Examples for `report`: a few dropped documents, each beside what it matched."""

from collections.abc import Iterable
from itertools import takewhile

import msgspec
import numpy as np

from train_io.format.manifest import DroppedExample
from wdsprep.counts import EXAMPLES_A_REASON
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Runner, Task
from wdsprep.records import KeyedRecords
from wdsprep.stages.intake import Intake
from wdsprep.stages.ordinals import sort_keys_of
from wdsprep.stages.tombstones import TombstoneResult
from wdsprep.storage.spill import Range, read_columns
from wdsprep.tokenizing.backend import Reference

_SHOWN_TOKENS, _TOKENS_BEFORE_DIFFERENCE = 80, 40


class Document(msgspec.Struct, frozen=True, order=True):
    ordinal: int
    split: str


class Match(msgspec.Struct, frozen=True):
    dropped: Document
    matched: Document | int  # A number is an index in `dedup.against`, or for `decontaminate` among the held-out texts.
    score: float | None = None  # For a near copy.
    run_hash: int = 0  # For a shared run of words.


class MatchResult(TombstoneResult):
    matches: list[Match] = []  # A few.


def first_matches(matches: Iterable[Match]) -> list[Match]:
    """Enough for the examples, one a document. Those that may be exact copies come last."""
    by_document: dict[Document, Match] = {}
    for match in sorted(matches, key=lambda match: (match.score == 1, match.dropped)):
        by_document.setdefault(match.dropped, match)
    return list(by_document.values())[:EXAMPLES_A_REASON]


def _described(intake: Intake, document: Document) -> str:
    return f"{intake.spill_at(document.split, document.ordinal).source}, in {document.split}"


def add_example(intake: Intake, reason: str, match: Match, text: str, matched_place: str, matched_text: str) -> None:
    place = _described(intake, match.dropped)
    example = DroppedExample(reason, place, text, b"", match.score, matched_place, matched_text)
    intake.tallies[intake.spill_at(match.dropped.split, match.dropped.ordinal).source].add_examples([example])


class CopiesTask(Task, frozen=True):
    documents: list[tuple[Range, int]]  # One or two, each as its slice and its ordinal.


class CopiesResult(Result):
    texts: list[str]
    are_exact: bool


def add_examples_of_copies(runner: Runner, intake: Intake, reason: str, results: Iterable[MatchResult]) -> None:
    """Their texts are decoded from their records, around the first difference."""

    def located(document: Document) -> tuple[Range, int]:
        (key,) = sort_keys_of(runner.job.recipe, document.split, np.array([document.ordinal], np.uint64))
        return intake.spill_at(document.split, document.ordinal).records.slice_with(int(key)), document.ordinal

    matches = first_matches(match for result in results for match in result.matches)
    pairs = [[each for each in (match.dropped, match.matched) if isinstance(each, Document)] for match in matches]
    tasks = [CopiesTask(list(map(located, pair))) for pair in pairs]
    for match, (_, shown) in zip(matches, runner.each(decode_copies, tasks), strict=True):
        if not shown.are_exact:  # Those are counted as duplicates.
            matched, earlier = match.matched, runner.job.spec.earlier
            place = str(earlier[matched].store) if isinstance(matched, int) else _described(intake, matched)
            add_example(intake, reason, match, shown.texts[0], place, "".join(shown.texts[1:]))


def decode_copies(job: Job, task: CopiesTask) -> CopiesResult:
    ids, digests = [], set()
    for stored, ordinal in task.documents:
        records = KeyedRecords.from_columns(read_columns(job.scratch, [stored]))
        assert records.digest is not None
        (row,) = np.flatnonzero(records.ordinal == ordinal).tolist()
        ids.append(records.tokens.ids.row(row).tolist())
        digests.add(records.digest[row].tobytes())
    equal_ids = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(ids[0], ids[-1], strict=False)))
    start = 0 if ids[0] == ids[-1] else max(0, equal_ids - _TOKENS_BEFORE_DIFFERENCE)
    return CopiesResult([_excerpt(job, each, start) for each in ids], are_exact=len(digests) < len(ids))


def _excerpt(job: Job, ids: list[int], start: int) -> str:
    shown = ids[start : start + _SHOWN_TOKENS]
    text = Reference.load(job.spec.tokenizer, True).decode(shown) if job.spec.tokenizer else " ".join(map(str, shown))
    return f"{'…' if start else ''}{text}{'…' if start + _SHOWN_TOKENS < len(ids) else ''}"

"""`decontaminate`: drop a training document that shares a run of words with a document of the named splits.

The runs of those splits set the bits of a *screen*. Few runs of a training document hit a set bit, and only these
*suspects* go through the exchange, where they meet the real runs. So memory is bounded however large either side is.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from wdsprep.arrays import group_starts
from wdsprep.counts import EXAMPLES_A_REASON, own_reason
from wdsprep.execution import exchange
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Runner, Task
from wdsprep.matching.word_runs import RUN_WORDS, excerpt, held_out_runs, suspect_runs
from wdsprep.recipe.values import TRAIN
from wdsprep.records import Columns, concat_columns, take_rows
from wdsprep.stages.compare.matches import Document, Match, MatchResult, add_example, first_matches
from wdsprep.stages.compare.texts import Texts, held_out_texts, texts_at, texts_in
from wdsprep.stages.intake import Intake, Tombstones
from wdsprep.stages.tombstones import gathered, write_tombstones
from wdsprep.storage.spill import Range, Spill, read_columns, write_columns, write_sorted

REASON = own_reason(
    "contaminated",
    f"Each has a short held-out text, or {RUN_WORDS} words of a longer one, and `wdsprep report` shows which. If "
    "those are boilerplate, take it out of the held-out source with a map function.",
)
_SCREEN_BITS_A_RUN, _MOST_SCREEN_BITS = 64, 1 << 29
_SHOWN_CHARS = 600


class _TextsTask(Task, frozen=True):
    texts: Texts

    def identity(self) -> Any:
        return self.texts.identity()


class RunsTask(_TextsTask, frozen=True):
    number: int  # Among all such tasks. Its runs carry it, so that an example can be found again.

    def identity(self) -> Any:
        return self.texts.identity(), self.number


class RunsResult(Result):
    spills: list[Spill]
    runs: int = 0  # At least as many as they hold.


class ScreenTask(Task, frozen=True):
    runs: list[Range]
    bits: int  # A power of two.


class ScreenResult(Result):
    screen: Range


class SuspectsTask(_TextsTask, frozen=True):
    screen: Range | None  # None where so many runs are held out that they would set nearly every bit.

    def identity(self) -> Any:
        return self.texts.identity(), self.screen


class ContaminatedTask(Task, frozen=True):
    suspects: list[Range]
    runs: list[Range]


class ExcerptTask(_TextsTask, frozen=True):
    ordinal: int | None  # None for any of the texts.
    run_hash: int

    def identity(self) -> Any:
        return self.texts.identity(), self.ordinal, self.run_hash


class ExcerptResult(Result):
    text: str


def find_contaminated(runner: Runner, intake: Intake) -> Tombstones:
    recipe = runner.job.recipe
    held_out = [texts for split in recipe.decontaminate for texts in held_out_texts(recipe, intake, split)]
    found = runner.all(spill_runs, [RunsTask(texts, number) for number, texts in enumerate(held_out)], "held-out words")
    runs = [spill for result in found for spill in result.spills]
    if not runs:
        return {}
    screen = _screen(runner, runs, sum(result.runs for result in found))
    screened = runner.all(
        spill_suspects, [SuspectsTask(texts, screen) for texts in texts_in(recipe, intake, TRAIN)], "words"
    )
    suspects = [spill for result in screened for spill in result.spills]
    buckets = [each for each in exchange.exchange(runner, suspects, companions={REASON: runs}) if each.companions]
    tasks = [ContaminatedTask(some, each.companions[REASON]) for each in buckets for some in _task_sized(each.ranges)]
    results = runner.all(drop_contaminated, tasks, "decontaminate")
    _add_examples(runner, intake, held_out, results)
    return gathered(results)


def _screen(runner: Runner, runs: list[Spill], count: int) -> Range | None:
    if count > _MOST_SCREEN_BITS:
        return None
    bits = min(1 << (count * _SCREEN_BITS_A_RUN).bit_length(), _MOST_SCREEN_BITS)
    return next(runner.each(build_screen, [ScreenTask([spill.whole for spill in runs], bits)]))[1].screen


def _task_sized(ranges: list[Range]) -> list[list[Range]]:
    """Boilerplate is one key in any number of documents, which the exchange cannot divide."""
    task_numbers = np.cumsum([each.end - each.start for each in ranges]) // exchange.MAX_BUCKET_BYTES
    return [ranges[start:end] for start, end in pairwise(group_starts(task_numbers))]


def spill_runs(job: Job, task: RunsTask) -> RunsResult:
    def found() -> Iterator[Columns]:
        for _, texts in task.texts.batches(job):
            hashes = held_out_runs(texts).hashes
            yield {"sort_key": hashes, "task": np.full(len(hashes), task.number, np.uint32)}

    result = RunsResult([])
    for columns in _spill_sized(found()):
        distinct = take_rows(columns, np.unique(columns["sort_key"], return_index=True)[1])
        result.runs += len(distinct["sort_key"])
        _add_spill(job, task, distinct, result)
    return result


def build_screen(job: Job, task: ScreenTask) -> ScreenResult:
    screen = np.zeros(task.bits // 8, np.uint8)
    for stored in task.runs:
        np.bitwise_or.at(screen, *_bytes_and_bits(read_columns(job.scratch, [stored])["sort_key"], len(screen)))
    stored = write_columns(job.scratch, task.name, {"screen": screen})
    return ScreenResult(stored, files={stored.name: stored.end})


def _bytes_and_bits(hashes: np.ndarray, screen_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each lies in a screen."""
    return (hashes.view(np.int64) >> 3) & (screen_bytes - 1), np.uint8(1) << (hashes.astype(np.uint8) & 7)


def spill_suspects(job: Job, task: SuspectsTask) -> RunsResult:
    screen = read_columns(job.scratch, [task.screen])["screen"] if task.screen else np.full(1, 255, np.uint8)

    def passes_screen(hashes: np.ndarray) -> np.ndarray:
        screen_bytes, bits = _bytes_and_bits(hashes, len(screen))
        return (screen[screen_bytes] & bits) > 0

    def found() -> Iterator[Columns]:
        for ordinals, texts in task.texts.batches(job):
            hashes, rows = suspect_runs(texts, passes_screen)
            yield {"sort_key": hashes, "ordinal": ordinals[rows]}

    result = RunsResult([])
    for columns in _spill_sized(found()):
        _add_spill(job, task, columns, result)
    return result


def _spill_sized(batches: Iterable[Columns]) -> Iterator[Columns]:
    """None is empty."""
    held, held_bytes = [], 0
    for columns in batches:
        held.append(columns)
        held_bytes += sum(column.nbytes for column in columns.values())
        if held_bytes >= exchange.SPILL_BYTES:
            yield concat_columns(held)
            held, held_bytes = [], 0
    if held_bytes:
        yield concat_columns(held)


def _add_spill(job: Job, task: Task, columns: Columns, result: RunsResult) -> None:
    spill = write_sorted(job.scratch, f"{task.name}-{len(result.spills)}", columns)
    result.spills.append(spill)
    result.files[spill.name] = spill.size


def drop_contaminated(job: Job, task: ContaminatedTask) -> MatchResult:
    suspects, runs = read_columns(job.scratch, task.suspects), read_columns(job.scratch, task.runs)
    runs = take_rows(runs, np.lexsort((runs["task"], runs["sort_key"])))
    nearest = np.minimum(np.searchsorted(runs["sort_key"], suspects["sort_key"]), len(runs["sort_key"]) - 1)
    shared = np.flatnonzero(runs["sort_key"][nearest] == suspects["sort_key"])
    shared = shared[np.argsort(suspects["sort_key"][shared], kind="stable")]
    ordinals, first_of_each = np.unique(suspects["ordinal"][shared], return_index=True)
    matches = []
    for ordinal, run in zip(ordinals[:EXAMPLES_A_REASON].tolist(), nearest[shared[first_of_each]], strict=False):
        matches.append(Match(Document(ordinal, TRAIN), int(runs["task"][run]), run_hash=int(runs["sort_key"][run])))
    written = write_tombstones(job, task, {TRAIN: ordinals})
    return MatchResult(written.tombstones, matches, files=written.files)


def _add_examples(runner: Runner, intake: Intake, held_out: list[Texts], results: list[MatchResult]) -> None:
    for match in first_matches(match for result in results for match in result.matches):
        assert isinstance(match.matched, int)
        ordinal, matched = match.dropped.ordinal, held_out[match.matched]
        tasks = [
            ExcerptTask(texts_at(intake, TRAIN, ordinal), ordinal, match.run_hash),
            ExcerptTask(matched, None, match.run_hash),
        ]
        text, matched_text = (result.text for _, result in runner.each(find_excerpt, tasks))
        add_example(intake, REASON, match, text, f"{matched.source}, in {matched.split}", matched_text)


def find_excerpt(job: Job, task: ExcerptTask) -> ExcerptResult:
    for ordinals, texts in task.texts.batches(job):
        hashes, rows = suspect_runs(texts, lambda hashes: np.ones(len(hashes), bool))
        for row in np.unique(rows[hashes == task.run_hash]).tolist():
            if task.ordinal in (None, ordinals[row]) and (found := excerpt(texts[row], task.run_hash)):
                return ExcerptResult(found[:_SHOWN_CHARS])
    return ExcerptResult("")  # Only if a long document's file has changed meanwhile.

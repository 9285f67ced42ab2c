"""The documents' texts for `decontaminate`: those that the read stage has kept, and those that are read again."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from train_io.ragged import Ragged
from wdsprep.arrays import group_starts, to_texts
from wdsprep.execution.job import Job
from wdsprep.fields.own_text import OwnText
from wdsprep.matching import word_runs
from wdsprep.recipe.schema import Recipe
from wdsprep.recipe.values import TRAIN
from wdsprep.sources import Part, read_documents
from wdsprep.stages.intake import Intake, LongDocument
from wdsprep.stages.long_documents import text_of
from wdsprep.stages.units import parts_by_file
from wdsprep.storage.spill import Range, read_columns

Batch = tuple[np.ndarray, list[str]]  # Short texts, and for each the ordinal of the document that it is a part of.
_PART_BYTES = 16 << 20


@dataclass(frozen=True)
class Texts:
    """Of some documents of one source and split. They are either `spilled`, or read again from a `part` of a file."""

    source: str
    split: str
    spilled: Range | None = None
    part: Part | None = None
    file_number: int = 0
    ordinal: int = 0  # Of a long document in train. No other that is read again needs one.

    def identity(self) -> Any:
        """Without a URL, which differs between runs if it is signed."""
        span = self.part and (self.part.start, self.part.end)
        return self.source, self.split, self.spilled, span, self.file_number, self.ordinal

    def batches(self, job: Job) -> Iterator[Batch]:
        if self.part is None:
            assert self.spilled is not None
            columns = read_columns(job.scratch, [self.spilled])
            yield from _in_passages(columns["sort_key"], columns["text"])
        elif self.part.long:
            ordinal = np.array([self.ordinal], np.uint64)
            chunks = text_of(job.recipe.sources[self.source], [self.part])
            yield from ((ordinal, [passage]) for passage in word_runs.passages(chunks))
        else:
            for texts in _every_form(job.recipe, self.source, self.part):
                yield from _in_passages(np.zeros(len(texts), np.uint64), texts)


def _every_form(recipe: Recipe, name: str, part: Part) -> Iterator[Ragged]:
    """A test can be quoted without its template's words, and without its answer."""
    own_text = OwnText(recipe, name)
    for documents in read_documents(recipe, name, part, any_text=True):
        yield own_text.sentences(documents)
        if own_text.has_fixed_words:
            yield own_text.values(documents)
        if (prompts := own_text.prompts(documents)) is not None:
            yield prompts


def _in_passages(ordinals: np.ndarray, texts: Ragged) -> Iterator[Batch]:
    for start, end in pairwise(group_starts(texts.offsets[1:] // word_runs.PASSAGE_CHARS) if len(texts) else []):
        first, *others = to_texts(texts[start:end])  # Only the first can be longer than a passage.
        if len(first) <= 2 * word_runs.PASSAGE_CHARS:
            yield ordinals[start:end], [first, *others]
            continue
        yield from ((ordinals[start : start + 1], [passage]) for passage in word_runs.passages([first]))
        yield ordinals[start + 1 : end], others


def texts_in(recipe: Recipe, intake: Intake, split: str) -> list[Texts]:
    """Of the sources that go into train: there, or in the split that `holdout` fills."""
    spilled = [Texts(spill.source, split, spill.texts.whole) for spill in intake.spills[split] if spill.texts]
    long = [each for each in intake.long_documents if each.split == split and recipe.sources[each.source].into == TRAIN]
    return spilled + list(map(_long_text, long))


def _long_text(document: LongDocument) -> Texts:
    part = Part.whole(document.file, long=True)
    return Texts(document.source, document.split, None, part, document.file_number, document.ordinal)


def held_out_texts(recipe: Recipe, intake: Intake, split: str) -> list[Texts]:
    """A source that goes into that split is read again, since a test that a filter drops is still a test."""
    found = texts_in(recipe, intake, split)
    for name in (name for name, source in recipe.sources.items() if source.into == split):
        for number, parts in enumerate(parts_by_file(recipe, name, intake.inputs[name].files, _PART_BYTES)):
            whole = [Part.whole(parts[0].file, long=True)] if parts[0].long else parts
            found += [Texts(name, split, None, part, number) for part in whole]
    return found


def texts_at(intake: Intake, split: str, ordinal: int) -> Texts:
    """A few that include the document at `ordinal`."""
    spill = intake.spill_at(split, ordinal)
    if spill.texts:
        return Texts(spill.source, split, spill.texts.slice_with(ordinal))
    return _long_text(next(each for each in intake.long_documents if each.ordinal == ordinal))

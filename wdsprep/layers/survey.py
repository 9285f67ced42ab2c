"""What the kept rows hold: their tokens, their classes and numbers, and the shapes of their arrays.

The base's counts are of all its rows. So where any are dropped, the rest are read and counted.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from train_io.fields.tokens import is_packed
from train_io.format.bfloat16 import without_bfloat16
from train_io.format.manifest import Field, Manifest, Split, Summary, ragged_token_fields
from wdsprep.counts import add_to, coarse_counts, number_summary
from wdsprep.execution.tasks import Result, Task
from wdsprep.fields.kind import Shape, common_shape
from wdsprep.layers.base import TOKENS, BaseRows, RowSet
from wdsprep.layers.job import LayerJob


class Survey(Result):
    tokens: int = 0
    documents: int = 0
    numbers: dict[str, dict[float, int]] = {}  # By field: how often each value occurs.
    shapes: dict[str, Shape] = {}

    def add(self, more: "Survey") -> None:
        self.tokens, self.documents = self.tokens + more.tokens, self.documents + more.documents
        for name, counts in more.numbers.items():
            add_to(self.numbers.setdefault(name, {}), counts)
        for name, shape in more.shapes.items():
            self.shapes[name] = common_shape([shape, self.shapes.get(name, shape)])

    def add_numbers(self, name: str, values: np.ndarray, are_classes: bool = False) -> None:
        values = values.reshape(-1)
        add_to(self.numbers.setdefault(name, {}), Counter(values.tolist()) if are_classes else coarse_counts(values))

    def add_shapes(self, name: str, arrays: Iterable[np.ndarray]) -> None:
        """An empty axis counts as one that varies, since a field's shape has no 0."""
        shapes = {tuple(size or None for size in shape) for shape in {array.shape for array in arrays}}
        self.add(Survey(shapes={name: common_shape(shapes)}))

    def summary(self, field: Field, classes: Iterable[str] = ()) -> Summary:
        counts = self.numbers.get(field.name, {})
        if classes:
            return Summary(classes={name: counts.get(number, 0) for number, name in enumerate(classes)})
        return number_summary(counts, is_whole="float" not in field.dtype)

    def split(self, base: Manifest, rows: int) -> Split:
        if base.sequence is None:
            return Split(rows, documents=rows)
        padding = 0 if base.sequence.mode == "ragged" else rows * base.sequence.length - self.tokens
        return Split(rows, self.tokens, padding, self.documents)


class SurveyTask(Task, frozen=True):
    split: str
    rows: RowSet

    def work(self) -> int:
        return len(self.rows)


def summarized_fields(base: Manifest) -> list[Field]:
    return [field for field in base.fields if field.name in base.summaries and field.name not in base.kept_sequences]


def varying_arrays(base: Manifest) -> list[str]:
    varying = {field.name for field in base.fields if field.is_array and not field.has_one_shape}
    return sorted(varying - ragged_token_fields(base))


def surveyed_fields(base: Manifest) -> list[str]:
    tokens = [TOKENS, "document_starts"] if base.sequence else []
    return [*tokens, *(field.name for field in summarized_fields(base)), *varying_arrays(base)]


def survey_base(job: LayerJob, task: SurveyTask) -> Survey:
    base, survey = job.spec.base.manifest, Survey()
    for rows in job.spec.base.scan(task.split, task.rows.numbers(), surveyed_fields(base)):
        if base.sequence:
            survey.add(Survey(int(np.sum(rows[TOKENS])), _documents(rows)))
        for field in summarized_fields(base):
            are_classes = bool(base.summaries[field.name].classes)
            survey.add_numbers(field.name, without_bfloat16(rows[field.name]), are_classes)
        for name in varying_arrays(base):
            survey.add_shapes(name, rows.columns[name])
    return survey


def _documents(rows: BaseRows) -> int:
    """Those that start in the rows."""
    sequence = rows.dataset.manifest.sequence
    if not (sequence and is_packed(sequence) and "document_starts" in rows.columns):
        return len(rows)
    starts = np.unpackbits(rows.columns["document_starts"], axis=1, count=sequence.length)
    return int(np.count_nonzero(starts & rows.columns.get("attention_mask", 1)))

"""What drops rows once they are embedded: `filter.similarity`, and images whose damage only decoding shows."""

from collections.abc import Mapping, Sequence

import numpy as np

from train_io.format.manifest import DroppedExample, Field
from train_io.ragged import Ragged
from wdsprep.arrays import take, to_texts, truncate
from wdsprep.blobs.column import fetch_column
from wdsprep.counts import own_reason
from wdsprep.errors import RecipeError
from wdsprep.fields.candidates import TEXT_BYTES, Candidates, bad_row_error, dropped_example
from wdsprep.fields.embedding import EmbeddingField, ImageEmbeddingField
from wdsprep.fields.kind import FieldKind
from wdsprep.recipe.allow import Problem, stop_unless_allowed
from wdsprep.recipe.schema import Recipe
from wdsprep.records import Columns, take_rows

SIMILARITY = own_reason(
    "similarity", "They score under filter.similarity.min. `wdsprep preview` shows the scores' spread."
)
SCORES = "filter.similarity"  # Their name among the manifest's summaries.
_ORIGIN, _TEXT, _FAULT = "filter.origin", "filter.text", "filter.fault"


class EmbeddedFilter(FieldKind):
    """It stores nothing. Its columns remember where each row came from, for a message or an example."""

    name, key = "the embedded filter", "filter"  # No field of a recipe can have that name.

    def __init__(self, recipe: Recipe, embeddings: Sequence[EmbeddingField]) -> None:
        self._recipe, self.similarity = recipe, recipe.filter.similarity
        by_name = {field.name: field for field in embeddings}
        self.compared = [by_name[name] for name in self.similarity.of] if self.similarity else []
        if self.compared:
            _check_comparable(recipe, *self.compared)
        self.may_drop = bool(self.similarity) or any(each.on_error == "skip" for each in recipe.sources.values())

    def stored_fields(self) -> list[Field]:
        return []

    def to_columns(self, candidates: Candidates) -> Columns:
        origins = Ragged.from_texts([candidates.origin(row) for row in range(candidates.count)])
        if not self.similarity:
            return {_ORIGIN: origins}
        embedded = [field.key for field in self.compared if field.settings.text is not None]
        texts = candidates.texts(embedded[0]) if embedded else candidates.own_texts(self._recipe)
        return {_ORIGIN: origins, _TEXT: truncate(texts, TEXT_BYTES)}

    def to_members(self, columns: Columns) -> Columns:
        return {}

    def fault_column(self, columns: Columns, faults: Mapping[int, str]) -> Columns:
        """For each row, what is wrong with it and where, or nothing."""
        if not (self.may_drop and self._recipe.limit):  # Then the row may lie past the limit, as shows later.
            self.located_faults(columns, faults)
        return _fault_column(columns, faults)

    def located_faults(self, columns: Columns, faults: Mapping[int, str]) -> list[str]:
        """`bad_rows`, for rows whose faults are in no column yet."""
        return self.bad_rows(columns | _fault_column(columns, faults), np.array(sorted(faults), np.int64))

    def bad_rows(self, columns: Columns, rows: np.ndarray) -> list[str]:
        """What is wrong with each, and where. Under `on_error: fail` that is an error."""
        sources, problems = list(self._recipe.sources.values()), to_texts(take(columns[_FAULT], rows))
        for source, problem in zip(columns["source"][rows].tolist(), problems, strict=True):
            if sources[source].on_error == "fail":
                raise bad_row_error(problem)
        return problems

    def unwanted(self, columns: Columns) -> dict[str, np.ndarray]:
        """By reason, from embedded columns."""
        unwanted = {"bad_row": columns[_FAULT].lengths > 0}
        if self.similarity:
            unwanted[SIMILARITY] = self.scores(columns) < self.similarity.min
        return unwanted

    def scores(self, columns: Columns) -> np.ndarray:
        """Each row's cosine, from the very vectors that are stored."""
        return cosines(*(columns[field.key] for field in self.compared))

    def example(self, columns: Columns, row: int) -> DroppedExample:
        """Of a row that scored too low."""
        one = take_rows(columns, slice(row, row + 1))
        names = [field.image_column for field in self.compared if isinstance(field, ImageEmbeddingField)]
        image = next(fetch_column(one[names[0]], self._recipe))[0] if names else None
        example = dropped_example(SIMILARITY, _text_at(one[_ORIGIN], 0), one[_TEXT].row(0), image)
        example.score = round(float(self.scores(one)[0]), 4)
        return example


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row; 0 for a vector of zeros."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return np.clip((first * second).sum(axis=1) / np.where(lengths > 0, lengths, 1), -1, 1)


def _fault_column(columns: Columns, faults: Mapping[int, str]) -> Columns:
    located = [""] * len(columns["source"])
    for row, fault in faults.items():
        located[row] = f"{_text_at(columns[_ORIGIN], row)}: {fault}"
    return {_FAULT: Ragged.from_texts(located)}


def _text_at(texts: Ragged, row: int) -> str:
    return texts.row(row).tobytes().decode()


def _check_comparable(recipe: Recipe, first: EmbeddingField, second: EmbeddingField) -> None:
    if first.model.width != second.model.width:
        raise RecipeError(
            f"filter.similarity compares {first.name} with {second.name}, but their vectors have "
            f"{first.model.width} and {second.model.width} values. Make both with one model."
        )
    if first.model.files != second.model.files:
        stop_unless_allowed(recipe.allow, two_models(first.model.files.name, second.model.files.name))


def two_models(first: str, second: str) -> Problem:
    return "two_models", (
        f"filter.similarity compares the vectors of two models, {first} and {second}. That means something only if "
        "one was trained to match the other. Make both with one model."
    )

"""`pack`: all of a split's documents as one stream of tokens, cut into rows of `length`."""

import numpy as np
from msgspec.structs import replace
from numpy.lib.stride_tricks import sliding_window_view

from train_io.arithmetic import ceil_div
from train_io.format.manifest import Field, Sequence, Split
from wdsprep.modes.mode import Mode, with_width
from wdsprep.records import Columns, Records


class SharedRows(Mode):
    """What `pack` and `fit` have in common: a row holds several documents, so records weigh their tokens."""

    ends_documents_with_eos = True

    def __init__(self, sequence: Sequence) -> None:
        super().__init__(replace(sequence, padding_side="right"))

    def weights(self, records: Records) -> np.ndarray:
        return records.tokens.ids.lengths

    def weight_of_rows(self, rows: int) -> int:
        return rows * self.length + self.overlap

    def _starts_field(self) -> Field:
        return Field("document_starts", "uint8", (ceil_div(self.length + self.overlap, 8),))  # A bit a token.


class Pack(SharedRows):
    """A position is a token. With `targets`, a row also holds the first token of the next."""

    def __init__(self, sequence: Sequence) -> None:
        super().__init__(sequence)
        self.stride, self.overlap = sequence.length, int(sequence.targets)

    def stored_fields(self, per_token: list[Field]) -> list[Field]:
        return [*with_width(per_token, self.length + self.overlap), self._starts_field()]

    def to_rows(self, records: Records, skip: int, count: int) -> Columns:
        def cut_into_rows(stream: np.ndarray) -> np.ndarray:
            used = stream[skip : skip + self.weight_of_rows(count)]
            return sliding_window_view(used, self.length + self.overlap)[:: self.length]

        ids, loss = records.tokens.ids, records.tokens.loss
        starts = np.zeros(len(ids.values), bool)
        starts[ids.offsets[:-1][records.starts_document]] = True
        first_records = np.searchsorted(ids.offsets, skip + self.length * np.arange(count), "right") - 1
        rows = {
            "input_ids": cut_into_rows(ids.values),
            "document_starts": np.packbits(cut_into_rows(starts), axis=1),
            "source": records.source[first_records],
        }
        return rows if loss is None else rows | {"loss_mask": cut_into_rows(loss.values)}

    def padding_ids(self) -> list[int | None]:
        return []

    def token_limit(self, has_answer: bool) -> int | None:
        return None

    def positions(self, records: Records) -> np.ndarray:
        return records.tokens.ids.offsets

    def describe_split(self, rows: int, documents: int, tokens: int) -> Split:
        return Split(rows, self.weight_of_rows(rows) if rows else 0, 0, documents)

    def for_sample(self, positions: int) -> Mode:
        return self if self.row_count(positions) else Pack(replace(self.sequence, length=positions, targets=False))

"""From a unit's parts to its records: small files together, and a large one on all the cores that are idle."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from wdsprep.counts import Tally
from wdsprep.errors import WdsprepError
from wdsprep.execution.forks import Steps
from wdsprep.fields.row_spec import RowSpec
from wdsprep.fields.shaper import Shaper
from wdsprep.processes import can_fork_a_map
from wdsprep.records import KeyedRecords
from wdsprep.sources import Documents, Part, side_files
from wdsprep.sources.batches import PartReader
from wdsprep.sources.small_files import with_small_files_read
from wdsprep.tokenizing.backend import Backend


class Batches(NamedTuple):
    records: KeyedRecords
    ends: list[int]  # After so many records a batch ends. sources/batches.py says why that matters.


class _Shaped(NamedTuple):
    """What a fork sends back to its task."""

    batches: Batches
    tally: Tally
    side_files: dict[str, str]


def read_parts(
    spec: RowSpec, backend: Backend | None, name: str, parts: Sequence[Part], tally: Tally, *, trial: bool
) -> Generator[Batches, None, None]:
    """Whole batches, and in a `trial` of one part one at a time. `tally` counts only those that have been yielded."""
    shaper = Shaper(spec, backend, name, Tally())

    def shape(documents: Documents) -> _Shaped:
        records = shaper.shape(documents)
        ends = np.searchsorted(records.place, np.array(documents.batch_ends, np.uint64))
        return _Shaped(Batches(records, ends.tolist()), shaper.tally.take(), side_files.take_noted())

    for item in with_small_files_read(spec.recipe, name, parts):
        if isinstance(item, Documents):
            yield from _in_whole_batches([shape(item)], tally)
            continue
        reader = PartReader(spec.recipe, name, item, trial=trial)
        steps = Steps(
            reader.rendered_ahead, reader.documents, shape, can_fork_a_map if shaper.source.map else lambda: True
        )
        run = steps.shared if reader.chunks_travel else steps.alone
        with closing(run(reader.chunks(), reader.start())) as shaped:
            yield from _in_whole_batches(shaped, tally)


def _in_whole_batches(shaped: Iterable[_Shaped], tally: Tally) -> Iterator[Batches]:
    """Records wait for the end of their batch. The end of the part is one, and so is an error."""
    held: list[KeyedRecords] = []
    error = None
    try:
        for (records, ends), counts, noted in shaped:
            side_files.note(noted)
            tally.add(counts)
            if not ends:
                held.append(records)
                continue
            earlier = sum(map(len, held))
            whole = KeyedRecords.concat([*held, records.select(slice(ends[-1]))])
            held = [records.select(slice(ends[-1], None))] if ends[-1] < len(records) else []
            yield Batches(whole, [earlier + end for end in ends])
    except WdsprepError as raised:
        error = raised
    if held:
        rest = KeyedRecords.concat(held)
        yield Batches(rest, [len(rest)])
    if error:
        raise error

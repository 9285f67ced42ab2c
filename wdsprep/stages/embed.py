"""The embed stage: a segment's ids for each model become vectors."""

from collections.abc import Mapping

import msgspec
import numpy as np
import xxhash

from train_io.ragged import Ragged
from wdsprep.arrays import take, to_binary
from wdsprep.embedding.models import Encoder
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Runner, Task
from wdsprep.stages.arrange import ArrangeResult, Segment
from wdsprep.storage.spill import read_columns, write_columns

_REMEMBERED_BYTES = 256 << 20


class EmbedTask(Task, frozen=True):
    segment: Segment

    def work(self) -> int:
        return self.segment.positions


class EmbedResult(Result):
    segment: Segment


class _Model:
    """Remembers the latest vectors, since the shuffle spreads a repeated text over many segments."""

    def __init__(self, encoder: Encoder, device: str) -> None:
        from wdsprep.embedding.embedder import Embedder

        self._embedder = Embedder(encoder, device)
        self._known: dict[int, bytes] = {}
        self._dtype, self._capacity = encoder.dtype, _REMEMBERED_BYTES // (4 * encoder.width + 200)

    def vectors(self, ids: Ragged) -> np.ndarray:
        digests = list(map(xxhash.xxh3_128_intdigest, to_binary(ids).to_pylist()))
        new_rows = {digest: row for row, digest in enumerate(digests) if digest not in self._known}
        if new_rows:
            new = take(ids, np.array(list(new_rows.values())))
            self._known.update(zip(new_rows, map(bytes, self._embedder.embed(new.values, new.offsets)), strict=True))
        vectors = np.frombuffer(b"".join(self._known[digest] for digest in digests), self._dtype)
        if len(self._known) > self._capacity:
            self._known = {digest: self._known[digest] for digest in digests}
        return vectors.reshape(len(ids), -1)


_models: dict[tuple[Encoder, str], _Model] = {}  # Loaded once in each process.


def embed_segments(runner: Runner, arranged: Mapping[str, list[ArrangeResult]]) -> dict[str, list[Segment]]:
    """Each split's segments, with vectors if the recipe asks for any."""
    segments = {split: [each for result in results for each in result.segments] for split, results in arranged.items()}
    if not runner.job.spec.embeddings:
        return segments
    tasks = [EmbedTask(segment) for listed in segments.values() for segment in listed]
    try:
        results = iter(runner.all(embed, tasks, "embed", "row", need="device"))
    finally:
        _models.clear()
    return {split: [next(results).segment for _ in listed] for split, listed in segments.items()}


def embed(job: Job, task: EmbedTask, device: str) -> EmbedResult:
    columns = read_columns(job.scratch, [task.segment.stored])
    for field in job.spec.embeddings:
        if (field.encoder, device) not in _models:
            _models[field.encoder, device] = _Model(field.encoder, device)
        columns[field.key] = _models[field.encoder, device].vectors(columns[field.key])
    stored = write_columns(job.scratch, task.name, columns)
    return EmbedResult(msgspec.structs.replace(task.segment, stored=stored), files={stored.name: stored.end})

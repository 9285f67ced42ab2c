"""The embedding stage: a segment's ids for each model become vectors."""

import msgspec
import numpy as np
import xxhash

from wdsprep.arrays import Ragged
from wdsprep.embedding.models import Encoder
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Task
from wdsprep.stages.arrange import Segment
from wdsprep.storage.spill import read_table, write_table

_REMEMBERED_BYTES = 256 << 20


class Embed(Task, frozen=True):
    segment: Segment

    def weight(self) -> int:
        return self.segment.size


class Embedded(Result):
    segment: Segment


class _Model:
    """Remembers the latest vectors, since the shuffle spreads a repeated text over many segments."""

    def __init__(self, encoder: Encoder, device: str) -> None:
        from wdsprep.embedding.embedder import Embedder

        self._embedder = Embedder(encoder, device)
        self._known: dict[int, bytes] = {}
        self._dtype, self._capacity = encoder.dtype, _REMEMBERED_BYTES // (4 * encoder.width + 200)

    def vectors(self, ids: Ragged) -> np.ndarray:
        digests = list(map(xxhash.xxh3_128_intdigest, ids.to_arrow().to_pylist()))
        new_rows = {digest: row for row, digest in enumerate(digests) if digest not in self._known}
        if new_rows:
            new = ids[np.array(list(new_rows.values()))]
            self._known.update(zip(new_rows, map(bytes, self._embedder.embed(new.values, new.offsets)), strict=True))
        vectors = np.frombuffer(b"".join(self._known[digest] for digest in digests), self._dtype)
        if len(self._known) > self._capacity:
            self._known = {digest: self._known[digest] for digest in digests}
        return vectors.reshape(len(ids), -1)


_models: dict[tuple[Encoder, str], _Model] = {}  # Loaded once in each process.


def embed(job: Job, task: Embed, device: str) -> Embedded:
    records = read_table(job.scratch, [task.segment.where])
    for name, encoder in job.shape.encoders.items():
        if (encoder, device) not in _models:
            _models[encoder, device] = _Model(encoder, device)
        records[f"embed.{name}"] = _models[encoder, device].vectors(records[f"embed.{name}"])
    name, _, size = where = write_table(job.scratch, task.name, records)
    return Embedded(msgspec.structs.replace(task.segment, where=where), files={name: size})


def unload_models() -> None:
    _models.clear()

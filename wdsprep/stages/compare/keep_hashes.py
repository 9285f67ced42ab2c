"""Store the digests and signatures of the documents that a dataset holds, for a later write's `dedup.against`.

They have travelled with the records, so those of a document that any stage dropped are not among them.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from train_io.format.checksums import file_checksum
from train_io.format.manifest import Hashes
from wdsprep.execution.job import Job
from wdsprep.execution.tasks import Result, Runner, Task
from wdsprep.records import KeyedRecords
from wdsprep.stages.arrange import ArrangeResult
from wdsprep.stages.ordinals import is_repeat
from wdsprep.stages.segments import Selection, kept_rows
from wdsprep.storage.folder import Folder
from wdsprep.storage.hashes import HASHES_VERSION, hashes_name
from wdsprep.storage.output import OutputFolder
from wdsprep.storage.spill import Range, read_outlines

DOCUMENTS_A_FILE = 100_000  # At least, but for the last.


class HashesTask(Task, frozen=True):
    subfolder: str  # Of the output.
    segments: list[Range | Selection]


class HashesResult(Result):
    hashes: Hashes


def keep_hashes(runner: Runner, arranged: Iterable[ArrangeResult], subfolder: str, target: OutputFolder) -> Hashes:
    tasks = [HashesTask(subfolder, segments) for segments in _file_sized(arranged)]
    results = runner.all(write_hashes, tasks, "hashes", still_valid=lambda done: target.holds_hashes(done.hashes))
    digests = [checksum for result in results for checksum in result.hashes.digests]
    signatures = [checksum for result in results for checksum in result.hashes.signatures]
    return Hashes(digests, signatures, HASHES_VERSION, runner.job.spec.labels_checksum)


def _file_sized(arranged: Iterable[ArrangeResult]) -> Iterator[list[Range | Selection]]:
    segments: list[Range | Selection] = []
    documents = 0
    for result in arranged:
        segments += [segment.stored for segment in result.segments]
        documents += sum(tally.documents for tally in result.tallies.values())
        if documents >= DOCUMENTS_A_FILE:
            yield segments
            segments, documents = [], 0
    if segments:
        yield segments


def write_hashes(job: Job, task: HashesTask) -> HashesResult:
    digests, signatures = [], []
    for stored in task.segments:
        columns = read_outlines(job.scratch, [stored] if isinstance(stored, Range) else stored.bucket.ranges)
        records = KeyedRecords.from_columns(columns)
        is_document = records.starts_document & ~is_repeat(records.ordinal)
        if isinstance(stored, Selection):
            is_document &= kept_rows(job, stored, columns)
        if records.digest is not None:
            digests.append(records.digest.compress(is_document, axis=0).astype("<u8"))
        if records.signature is not None:
            signatures.append(records.signature.compress(is_document, axis=0))
    folder = job.output.sub(task.subfolder)
    return HashesResult(Hashes(_publish(folder, digests), _publish(folder, signatures)))


def _publish(folder: Folder, parts: list[np.ndarray]) -> list[str]:
    """The checksum of their file, or none if they are empty."""
    data = b"".join(part.tobytes() for part in parts)
    if not data:
        return []
    checksum = file_checksum(data)
    folder.publish(hashes_name(checksum), [data])
    return [checksum]

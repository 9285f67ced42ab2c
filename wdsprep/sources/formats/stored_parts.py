"""Parts in the scratch folder: what a format's reader has yielded, stored for another task to go on with.

They hold plain data and no pickle, so that reading one runs no code.
"""

import marshal
import struct
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from train_io.errors import NotFoundError
from train_io.format.checksums import block_checksum
from wdsprep.blobs.blob import LocatedBytes, Location, OversizedMember
from wdsprep.sources.column_paths import unwrapped
from wdsprep.sources.rows import Lines, Locator, Row, RowBatch
from wdsprep.storage.folder import Folder
from wdsprep.storage.slices import DamagedScratchError

# The id of the run that stored the part, the bytes of the input file that it covers, and how many batches follow.
_HEADER = struct.Struct("<32sQQ")
_BATCH_HEADER = struct.Struct("<QQ")  # Its size and its checksum.
_MEMBER_TYPES = {LocatedBytes, OversizedMember}
_MARSHAL_VERSION = 4  # Unlike MessagePack, marshal holds all that JSON can: lone surrogates, and integers of any size.


def write_part(scratch: Folder, name: str, encoded: list[bytes], input_bytes: int, run_id: str) -> int:
    """Store what `encode` has given. Returns the size of the file."""
    contents = [_HEADER.pack(run_id.encode(), input_bytes, len(encoded))]
    for batch in encoded:
        contents += [_BATCH_HEADER.pack(len(batch), block_checksum(batch)), batch]
    scratch.write(name, *contents)
    return sum(map(len, contents))


def covered_bytes(scratch: Folder, name: str, run_id: str) -> int | None:
    """Of the input file, or None until that run has stored the part.

    What an interrupted run left may be empty after a loss of power, or come from a file that changed meanwhile.
    """
    try:
        stored_by, input_bytes, _ = _HEADER.unpack(scratch.read(name, None, _HEADER.size))
    except (NotFoundError, struct.error):
        return None
    return input_bytes if stored_by == run_id.encode() else None


def read_part(scratch: Folder, name: str, file_name: str) -> Iterator[RowBatch | Lines]:
    """Its rows keep their places in the input file, which messages call `file_name`."""
    try:
        batches = _checked_batches(memoryview(scratch.read(name)))
    except (NotFoundError, ValueError, struct.error) as error:
        raise DamagedScratchError(f"the scratch file {scratch.url_of(name)} is missing or damaged") from error
    for encoded in batches:
        yield _decode(encoded, file_name)


def _checked_batches(data: memoryview) -> list[memoryview]:
    *_, count = _HEADER.unpack_from(data)
    batches, position = [], _HEADER.size
    while position < len(data):
        size, checksum = _BATCH_HEADER.unpack_from(data, position)
        start = position + _BATCH_HEADER.size
        position = start + size
        batches.append(data[start:position])
        if block_checksum(batches[-1]) != checksum:
            raise ValueError("a checksum differs")
    if len(batches) != count:
        raise ValueError("it is cut short")
    return batches


def encode(batch: RowBatch | Lines) -> bytes:
    locate = batch.locate
    assert isinstance(locate, Locator)
    places: Any = locate.places
    if isinstance(places, range):
        places = (places.start, places.stop)
    where = places, locate.label, locate.count_earlier()
    if isinstance(batch, Lines):
        return marshal.dumps((where, batch.text, None), _MARSHAL_VERSION)
    data = list(map(_plain_row, batch.data)) if isinstance(batch.data, list) else _encode_columns(batch.data)
    details = batch.count, batch.nbytes, batch.faults, batch.has_unread_columns
    return marshal.dumps((where, data, details), _MARSHAL_VERSION)


def _decode(encoded: memoryview, file_name: str) -> RowBatch | Lines:
    (places, label, earlier), data, details = marshal.loads(encoded)
    locate = Locator(file_name, range(*places) if isinstance(places, tuple) else places, label, lambda: earlier)
    if details is None:
        return Lines(data, locate)
    count, nbytes, faults, has_unread_columns = details
    data = list(map(_located_row, data)) if isinstance(data, list) else _decode_columns(data)
    return RowBatch(data, count, locate, nbytes, faults, has_unread_columns=has_unread_columns)


def _plain_row(row: Row) -> Row:
    """A tar's member that is not parsed becomes a tuple, as no reader gives tuples otherwise."""
    if _MEMBER_TYPES.isdisjoint(map(type, row.values())):
        return row
    return {name: _plain_member(value) if type(value) in _MEMBER_TYPES else value for name, value in row.items()}


def _plain_member(member: LocatedBytes | OversizedMember) -> tuple[Any, ...]:
    return () if isinstance(member, OversizedMember) else (member, member.location and tuple(member.location))


def _located_row(row: Row) -> Row:
    members: dict[int, LocatedBytes] = {}  # One member can be in two columns, and is copied only once.
    for name, value in row.items():
        if value == ():
            row[name] = OversizedMember()
        elif isinstance(value, tuple):
            data, location = value
            if id(data) not in members:
                members[id(data)] = LocatedBytes(data)
                members[id(data)].location = location and Location(*location)
            row[name] = members[id(data)]
    return row


def _encode_columns(columns: dict[str, pa.Array]) -> pa.Buffer:
    # Without dictionaries, which every batch would bring along whole.
    batch = pa.RecordBatch.from_arrays(list(map(unwrapped, columns.values())), list(columns))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def _decode_columns(data: bytes) -> dict[str, pa.Array]:
    batch = pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_next_batch()
    return dict(zip(batch.schema.names, batch.columns, strict=True))

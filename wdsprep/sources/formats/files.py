"""`format: file`: a row for each file, which says where it is. Only a field that names the file reads it."""

import posixpath
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from train_io.store.filesystems import is_local, is_web
from wdsprep.sources.formats.sniffed import SniffedFile
from wdsprep.sources.rows import Row, RowBatch
from wdsprep.sources.types import InputFile, Part


class ListedPath(str):
    """The path of an input file. The recipe itself has named it, so it may lead anywhere."""

    file: InputFile


def row_of(file: InputFile) -> Row:
    """For /data/cats/tom.1.jpg, `parent` is "cats" and `stem` is "tom.1"."""
    path = ListedPath(file.url)
    path.file = file
    folder, _, name = _own_path(file.url).rpartition("/")
    return {"path": path, "parent": folder.rpartition("/")[2], "stem": posixpath.splitext(name)[0]}


def _own_path(url: str) -> str:
    """Without a query, or the archive that holds it, as in zip://cats/tom.jpg::s3://bucket/pets.zip."""
    if is_web(url):
        return unquote(url.partition("?")[0])
    return url if is_local(url) else url.partition("::")[0]


def read(sniffed: SniffedFile, part: Part, paths: Sequence[str] | None) -> Iterator[RowBatch]:
    yield RowBatch([row_of(part.file)], 1, lambda _: sniffed.name, len(part.file.url))

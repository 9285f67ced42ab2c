"""A format needs only a reader and its line in the registry."""

import pyarrow as pa
import pytest

from tests.support.reading import read
from wdsprep.errors import WdsprepError
from wdsprep.sources.formats import registry
from wdsprep.sources.rows import BadRow, in_batches


def read_pairs(sniffed, part, paths):
    def rows():
        with sniffed.open() as stream:
            for number, line in enumerate(stream, 1):
                key, equals, value = line.decode().strip().partition("=")
                row = {"key": key, "value": value} if equals else BadRow("the line has no =")
                yield row, number, len(line)

    return in_batches(rows(), sniffed.name)


def test_a_listed_reader_gets_folders_templates_and_bad_rows(save, tmp_path, monkeypatch):
    monkeypatch.setitem(registry.FORMATS, "pairs", registry.Format(read_pairs, (".pairs",)))
    monkeypatch.setitem(registry.FORMAT_OF_SUFFIX, ".pairs", "pairs")  # A line in the registry does this too.
    save("a.pairs.zst", pa.compress(b"sun=star\nbroken\nmars=planet\n", "zstd", asbytes=True))

    result = read(tmp_path, text="{key} is a {value}", on_error="skip", size=5)

    assert (result.texts, result.lines) == (["sun is a star", "mars is a planet"], [1, 3])
    with pytest.raises(WdsprepError, match=r"a\.pairs\.zst:2: the line has no ="):
        read(tmp_path, text="{key}")

"""The short way through a usual tar header gives what tarfile gives."""

import io
import tarfile

import pytest

from train_io.format.tars import TarReader, _CheckedHeader


def outcome(header_class, block):
    try:
        header = header_class.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.TarError:
        return "refused"
    return header.name, header.size, header.type


def with_right_checksum(block):
    checksum = sum(block[:148]) + 8 * ord(" ") + sum(block[156:])
    return block[:148] + b"%06o\0 " % checksum + block[156:]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("name", ["café/1.jpg", "n" * 96 + ".txt"])
def test_a_header_with_any_byte_changed_reads_as_in_tarfile(format, name):
    member = tarfile.TarInfo(name)
    member.size = 1234
    block = member.tobuf(format)[-512:]
    assert _CheckedHeader._plain(block, "utf-8", "surrogateescape").size == 1234
    for place in range(512):
        for byte in b"\x009/5x\xe9":
            changed = block[:place] + bytes([byte]) + block[place + 1 :]
            for each in (changed, with_right_checksum(changed)):
                assert outcome(_CheckedHeader, each) == outcome(tarfile.TarInfo, each), (place, byte)


@pytest.mark.parametrize("seekable", [True, False])
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("for_all", [{}, {"comment": "global"}])
def test_usual_members_among_others_have_tarfiles_names_places_and_contents(format, seekable, for_all):
    names = ["a.txt", "café.txt", "b.txt", "n" * 200 + ".txt", "c.txt", "n" * 600 + ".txt", "d.txt"]
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format, pax_headers=for_all) as tar:
        for number, name in enumerate(names * 2):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = 256 * number, 1.5 if number < len(names) else 1
            tar.addfile(member, io.BytesIO(bytes([number]) * member.size))
    with tarfile.open(fileobj=io.BytesIO(file.getvalue())) as tar:
        expected = [(each.name, each.offset, each.offset_data, tar.extractfile(each).read()) for each in tar]
    reader, found = TarReader(io.BytesIO(file.getvalue()), "a.tar", seekable=seekable), []
    for member in reader.members():
        found.append((member.header.name, member.header.offset, member.header.offset_data, reader.read(member, 9999)))
    reader.require_end()
    assert found == expected

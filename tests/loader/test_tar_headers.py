"""The short way through a usual tar header gives what tarfile gives."""

import tarfile

import pytest

from train_io.format.tars import _CheckedHeader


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

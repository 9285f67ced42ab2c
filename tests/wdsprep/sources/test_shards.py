import gzip
import io
import json
import tarfile

import pytest

from tests.support.reading import read
from wdsprep.errors import RecipeError, WdsprepError


def tar(members, format=tarfile.USTAR_FORMAT):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", format=format) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def samples(folder="v1.5"):
    for key in "ab":
        yield f"{folder}/{key}.jpg", b"\xff\xd8" * 600
        yield f"{folder}/{key}.TXT", f"café {key}".encode()
        yield f"{folder}/{key}.json", json.dumps({"caption": key * 2}).encode()


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_text_and_json_members_are_columns(save, format, compress):
    folder = "long." * 40 + "x"
    path = save("a.tar", compress(tar([("__meta__/x.txt", b"no sample"), *samples(folder)], format)))
    assert read(shards=path, size=100).texts == ["café a", "café b"]
    expected = [f"{folder}/{key} café {key} {key * 2}" for key in "ab"]
    assert read(shards=path, text="{__key__} {txt} {json.caption}").texts == expected


def test_a_sample_with_no_caption_or_a_broken_one_is_counted(save):
    path = save("a.tar", tar([("0.jpg", b"x"), ("1.txt", b"\xff"), *samples()]))
    result = read(shards=path, on_error="skip")
    assert (len(result.texts), result.dropped) == (2, {"blank": 1, "bad_row": 1})
    assert "a.tar:sample 1: its member txt" in result.bad_rows[0]


def test_a_missing_member_lists_those_that_there_are(save):
    with pytest.raises(RecipeError, match=r"jpg, txt, json\.caption"):
        read(shards=save("a.tar", tar(samples())), text="{title}")


@pytest.mark.parametrize("size", [100, 1000, 2048, 2100, 2563, 4096])
def test_a_cut_tar_is_an_error_even_between_members(save, size):
    with pytest.raises(WdsprepError, match="cut short"):
        read(shards=save("a.tar", tar(samples())[:size]))


def test_two_joined_tars_are_not_read_as_the_first_alone(save):
    with pytest.raises(WdsprepError, match="not one tar"):
        read(shards=save("a.tar", tar(samples()) * 2))


def test_a_tar_given_as_files_gets_the_fix(save):
    with pytest.raises(RecipeError, match="write shards:"):
        read(save("a.tar", tar(samples())))


def test_data_just_after_the_end_of_a_compressed_tar_is_an_error(save):
    data = tar([("a.txt", b"a")])
    with pytest.raises(WdsprepError, match="not one tar"):
        read(shards=save("a.tar", gzip.compress(data[:3000] + b"lost" + data[3004:])))

import bz2
import gzip
import io
import lzma
import os
import pickle
import subprocess
import sys
import zipfile

import pyarrow as pa
import pytest

from tests.support.reading import read, recipe_for
from wdsprep.errors import WdsprepError
from wdsprep.sources import divide_into_parts, find_inputs, limits, read_documents, read_text

COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
NUMBERS = [str(number**3) for number in range(20_000)]
DATA = "\n".join([*NUMBERS, ""]).encode()


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.slow
def test_concatenated_archives_are_read_whole(save, suffix):
    data = b"".join(map(COMPRESSORS[suffix], [DATA[:1001], b"", DATA[1001:]]))
    assert read(save(f"A.TXT.{suffix.upper()}", data), size=100).texts == NUMBERS


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("damage", ["half", "last byte", "second stream"])
def test_a_cut_or_damaged_archive_is_an_error_even_when_skipping(save, suffix, damage):
    data = COMPRESSORS[suffix](DATA)
    data = {"half": data[: len(data) // 2], "last byte": data[:-1], "second stream": data + b"?" + data[1:]}[damage]
    with pytest.raises(WdsprepError, match="cut short or damaged"):
        read(save(f"a.txt.{suffix}", data), on_error="skip")


def test_compression_is_told_by_content(save):
    assert read([save("a.txt.gz", "a"), save("b.txt", gzip.compress(b"b"))]).texts == ["a", "b"]


@pytest.mark.parametrize(("name", "data"), [("a.txt", "é a\n語 b\n"), ("a.csv", "text\né a\n語 b\n")])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_wide_encodings_need_no_setting(save, name, data, encoding):
    assert read(save(name, data.encode(encoding)), size=4).texts == ["é a", "語 b"]


def test_unmarked_utf_16_in_another_script_asks_for_its_encoding_and_a_mark_outranks_that(save):
    text = "Прилив и отлив идут за луной"
    path = save("a.txt", text.encode("utf-16-le"))
    with pytest.raises(WdsprepError, match="an encoding, such as utf-16-le"):
        read(path)
    assert read([path, save("b.txt", text.encode("utf-8-sig"))], encoding="utf-16-le").texts == [text, text]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", "a\n\ncafé\n"),
        ("a.csv", "text\na\ncafé\n"),
        ("a.jsonl", '{"text":"a"}\n\n{"text":"café"}\n'),
        ("a.json", '[\n"a",\n"café"]'),
    ],
)
def test_a_legacy_encoding_is_never_guessed(save, name, data):
    path = save(name, data.encode("cp1252"))
    with pytest.raises(WdsprepError, match=rf"{name}:3: the byte 0xe9 .* encoding: cp1252"):
        read(path, size=3)
    assert read(path, encoding="cp1252").texts == ["a", "café"]


def test_a_long_text_names_the_line_of_a_bad_byte(save):
    recipe = recipe_for({"files": save("a.txt", b"line\r\n" * 50 + b"caf\xe9 x\n"), "document": "file"})
    with pytest.raises(WdsprepError, match=r"a\.txt:51: the byte 0xe9"):
        for part in divide_into_parts(recipe.sources["s"], find_inputs(recipe)["s"].files[0], 40):
            list(read_text(recipe.sources["s"], part))


def test_only_a_large_plain_document_is_long(save):
    def is_long(path, **source):
        recipe = recipe_for({"files": path, "document": "file", **source})
        return [part.long for part in divide_into_parts(recipe.sources["s"], find_inputs(recipe)["s"].files[0], 100)]

    assert is_long(save("small.txt", "a" * 100)) == [False]
    assert is_long(save("large.txt", "a" * 101)) == [True, True]
    assert is_long(save("large.txt.gz", gzip.compress(b"a" * 101))) == [True]
    path = save("large.txt", "a\r\n" * 40)
    assert is_long(path, text="> {text}") == [False]
    assert read(path, document="file", text="> {text}", size=100).texts == ["> " + "a\n" * 40]


def zipped(name):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(name, "text")
    return data.getvalue()


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl.gz", "a.parquet", "a.txt", "a.xlsx"])
@pytest.mark.parametrize(
    ("data", "what"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>\n<html>404</html>", "error page"),
        (zipped("[Content_Types].xml"), "spreadsheet"),
        (zipped("a.csv"), "zip archive"),
        (pickle.dumps(["a"]), "pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stranger_is_named_for_what_it_is(save, name, data, what):
    with pytest.raises(WdsprepError, match=what):
        read(save(name, data))


def test_a_folder_gives_its_data_files_in_order(save, tmp_path, capsys):
    for name in ["README.md", "LICENSE.txt", ".DS_Store", "._a.txt", ".git/x.txt", "_SUCCESS", "notes.md", "a.png"]:
        save(f"data/{name}", "not data")
    for name in ["b.txt", "sub/c.txt", "a.TXT"]:
        save(f"data/{name}", name)
    save("data/empty.jsonl", "")
    for pattern in ["data", "data/", "data/*", "data/**/*.txt"]:
        assert read(f"{tmp_path}/{pattern}").texts == ["a.TXT", "b.txt", "sub/c.txt"]
    assert "leaving out LICENSE.txt, README.md, _SUCCESS and 2 more" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a b", "a[1]", "a{1,2}", "a#b", "é?", "a%20b", "a{", "a::b"])
def test_odd_names_mean_themselves(save, tmp_path, name):
    save("a1/a1.txt", "decoy")
    path = save(f"{name}/{name}.txt", "found")
    assert read(path).texts == read(f"{tmp_path}/{name}/*.txt").texts == read(f"file://{path}").texts == ["found"]


def test_braces_keep_their_order_and_every_name_must_exist(save, tmp_path):
    for name in ["08", "09", "10"]:
        save(f"p-{name}.txt", name)
    assert read(f"{tmp_path}/p-{{10..08}}.txt").texts == ["10", "09", "08"]
    with pytest.raises(WdsprepError, match=r"p-11\.txt does not exist"):
        read(f"{tmp_path}/p-{{08..11}}.txt")
    with pytest.raises(WdsprepError, match="makes over"):
        read(f"{tmp_path}/p-{{0..99999999999}}.txt")
    with pytest.raises(WdsprepError, match="no file matches"):
        read(f"{tmp_path}/*.csv")


def test_a_file_matched_twice_is_read_once(save, tmp_path):
    path = save("data/a.txt", "once")
    (tmp_path / "data/link.txt").symlink_to(path)
    (tmp_path / "data/circle").symlink_to(tmp_path / "data")
    (tmp_path / "data/another").symlink_to(tmp_path / "data")
    assert read([path, f"{tmp_path}/data", f"{tmp_path}/data/*.txt", f"{tmp_path}/data/**/*.txt"]).texts == ["once"]


def fingerprint(path, **source):
    return find_inputs(recipe_for({"files": path, **source}))["s"].fingerprint


def test_a_small_source_is_known_by_its_content_and_a_large_one_by_its_times(save, monkeypatch):
    assert fingerprint(save("a.txt", "one")) == fingerprint(save("moved/b.txt", "one"))
    assert fingerprint(save("a.txt", "one")) != fingerprint(save("a.txt", "two"))
    path = save("a.txt", "two")
    monkeypatch.setattr(limits, "HASHED_SOURCE_BYTES", 2)
    before = fingerprint(path)
    assert fingerprint(path) == before
    os.utime(path, (1, 1))
    assert fingerprint(path) != before


def test_a_file_that_changes_during_the_run_is_an_error(save):
    recipe = recipe_for({"files": save("a.txt", "one")})
    [part] = pickle.loads(pickle.dumps(divide_into_parts(recipe.sources["s"], find_inputs(recipe)["s"].files[0], 100)))
    save("a.txt", "one more")
    with pytest.raises(WdsprepError, match="has changed"):
        list(read_documents(recipe, "s", part))


def test_reading_local_files_imports_nothing_heavy(save, tmp_path):
    from pyarrow import parquet

    parquet.write_table(pa.table({"text": ["a", None]}), tmp_path / "a.parquet")
    save("b.csv", "text\nb\n"), save("c.jsonl", '{"text": 3}'), save("d.txt", "d\n\n")
    code = f"""
import sys
from tests.support.reading import read
print(read({str(tmp_path)!r}, text="<{{text}}", max_chars=5).texts)
print(sorted(sys.modules.keys() & {{"pandas", "datasets", "torch", "huggingface_hub", "requests", "fsspec"}}))
"""
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output.splitlines() == [str(["<a", "<b", "<3", "<d"]), "[]"]

import gzip
from collections import Counter

import numpy as np
import pytest

import wdsprep
from tests.wdsprep.support import BERT, EOS, GPT2, PYTHIA, XLMR, column, documents_in, flat, ids_of, sentences, write

TEXT = (
    "\n\n".join(sentences(300))
    + "\n"
    + "寿司を食べた。東京、" * 300
    + "    12 34\n" * 200
    + " ".join(sentences(200, 1))
)


@pytest.fixture(autouse=True)
def small_pieces(small_units, monkeypatch):
    monkeypatch.setattr("wdsprep.tokenizing.seams.PIECE_CHARS", 3000)


def write_files(folder, files, mode="pack", length=100, source=None, **keys):
    (folder / "in").mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / "in" / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return write(folder, [], mode, length, {"files": str(folder / "in"), "document": "file", **(source or {})}, **keys)


def stream_of(folder, manifest, expected):
    """The stored stream, after checking that what is missing of `expected` is the counted tail."""
    stream = flat(column(folder / "out"))
    assert len(stream) + manifest.dropped_tokens.get("tail", 0) == len(expected)
    return stream


@pytest.mark.parametrize(
    ("name", "file"), [(GPT2, "a.txt"), (GPT2, "a.txt.gz"), (PYTHIA, "a.txt"), (XLMR, "a.txt"), (BERT, "a.txt")]
)
def test_a_long_file_has_the_ids_of_tokenizing_it_whole(tmp_path, name, file):
    manifest = write_files(tmp_path, {file: TEXT}, tokenizer=name, sequence={"eos": False}, shuffle=True)
    expected = ids_of(TEXT, name)
    assert stream_of(tmp_path, manifest, expected) == expected[: len(expected) // 100 * 100]
    assert len(documents_in(tmp_path / "out")) == manifest.sources["a"].documents == 1


@pytest.mark.parametrize("name", [GPT2, XLMR])
def test_a_long_row_has_the_ids_of_tokenizing_it_whole(tmp_path, name):
    texts = ["before", TEXT, "after"]
    write(tmp_path, texts, length=10**6, tokenizer=name)
    assert column(tmp_path / "out") == ids_of(texts, name)


def test_long_files_stay_whole_in_a_shuffle_and_are_deduplicated(tmp_path):
    files = {"a.txt": TEXT, "b.txt.gz": TEXT, "c.txt": TEXT[::-1], "d.txt": " \n" * 5000}
    files |= {f"s{n}.txt": text for n, text in enumerate(sentences(20))}
    manifest = write_files(tmp_path, files, length=7, shuffle=True, dedup=True)
    whole = {(*ids_of(text), EOS) for text in files.values() if text.strip()}
    *found, last = documents_in(tmp_path / "out")
    assert len(found) == len(set(found) & whole) == len(whole) - 1
    assert [ids[: len(last)] for ids in whole - set(found)] == [last]
    assert manifest.sources["a"].dropped == {"blank": 1, "duplicate": 1}


def test_max_chars_and_limit_keep_the_start_of_a_long_file(tmp_path):
    expected = [*ids_of(TEXT[:9000]), EOS]
    manifest = write_files(tmp_path, {"a.txt": TEXT}, source={"max_chars": 9000})
    assert stream_of(tmp_path, manifest, expected) == expected[: len(expected) // 100 * 100]
    write_files(tmp_path, {"a.txt": TEXT}, limit={"train": 31}, shuffle=True)
    assert flat(column(tmp_path / "out")) == ids_of(TEXT)[:3100]


def test_a_long_file_is_truncated_split_or_dropped_like_any_document(tmp_path):
    files, ids = {"a.txt": TEXT, "b.txt": "Hi"}, ids_of(TEXT)
    manifest = write_files(tmp_path, files, "ragged", sequence={"overflow": "truncate"})
    assert column(tmp_path / "out") == [ids[:100], ids_of("Hi")]
    assert manifest.sources["a"].truncated_tokens == len(ids) - 100
    write_files(tmp_path, files, "fit")
    assert Counter(flat(documents_in(tmp_path / "out"))) == Counter([*ids, EOS, *ids_of("Hi"), EOS])
    assert write_files(tmp_path, files, "fit", sequence={"overflow": "drop"}).sources["a"].dropped == {"overflow": 1}
    manifest = write_files(tmp_path, files, length=2, filter={"vocab_size": max(ids)}, allow=["vocabulary"])
    assert (manifest.sources["a"].dropped, column(tmp_path / "out")) == ({"vocab_size": 1}, [[*ids_of("Hi"), EOS]])


def test_a_limit_does_not_let_a_long_file_past_a_filter(tmp_path):
    files = {"a.txt": " a" * 9000 + " zebra", "b.txt": " the" * 9}
    write_files(tmp_path, files, length=4, filter={"vocab_size": 300}, limit={"train": 2}, sequence={"eos": False})
    assert column(tmp_path / "out") == [ids_of(" the" * 4)] * 2


@pytest.mark.parametrize(("first", "dtype"), [(0, "uint16"), (60_000, "uint32")])
def test_token_files_form_one_stream_without_a_tokenizer(tmp_path, first, dtype):
    stream = np.arange(first, first + 10_007)
    for number, part in enumerate(np.split(stream, [3, 3, 6000, 10_000])):
        np.save(tmp_path / f"{number}.npy", part)
    sequence = {"mode": "pack", "length": 10, "targets": True}
    recipe = {"sources": {"t": {"tokens": str(tmp_path / "*.npy")}}, "sequence": sequence, "shuffle": False}
    manifest = wdsprep.write(recipe, tmp_path / "out")
    assert column(tmp_path / "out") == [stream[at : at + 11].tolist() for at in range(0, 10_000, 10)]
    assert (manifest.fields[0].dtype, manifest.dropped_tokens) == (dtype, {"tail": 6})

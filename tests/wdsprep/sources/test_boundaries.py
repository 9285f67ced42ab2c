"""Random data, written by Python's csv and json, comes back the same wherever parts and reads begin."""

import csv
import io
import json
import random
import re
from dataclasses import replace

import pytest

from tests.support.reading import read, recipe_for
from wdsprep.sources import divide_into_parts, find_inputs, limits, read_text
from wdsprep.sources.formats import tables

PIECES = [*"ab ,;|\t\"'\\{}é語🙂\u2028\x0b\x85\ufeff", "NA", "null", "007", "2024-01-02", '""', "word"]
LINE_ENDS = ["\n", "\r\n", "\r"]
SEEDS = range(40)


@pytest.fixture(params=SEEDS)
def rng(request, monkeypatch):
    rng = random.Random(request.param)
    monkeypatch.setattr(limits, "READ_BYTES", rng.choice([3, 7, 50, 300, 1 << 18]))
    return rng


def text(rng, pieces=PIECES + LINE_ENDS):
    return "".join(rng.choices(pieces, k=rng.choice([0, 1, 2, 5, 20])))


def stored(rng, text):
    return text.encode(rng.choice(["utf-8", "utf-8", "utf-8", "utf-8-sig", "utf-16"]))


def test_tables_give_back_their_cells_and_lines(rng, save, monkeypatch):
    names = ["text", "b", "c"][: rng.randint(1, 3)]
    rng.shuffle(names)
    delimiter = rng.choice(",;\t|")
    rows = [[text(rng) for _ in names] for _ in range(40)]
    quoting, end, lines = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice(LINE_ENDS), []
    for row in [names, *rows]:
        csv.writer(line := io.StringIO(), delimiter=delimiter, quoting=quoting).writerow(row)
        lines.append(line.getvalue().removesuffix("\r\n") + end)
    path = save("a.tsv" if delimiter == "\t" else "a.csv", stored(rng, "".join(lines)))
    kept = [(index, row) for index, row in enumerate(rows, 1) if row[names.index("text")].strip()]
    if rng.random() < 0.7:  # Or else the whole file is the first read.
        monkeypatch.setattr(tables, "_HEAD_CHARS", 300)

    result = read(path, size=20, recipe={"keep": {name: f"{{{name}}}" for name in names}})

    for column, name in enumerate(names):
        assert result.columns[f"keep.{name}"] == [row[column] for _, row in kept]
    assert result.lines == [len("".join(lines[:index]).encode().splitlines()) + 1 for index, _ in kept]
    assert result.dropped == ({"blank": 40 - len(kept)} if len(kept) < 40 else {})


def test_a_malformed_table_reads_the_same_wherever_reads_end(rng, save, monkeypatch):
    def cell():
        return rng.choice(["x", "", '"q"', '"a,\nb"', '"d""e"'] * 5 + [text(rng)])

    path = save("a.csv", "text,b\n" + "".join(f"{cell()},{cell()}{rng.choice(LINE_ENDS)}" for _ in range(80)))
    monkeypatch.setattr(tables, "_HEAD_CHARS", 3)
    in_small_reads = read(path, on_error="skip")
    monkeypatch.setattr(limits, "READ_BYTES", 1 << 18)
    assert in_small_reads == read(path, on_error="skip")


def value(rng):
    return rng.choice([text(rng)] * 8 + [None, 7, -2.5, 1e22, 10**30, True, [1, "é", None]])


def as_text(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@pytest.mark.slow
def test_json_lines_give_back_their_values_and_lines(rng, save):
    rows = [{"other": value(rng)} | ({"text": value(rng)} if rng.random() < 0.9 else {}) for _ in range(40)]
    lines = [json.dumps(row, ensure_ascii=rng.random() < 0.5) for row in rows]
    for odd in ["", "  ", '{"text": "cut', '{"text": "a"}{"text": "b"}']:
        lines.insert(index := rng.randint(1, len(lines)), odd)
        rows.insert(index, {} if odd.strip() else None)
    end = rng.choice(LINE_ENDS)
    path = save(rng.choice(["a.jsonl", "a.json"]), stored(rng, end.join(lines) + rng.choice(["", end])))
    texts = {n: as_text(row["text"]) for n, row in enumerate(rows, 1) if row and row.get("text") is not None}
    texts = {number: text for number, text in texts.items() if text.strip()}

    result = read(path, size=rng.choice([5, 23, 100, 10**6]), on_error="skip")

    assert dict(zip(result.lines, result.texts, strict=True)) == texts
    assert result.lines == sorted(texts)
    assert [int(line.split(":")[1]) for line in result.bad_rows] == [n for n, row in enumerate(rows, 1) if row == {}]
    assert result.dropped.total() + len(texts) == 42


def test_json_arrays_give_back_their_values(rng, save):
    rows = [{"text": value(rng), "other": value(rng)} for _ in range(40)]
    data = json.dumps(rows, indent=rng.choice([None, 0, 2]), ensure_ascii=rng.random() < 0.5)
    path = save(rng.choice(["a.jsonl", "a.json"]), stored(rng, data.replace("\n", rng.choice(LINE_ENDS))))
    expected = [as_text(row["text"]) for row in rows if row["text"] is not None]
    assert read(path, size=10).texts == [text for text in expected if text.strip()]


def prose(rng):
    return "x" + "".join(text(rng, PIECES + LINE_ENDS * 4) for _ in range(30))


def test_text_gives_back_its_lines(rng, save):
    data = prose(rng)
    lines = [line.removesuffix("\n") for line in io.StringIO(data, newline=None)]
    result = read(save("a.txt", stored(rng, data)), size=rng.choice([1, 9, 50]))
    assert list(zip(result.lines, result.texts, strict=True)) == [(n, s) for n, s in enumerate(lines, 1) if s.strip()]
    assert result.dropped.total() + len(result.texts) == len(lines)


def test_text_gives_back_its_paragraphs(rng, save):
    data = prose(rng)
    whole = io.StringIO(data, newline=None).read() + "\n"
    found = [found for found in re.finditer(r"(?m)(^[ \t\x0b]*[^ \t\x0b\n].*\n)+", whole) if found[0].strip()]
    result = read(save("a.txt", stored(rng, data)), size=rng.choice([1, 9, 50]), document="paragraph")
    assert result.texts == [paragraph[0][:-1] for paragraph in found]
    assert result.lines == [whole.count("\n", 0, paragraph.start()) + 1 for paragraph in found]


def test_the_parts_of_a_long_text_join_to_the_whole(rng, save):
    data = prose(rng)
    recipe = recipe_for({"files": save("a.txt", stored(rng, data)), "document": "file"})
    source, [file] = recipe.sources["s"], find_inputs(recipe)["s"].files
    parts = divide_into_parts(source, file, rng.choice([1, 2, 3, 40]))
    texts = ["".join(read_text(source, part)) for part in parts]
    assert all(part.long for part in parts)
    assert "".join(texts) == io.StringIO(data, newline=None).read()
    index = rng.randrange(len(parts))
    rest = replace(parts[index], start=parts[index].end, end=file.size)
    assert "".join(read_text(source, rest)) == "".join(texts[index + 1 :])

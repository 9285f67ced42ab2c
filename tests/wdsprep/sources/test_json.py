import json

import pytest

from tests.support.reading import read
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.sources import limits


@pytest.mark.parametrize(
    "data",
    [
        '{\n  "text": "a"\n}\n{\n  "text": "b"\n}\n',
        '["a", "b"]',
        '[{"text": "a"}]\n[{"text": "b"}]\n',
        '\ufeff{"text": "a"}\n\ufeff{"text": "b"}\n',
        '{"Text ": "a"}\n{"TEXT": "b"}',
        '{"text": "first", "text": "a"}\n{"text": "b"}',
        '{"text": "a", "x": NaN}\n{"text": NaN}\n{"text": "b", "x": "\\ud800"}',
        '{"text": "a", "x": 1}\n{"text": "b", "x": {"y": [""]}}',
    ],
)
def test_every_spelling_of_json_gives_the_same_texts(save, data):
    assert read(save("a.json", data)).texts == ["a", "b"]


def test_a_date_stays_text(save):
    assert read(save("a.jsonl", '{"text": "2024-01-02T00:00:00"}')).texts == ["2024-01-02T00:00:00"]


@pytest.mark.parametrize("size", [1000, 1 << 30])
def test_a_key_may_come_late(save, size):
    result = read(save("a.jsonl", '{"id": 1}\n' * 40_000 + '{"text": "late"}\n'), size=size * 100)
    assert (result.texts, result.dropped) == (["late"], {"blank": 40_000})


def test_a_key_that_a_later_file_never_has_is_an_error(save):
    paths = [save("a.jsonl", '{"text": "a"}'), save("b.jsonl", '{"txet": "b", "meta": {"id": 1}}\n' * 9)]
    with pytest.raises(RecipeError, match=r"uses \{text\}, .*b\.jsonl are txet, meta\.id\. Did you mean \{txet\}"):
        read(paths, size=40)


def test_the_search_for_a_key_ends(save, monkeypatch):
    monkeypatch.setattr(limits, "COLUMN_SEARCH_BYTES", 1000)
    monkeypatch.setattr(limits, "READ_BYTES", 1000)
    with pytest.raises(RecipeError, match=r"the first [\d,]+ rows of"):
        read(save("a.jsonl", '{"id": 1}\n' * 40_000 + '{"text": "late"}\n'))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "\\ud83d"}', "surrogate"),
        ('{"text": "a"} {"text": "b"}', "a second value"),
        ("{'text': 'a'}", "not valid JSON"),
        ("null", "must be an object"),
        ('{"text": {"en": "a"}}', r"as in \{text\.en\}"),
        ('{"Text": "a", "TEXT": "b"}', "could mean"),
        ('{"text": "a", "x": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested deeper"),
        ('{"text": ' + "9" * 5000 + "}", "digits"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named_and_spares_the_rest(save, line, cause):
    path = save("a.jsonl", f'{{"text": "first"}}\n\n{line}\n{{"text": "last"}}\n')
    with pytest.raises(WdsprepError, match=rf"a\.jsonl:3: .*{cause}"):
        read(path, size=len(line) // 2)
    result = read(path, on_error="skip")
    assert (result.texts, result.dropped, len(result.bad_rows)) == (["first", "last"], {"bad_row": 1}, 1)


def test_a_split_row_and_a_double_row_do_not_cancel_out(save):
    data = '{"text": "a"}\n{"text": "b"}{"text": "c"}\n{"text": "d", "x": {}\n}\n{"text": "e"}\n'
    result = read(save("a.jsonl", data), on_error="skip")
    assert (result.texts, result.dropped) == (["a", "e"], {"bad_row": 3})


def test_a_broken_first_line_is_only_a_bad_row(save):
    assert read(save("a.jsonl", '{"text": "cu\n{"text": "b"}\n'), on_error="skip").texts == ["b"]


@pytest.mark.parametrize("end", [-1, -3, -8])
def test_a_cut_array_is_an_error_even_when_skipping(save, end):
    with pytest.raises(WdsprepError, match=r"a\.json:\d+: .*cut short"):
        read(save("a.json", json.dumps([{"text": "a"}, {"text": "bbbbbbbbb"}], indent=1)[:end]), on_error="skip")


@pytest.mark.parametrize(
    "table",
    [{"text": ["a", "b"]}, {"text": {"0": "a", "1": "b"}}],
    ids=["by column", "pandas"],
)
def test_one_object_of_columns_is_not_read_as_one_row(save, table):
    with pytest.raises(WdsprepError, match="orient='records'"):
        read(save("a.json", json.dumps(table)))


@pytest.mark.parametrize(
    ("name", "row", "settings"),
    [
        ("a.jsonl", '{{"text": "{}"}}\n', {}),
        ("a.txt", "{}\r\n", {}),
        ("a.txt", "{}\n\n", {"document": "paragraph"}),
        ("a.csv", '"{}"\n', {}),
    ],
)
@pytest.mark.parametrize("size", [50, 1 << 30])
def test_a_row_over_the_size_limit_is_a_bad_row(save, monkeypatch, name, row, settings, size):
    monkeypatch.setattr(limits, "ROW_BYTES", 200)
    monkeypatch.setattr(limits, "READ_BYTES", 32)
    data = "text\n" * name.endswith("csv") + "".join(map(row.format, ["a", "x" * 1000, "b"]))
    result = read(save(name, data), size=size, on_error="skip", **settings)
    lines = data.splitlines()
    [long, last] = [number for number, line in enumerate(lines, 1) if "xx" in line or "b" in line]
    assert (result.texts, result.lines[1]) == (["a", "b"], last)
    assert len(result.bad_rows) == 1
    assert f"{name}:{long}: the row is longer" in result.bad_rows[0]


def test_a_row_of_an_array_has_the_same_limit(save, monkeypatch):
    monkeypatch.setattr(limits, "ROW_BYTES", 200)
    monkeypatch.setattr(limits, "READ_BYTES", 32)
    with pytest.raises(WdsprepError, match=r"a\.json:3: the row is longer"):
        read(save("a.json", json.dumps(["a", "x" * 1000], indent=0)))

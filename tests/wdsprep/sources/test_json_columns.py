"""Arrow's shortcut for JSON lines gives what Python's json does, in the same batches."""

import json
import random
from dataclasses import replace

import pytest

from wdsprep.commands.recipe_loading import load_recipe
from wdsprep.errors import WdsprepError
from wdsprep.sources import Part, find_inputs, limits, read_documents
from wdsprep.sources.formats.json_columns import JsonColumns
from wdsprep.sources.formats.registry import FORMATS

GOOD = b'{"text": "fine", "n": 1, "meta": {"tags": ["a"], "ok": true}}'
ODD_LINES = [
    *(b'{"text": "a", "n": %b}' % number for number in (b"Inf", b"-Inf", b"-NaN", b"NaN", b"Infinity", b"1e999")),
    *(b'{"text": "a", "n": %b}' % number for number in (b"01", b"1.", b"+1", b".5", b'"1"', b"9" * 5000)),
    *(b'{"text": %b}' % value for value in (b"null", b"7", b'""', b'" "', b'["a"]', b'{"a": "b"}', b"'a'")),
    *(b'{"text": "%b"}' % text for text in (rb"\ud800", rb"\udc00", rb"\ud83d\ude00", rb"\u0000", rb"\x41", rb"\/")),
    *(b'{"text": "%b"}' % text for text in (b"\xff", b"\xed\xa0\x80", b"\xc0\x80", b"\t", b"\x7f", b"\0")),
    b'{"text": "a", "meta": {"tags": ["\xff"]}}',
    b'{"text": "a", "meta": {"tags": [%b]}}' % (b"[" * 2000 + b"]" * 2000),
    b'{"text": "a", "other": Inf}',
    b'{"text": "first", "text": "second"}',
    b'{"TEXT": "capitals"}',
    b'{"te\\u0078t": "escaped key"}',
    b'{"n": 2}',
    b"{}",
    b'{"text": "a",}',
    b'{"text": "a" /* remark */}',
    b'{"text": "a"}\0}',
    b'{"text": "a"} {"text": "b"}',
    b'{"text": "a"} {"text": "b"}\n',
    b'{"text": "a"} {"text": "b", "meta": {}\n}',
    b'{"text": "a", "meta":\n{"ok": true}}',
    b'\xef\xbb\xbf{"text": "marked"}',
    b'"bare text"',
    b"null",
    b"",
]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    for name, value in {"BLOCK_BYTES": 1000, "BATCH_BYTES": 8000, "BATCH_ROWS": 300}.items():
        monkeypatch.setattr(limits, name, value)


@pytest.fixture
def answers(monkeypatch):
    """For each time that Arrow is asked, whether its answer counts."""
    taken, columns = [], JsonColumns.columns

    def noting(parser, lines):
        found = columns(parser, lines)
        taken.append(found is not None)
        return found

    monkeypatch.setattr(JsonColumns, "columns", noting)
    return taken


def outcome(path, **source):
    """Each text with its place, the bad rows, the ends of the batches, and any error."""
    sources = {"a": {"files": str(path), "format": "jsonl", **source}}
    recipe = load_recipe({"tokenizer": "unused", "sources": sources, "sequence": {"mode": "pack", "length": 8}})
    texts, bad_rows, ends = [], [], []
    try:
        for documents in read_documents(recipe, "a", Part.whole(find_inputs(recipe)["a"].files[0])):
            ends += [len(texts) + end for end in documents.batch_ends]
            texts += [(text, documents.locate(row)) for row, text in enumerate(documents.texts["text"].to_pylist())]
            bad_rows += documents.bad_rows
    except WdsprepError as error:
        return texts, bad_rows, ends, str(error)
    return texts, bad_rows, ends, None


def outcome_without_arrow(monkeypatch, path, **source):
    with monkeypatch.context() as patch:
        patch.setitem(FORMATS, "jsonl", replace(FORMATS["jsonl"], column_parser=None))
        return outcome(path, **source)


@pytest.mark.parametrize("on_error", ["skip", "fail"])
def test_an_odd_line_among_plain_ones_is_read_as_without_arrow(tmp_path, monkeypatch, answers, on_error):
    path = tmp_path / "a.jsonl"
    for line in ODD_LINES:
        for lines_after in (0, 40):
            path.write_bytes(b"\n".join([*[GOOD] * 200, line, *[GOOD] * lines_after, b""]))
            answers.clear()
            assert outcome(path, on_error=on_error) == outcome_without_arrow(monkeypatch, path, on_error=on_error), line
            assert answers[0]


@pytest.mark.parametrize("template", ["{text}", "{text} and {text}", "a long start that the file lacks: {text}"])
@pytest.mark.parametrize("most_words", [0, 2, 20, 300])
def test_batches_end_where_they_do_without_arrow(tmp_path, monkeypatch, answers, template, most_words):
    draw, path = random.Random(most_words), tmp_path / "a.jsonl"
    words = ["é", "東京", "🙂", "a", '"b"', "c\n", " "]
    texts = [
        "".join(draw.choices(words, k=draw.randint(0, most_words + 1))) for _ in range(30_000 // (most_words + 10))
    ]
    rows = (json.dumps({"text": text}, ensure_ascii=draw.random() < 0.2, separators=(",", ":")) for text in texts)
    path.write_text("".join(f"{row}\n" for row in rows))
    found = outcome(path, text=template)
    assert len(answers) > 3
    assert all(answers)
    assert found == outcome_without_arrow(monkeypatch, path, text=template)
    filled = [(template.format(text=text), f"{path}:{line}") for line, text in enumerate(texts, 1) if text.strip()]
    assert found[0] == filled

"""Arrow's shortcut for JSON lines gives what Python's json does."""

import json
import random

import pytest

from tests.support.reading import read
from wdsprep.errors import WdsprepError
from wdsprep.sources import limits
from wdsprep.sources.formats import json_lines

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


@pytest.fixture
def answers(monkeypatch):
    """For each time that Arrow is asked, whether its answer counts."""
    taken, parse_columns = [], json_lines.parse_columns

    def noting(*arguments):
        rows = parse_columns(*arguments)
        taken.append(rows is not None)
        return rows

    monkeypatch.setattr(limits, "READ_BYTES", 4000)
    monkeypatch.setattr(json_lines, "_WORTH_ARROW_BYTES", 0)
    monkeypatch.setattr(json_lines, "parse_columns", noting)
    return taken


def outcome(path, **source):
    try:
        return read(path, **source)
    except WdsprepError as error:
        return str(error)


def outcome_without_arrow(monkeypatch, path, **source):
    with monkeypatch.context() as patch:
        patch.setattr(json_lines, "parse_columns", lambda *_: None)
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


def test_arrow_gives_back_the_texts_and_their_lines(tmp_path, answers):
    draw, path = random.Random(0), tmp_path / "a.jsonl"
    words = ["é", "東京", "🙂", "a", '"b"', "c\n", " "]
    texts = ["".join(draw.choices(words, k=draw.randint(0, 20))) for _ in range(1000)]
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=draw.random() < 0.2) + "\n" for text in texts))
    result = read(path)
    assert len(answers) > 3
    assert all(answers)
    assert list(zip(result.lines, result.texts, strict=True)) == [(n, s) for n, s in enumerate(texts, 1) if s.strip()]

"""Small files are joined into batches, and each still answers for its own rows."""

import json
import os

import pytest

from tests.support.reading import recipe_for
from tests.wdsprep.support import sentences
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.sources import Part, find_inputs, limits, read_documents

TEXTS = sentences(100)
LINES = [json.dumps({"text": text}) for text in TEXTS]


def read_together(save, contents, **source):
    """The batches of some files, which `contents` has by their names, or as a list of JSON lines."""
    named = contents if isinstance(contents, dict) else {f"{n:03}.jsonl": data for n, data in enumerate(contents)}
    recipe = recipe_for({"files": [save(name, data) for name, data in named.items()], **source})
    return read_documents(recipe, "s", *map(Part.whole, find_inputs(recipe)["s"].files))


def texts_of(batches):
    return [documents.texts["text"].to_pylist() for documents in batches]


def test_small_files_fill_batches_in_their_order(save, monkeypatch):
    monkeypatch.setattr(limits, "BATCH_ROWS", 40)
    files = ["", *("\n".join(LINES[start : start + 3]) for start in range(0, 100, 3))]
    assert texts_of(read_together(save, files)) == [TEXTS[:40], TEXTS[40:80], TEXTS[80:]]


def test_a_bad_row_among_small_files_has_its_own_file_and_line(save):
    files = [LINES[0], f'{LINES[1]}\n{{"text": {{"a": 1}}}}', "{oops", LINES[2]]
    batches = read_together(save, files)
    assert texts_of([next(batches)]) == [TEXTS[:2]]
    with pytest.raises(WdsprepError, match=r"001\.jsonl:2: \{text\} is an object"):
        next(batches)
    (documents,) = read_together(save, files, on_error="skip")
    assert [os.path.basename(row.split(": ")[0]) for row in documents.bad_rows] == ["001.jsonl:2", "002.jsonl:1"]


def test_a_maps_drops_stay_with_their_rows(save):
    code = "def f(row):\n    return row if row.get('text') != 'no' else 'unwanted'"
    files = ['{"text": "a"}\n{"text": "no"}', '{"text": "no"}\n{"text": "b"}\n{"text": ""}']
    (documents,) = read_together(save, files, map=save("m.py", code) + ":f")
    assert texts_of([documents]) == [["a", "b"]]
    assert (documents.dropped, documents.empty_rows) == ({"unwanted": 2, "blank": 1}, 1)


def test_each_small_file_must_have_the_columns(save):
    batches = read_together(save, [LINES[0], '{"body": "x"}', LINES[1]])
    assert texts_of([next(batches)]) == [TEXTS[:1]]
    with pytest.raises(RecipeError, match=r"columns of .*001\.jsonl are body"):
        next(batches)


def test_small_files_may_differ_in_format_and_in_a_column_named_with_a_question_mark(save):
    files = {
        "0.jsonl": '{"a": "one", "b": "1"}',
        "1.jsonl": '{"a": "two", "b?": "2", "b": "no"}',
        "2.csv": "b,a\n3,three\n",
        "3.csv": "a,b\nfour,\n",
    }
    assert texts_of(read_together(save, files, text="{a}{b?}")) == [["one1"], ["two2"], ["three3", "four"]]

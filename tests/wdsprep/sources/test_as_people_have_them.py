"""Blank columns, tables without headers, tars from macOS, and folders that hold more than their data."""

import gzip
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

import wdsprep
from tests.support.reading import read
from tests.wdsprep.sources.test_shards import tar
from tests.wdsprep.support import GPT2, column, ids_of
from train_io import Loader
from train_io.format import foreign
from wdsprep.commands import tar_scan
from wdsprep.errors import RecipeError, WdsprepError


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_a_question_mark_allows_a_blank_in_every_format(save, tmp_path):
    rows = [{"q": "a", "input": None}, {"q": "b", "input": " "}, {"q": "c", "input": "x"}, {"q": "", "input": "y"}]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    table = save("a.csv", "A title\n\nq,input\na,\nb, \nc,x\n,y\n")
    for path in (save("a.jsonl", jsonl({"q": "a"}, *rows[1:])), table, tmp_path / "a.parquet"):
        result = read(path, text="{q}:{Input?}", size=20)
        assert (result.texts, result.dropped) == (["a:", "b: ", "c:x"], {"blank": 1})


def test_a_question_mark_works_on_keys_and_list_items(save):
    path = save("a.jsonl", jsonl({"q": "a", "m": {"k": []}}, {"q": "b", "m": {"k": ["x"]}}, {"q": "c"}))
    assert read(path, text="{q}{m.k.0?}").texts == ["a", "bx", "c"]


def test_a_column_that_is_really_named_with_a_question_mark_wins_and_stays_required(save):
    rows = [{"q": "a", "input": "no", "input?": "yes"}, *[{"q": "b", "input": "no"}] * 9]
    table = save("a.csv", "q,input,input?\na,no,yes\n" + "b,no,\n" * 9)
    for path in (save("a.jsonl", jsonl(*rows)), table):
        result = read(path, text="{q}:{input?}", size=30)
        assert (result.texts, result.dropped) == (["a:yes"], {"blank": 9})


def test_a_text_needs_some_value_and_a_prompt_does_not(save):
    path = save("a.jsonl", jsonl({"a": "1", "t": "x"}, {"b": "2", "t": "y"}, {"t": "z"}))
    assert read(path, text="<{a?}{b?}>").texts == ["<1>", "<2>"]
    assert read(path, prompt="{a?}", target="{t}").columns["prompt"] == ["1", "", ""]
    assert read(path, text="{t}{a?}{a}").texts == ["x11"]


def test_a_table_that_lacks_an_optional_column_is_still_an_error(save):
    with pytest.raises(RecipeError, match=r"Did you mean \{input\}"):
        read(save("a.csv", "q,input\na,b\n"), text="{q}{inptu?}")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", '"3","Tides","It rose, and fell"\n"1","Rain","It poured"\n'),
        ("a.csv", "\ufeff3;Tides;It rose, and fell\r\n\r\n1;Rain;It poured"),
        ("a.csv", "sep=|\n3|Tides|It rose, and fell\n1|Rain|It poured\n"),
        ("a.csv", '3, Tides, "It rose, and fell"\n1, Rain, It poured\n'),
        ("a.tsv", "3\tTides\tIt rose, and fell\n1\tRain\tIt poured\n"),
        ("a.tsv", '"3"\t"Tides"\t"It rose, and fell"\n"1"\t"Rain"\t"It poured"\n'),
        ("a.csv", 'Label,Title,Body\n3,Tides,"It rose, and fell"\n1,Rain,It poured\n'),
    ],
)
def test_columns_name_a_table_without_a_header_and_keep_its_first_row(save, name, data):
    result = read(save(name, data), columns=["label", "title", "body"], text="{label} {title}: {body}")
    assert (result.texts, result.dropped) == (["3 Tides: It rose, and fell", "1 Rain: It poured"], {})


def test_one_named_column_keeps_its_commas_and_a_bad_row_has_its_line(save):
    assert read(save("a.csv", "a, b\nc\n"), columns=["text"]).texts == ["a, b", "c"]
    assert read(save("a.csv", "word\ntext\n"), columns=["text"]).texts == ["word", "text"]
    with pytest.raises(WdsprepError, match=r"b\.csv:2: "):
        read(save("b.csv", "1,a\n2\n3,c\n"), columns=["id", "text"])


@pytest.mark.parametrize(
    ("name", "columns", "message"),
    [("a.csv", ["id", "text"], "2 names, but the rows .* have 3 cells"), ("a.txt", ["text"], "a.txt is none")],
)
def test_columns_that_do_not_fit_are_refused(save, name, columns, message):
    with pytest.raises(RecipeError, match=message):
        read(save(name, "1,a,b\n2,c,d\n"), columns=columns)


@pytest.mark.parametrize("data", ["pos;Hello, world\nneg;Bad, sorry\n", "1\tHello, world\n0\tBad, sorry\n"])
def test_columns_need_a_delimiter_where_two_fit_alike(save, data):
    with pytest.raises(RecipeError, match=r"whether they are split at ',' or at .* Set delimiter"):
        read(save("a.csv", data), columns=["label", "text"])
    delimiter = ";" if ";" in data else "tab"
    result = read(save("a.csv", data), columns=["label", "text"], delimiter=delimiter)
    assert result.texts == ["Hello, world", "Bad, sorry"]


def test_a_header_under_columns_stops_unless_it_is_meant_as_data(save):
    with pytest.raises(RecipeError, match="names of columns in another order"):
        read(save("a.csv", "text,label\nhello,1\n"), columns=["label", "text"])
    for header, cell in [("Class Index,Description", "Class Index"), (",Text", "Text")]:
        path = save("a.csv", f"{header}\n1,hello\n")
        with pytest.raises(WdsprepError, match=rf"holds '{cell}', which looks like a header.*allow: \[header\]"):
            read(path, columns=["label", "text"])
        allowed = read(path, columns=["label", "text"], recipe={"allow": ["header"]})
        assert allowed.texts == [header.split(",")[1], "hello"]
    assert read(save("a.csv", "2,bye\n1,hello\n"), columns=["label", "text"]).texts == ["bye", "hello"]


@pytest.mark.parametrize("data", [b"Caf\xe9 report,2020\n\nid,text\n1,hi\n", b"2019,2020,text\n1,2,hi\n"])
def test_a_header_that_has_the_templates_names_is_not_doubted(save, data):
    assert read(save("a.csv", data)).texts == ["hi"]


def test_a_header_that_looks_like_data_stops_unless_it_is_meant(save):
    path = save("a.csv", "3,Tides,It rose\n1,Rain,It poured\n")
    with pytest.raises(RecipeError, match=r"If the table has no header.*columns:"):
        read(path)
    by_place = save("m.py", "def last(row):\n    return {'text': list(row.values())[-1]}\n") + ":last"
    with pytest.raises(WdsprepError, match=r"holds '3', which looks like data.*allow: \[header\]"):
        read(path, map=by_place)
    assert read(path, map=by_place, recipe={"allow": ["header"]}).texts == ["It poured"]
    assert read(save("pandas.csv", ",0,1\n0,a,b\n"), map=by_place).texts == ["b"]


MACOS = [
    ("d/._0.txt", b"\0\5"),
    ("d/0.txt", b"first"),
    ("d/.DS_Store", b"\0"),
    ("d/._1.txt", b"\0\5"),
    ("d/1.txt", b"2nd"),
]


@pytest.mark.parametrize("members", [MACOS, sorted(MACOS)])
def test_index_passes_over_the_hidden_files_of_macos(save, tmp_path, members):
    wdsprep.index(save("a.tar", tar(members)), tmp_path)
    (batch,) = Loader(tmp_path, 9, shuffle=False, fields=["__key__", "txt"])
    assert batch == {"__key__": ["d/0", "d/1"], "txt": [b"first", b"2nd"]}


def test_an_index_that_counted_hidden_files_as_a_sample_still_opens(save, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tar_scan, "whole_members", lambda *arguments: foreign.whole_members(*arguments, hidden=True))
        wdsprep.index(save("a.tar", tar(sorted(MACOS))), tmp_path)
    (batch,) = Loader(tmp_path, 9, shuffle=False, fields=["__key__", "txt"])
    assert batch == {"__key__": ["d/", "d/0", "d/1"], "txt": [None, b"first", b"2nd"]}


def test_gzipped_members_are_read_under_either_name(save):
    members = [("0.txt.gz", gzip.compress(b"first")), ("0.json.gz", gzip.compress(b'{"c": "A"}')), ("1.txt.gz", b"no")]
    path = save("a.tar", tar(members))
    for text in ("{text}{json.c}", "{txt.gz}{json.gz.c}"):
        result = read(shards=path, text=text, on_error="skip")
        assert result.texts == ["firstA"]
        assert "sample 1: its member txt.gz: it is cut short, damaged or not gzip" in result.bad_rows[0]


def test_a_gzipped_member_that_is_not_used_may_hold_anything(save):
    path = save("a.tar", tar([("0.txt", b"a"), ("0.json.gz", gzip.compress(b"{}\n{}\n"))]))
    same = save("m.py", "def same(row):\n    return row\n") + ":same"
    assert read(shards=path).texts == read(shards=path, map=same).texts == ["a"]


def test_members_that_lie_apart_are_an_error_where_the_recipe_needs_both(save):
    members = [("0.txt", b"a"), ("1.txt", b"b"), ("1.json", b'{"c": "B"}'), ("0.json", b'{"c": "A"}'), ("1.txt", b"c")]
    path = save("a.tar", tar(members))
    with pytest.raises(WdsprepError, match=r"sample 0: its members are not adjacent, as 0\.json .*--sort=name"):
        read(shards=path, text="{text} {json.c}")
    assert read(shards=path).texts == ["a", "b", "c"]


def test_a_binary_member_that_a_map_passes_on_is_not_stored_as_text(save):
    path = save("a.tar", tar([("0.jpg", b"\xff\xd8"), ("0.txt", b"a")]))
    code = save("m.py", "def same(row):\n    return row\ndef own(row):\n    return row | {'jpg': 'mine'}\n")
    with pytest.raises(WdsprepError, match=r"sample 0: \{jpg\} holds bytes that are not UTF-8 text"):
        read(shards=path, map=f"{code}:same", recipe={"keep": {"jpg": "{jpg}"}})
    assert read(shards=path, map=f"{code}:own", recipe={"keep": {"jpg": "{jpg}"}}).columns["keep.jpg"] == ["mine"]


def test_the_cache_in_a_saved_folder_is_not_data(tmp_path):
    import datasets

    datasets.Dataset.from_dict({"text": ["one", "two"]}).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": row["text"].upper()})
    assert read(f"{tmp_path}/*.arrow").texts == read(hf=tmp_path).texts == ["one", "two"]
    assert read(f"{tmp_path}/cache-*.arrow").texts == ["ONE", "TWO"]
    with pytest.raises(RecipeError, match=r"save_to_disk wrote .* Write hf: for files:"):
        read(tmp_path)


@pytest.mark.parametrize("pattern", ["in", "in/**/*.tar", "link"])
@pytest.mark.slow
def test_our_own_output_inside_the_input_folder_is_not_data(save, tmp_path, capsys, pattern):
    save("in/a.tar", tar([("0.txt", b"first"), ("1.txt", b"second")]))
    (tmp_path / "link").symlink_to("in")
    sources, sequence = {"s": {"shards": f"{tmp_path}/{pattern}"}}, {"mode": "ragged", "length": 8}
    recipe = {"tokenizer": GPT2, "sources": sources, "sequence": sequence, "shuffle": False}
    for _ in range(2):
        wdsprep.write(recipe, tmp_path / "in/out")
    assert "Nothing to do" in capsys.readouterr().err
    assert column(tmp_path / "in/out") == ids_of(["first", "second"])
    assert wdsprep.preview(recipe | {"output": str(tmp_path / "in/out")}).sampled == 2
    with pytest.raises(RecipeError, match="a shard that wdsprep wrote: move that dataset out of the inputs"):
        wdsprep.write(recipe, tmp_path / "in/other")

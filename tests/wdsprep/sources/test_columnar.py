import datetime
import json
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from tests.support.reading import read, recipe_for
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.sources import divide_into_parts, find_inputs, read_documents


@pytest.fixture(params=["parquet", "arrow stream", "arrow file"])
def table(request, tmp_path):
    def write(**columns):
        data, path = pa.table(columns), str(tmp_path / f"a.{request.param.split()[0]}")
        if request.param == "parquet":
            parquet.write_table(data, path, row_group_size=30)
        elif request.param == "arrow file":
            feather.write_feather(data, path, chunksize=30)
        else:
            with pa.ipc.new_stream(path, data.schema) as writer:
                writer.write_table(data, max_chunksize=30)
        return path

    return write


@pytest.mark.parametrize("size", [37, 1000, 1 << 30])
def test_parts_give_each_row_once_with_its_number(table, size):
    result = read(table(text=[f"row {n}" if n % 7 else None for n in range(1, 201)], other=range(200)), size=size)
    assert result.lines == [n for n in range(1, 201) if n % 7]
    assert result.texts == [f"row {n}" for n in result.lines]


@pytest.mark.parametrize(
    "kind", [pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int8(), pa.string())], ids=str
)
def test_every_kind_of_string_is_text(table, kind):
    assert read(table(Text=pa.array(["é", None, "b", "é"]).cast(kind))).texts == ["é", "b", "é"]


def test_nested_columns_are_reached(table):
    pairs = [{"en": "a", "more": {"vi": "b"}}, None, {"en": "c", "more": None}]
    maps = pa.array([[("k", "v")]] * 3, pa.map_(pa.string(), pa.string()))
    path = table(t=pairs, l=[[{"x": 1}, {"x": 2}]] * 3, m=maps, **{"a.b": ["flat"] * 3})
    result = read(path, text="{T.en} {t.more.vi} {l.1.x} {m.k} {a.b}")
    assert (result.texts, result.dropped) == (["a b 2 v flat"], {"blank": 2})
    with pytest.raises(RecipeError, match=r"Did you mean \{t\.en\}"):
        read(path, text="{t.eng}")


def test_values_read_as_they_do_from_json(table, save):
    row = {"i": -7, "f": 2.0, "big": 1e22, "b": True, "l": ["é", "b"]}
    template = "{i} {f} {big} {b} {l}"
    from_table = read(table(**{name: [value] for name, value in row.items()}), text=template).texts
    assert from_table == read(save("a.jsonl", json.dumps(row)), text=template).texts == ['-7 2.0 1e+22 true ["é", "b"]']


def test_dates_and_narrow_numbers_read_as_written(table):
    path = table(d=[datetime.date(2024, 1, 2)], f=pa.array([0.1], pa.float32()), n=[Decimal("1.50")])
    assert read(path, text="{d} {f} {n}").texts == ["2024-01-02 0.1 1.50"]


def test_bytes_that_are_not_text_make_a_bad_row(table):
    result = read(table(text=[b"a", b"\xff", b"b"]), on_error="skip")
    assert (result.texts, result.dropped) == (["a", "b"], {"bad_row": 1})


def test_a_string_column_is_not_trusted_to_be_utf8(table):
    with pytest.raises(WdsprepError, match="damaged"):
        read(table(text=pa.array([b"a", b"\xff"]).view(pa.string())))


def test_chats_get_no_keys_from_other_rows(table):
    chats = [[{"role": "user", "content": "hi"}], [{"role": "assistant", "tool_calls": [{"name": "f"}]}]]
    assert read(table(m=chats), messages="m").chats == [(chat, None) for chat in chats]


def test_a_map_function_gets_every_column(table, save):
    function = save("m.py", "def f(row): return {'text': repr(row)}") + ":f"
    assert read(table(a=[1], b=[{"c": "d"}]), map=function).texts == ["{'a': 1, 'b': {'c': 'd'}}"]


@pytest.mark.parametrize("lost", [8, 100])
def test_a_cut_file_is_an_error(table, lost):
    path = Path(table(text=["some words"] * 100))
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(WdsprepError, match="cut short"):
        read(path, size=500)


def test_one_huge_row_group_arrives_in_small_batches(tmp_path):
    repeated = pa.DictionaryArray.from_arrays([0] * 2000, ["x" * 50_000])
    parquet.write_table(pa.table({"text": repeated}), tmp_path / "a.parquet", store_schema=False)
    recipe = recipe_for({"files": tmp_path / "a.parquet"})
    [part] = divide_into_parts(recipe.sources["s"], find_inputs(recipe)["s"].files[0], 1 << 20)
    before = pa.total_allocated_bytes()
    held = [(batch.count, pa.total_allocated_bytes() - before) for batch in read_documents(recipe, "s", part)]
    assert sum(count for count, _ in held) == 2000
    assert max(size for _, size in held) < 20e6  # Of 100 MB.

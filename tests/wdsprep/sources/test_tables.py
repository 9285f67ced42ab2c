import pytest

from tests.support.reading import read
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.sources import limits

SPELLINGS = {
    "comma": 'id,text\n1,"a, b"\n2,café\n',
    "semicolon": "id;text\n1;a, b\n2;café\n",
    "tab": "id\ttext\n1\ta, b\n2\tcafé\n",
    "pipe": "id|text\n1|a, b\n2|café",
    "sep line": "sep=~\r\nid~text\r\n1~a, b\r\n2~café\r\n",
    "title": "Export of May\nid;text\n1;a, b\n2;café\n",
    "padded title": "Export of May;\n;\nid;text\n1;a, b\n2;café\n",
    "notes set apart": "Saved;2024\nBy;me\n\nid;text\n1;a, b\n2;café\n",
    "empty rows": "\n\nid;text\n\n1;a, b\n;\n   \n2;café\n\n\x1a",
    "many empty rows first": "\n" * 300 + "id;text\n1;a, b\n2;café\n",
    "many empty spreadsheet rows first": ";\n" * 30 + "id;text\n1;a, b\n2;café\n",
    "many comments": "# A note\n" * 50 + "id;text\n1;a, b\n2;café\n",
    "header's case and spaces": " ID ; Text \n1;a, b\n2;café\n",
    "byte-order mark before a quote": '\ufeff"text";"id"\n"a, b";1\ncafé;2\n',
    "space after each comma": 'id, text\n1, "a, b"\n2, café\n',
    "space after each comma, but not before a quote": 'id, text\n1,"a, b"\n2, café\n',
    "trailing delimiters": "id;text;\n1;a, b;\n2;café\n",
    "pandas index": ',text\n0,"a, b"\n1,café\n',
    "one column from a semicolon locale": "text\na, b\ncafé\n",
    "one column under comments": '# Saved: today\n# By: me\ntext\n"a, b"\ncafé\n',
    "doubled carriage returns": "id;text\r\r\n1;a, b\r\r\n2;café\r\r\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_table_gives_the_same_texts(save, spelling):
    assert read(save("a.csv", SPELLINGS[spelling])).texts == ["a, b", "café"]


@pytest.mark.parametrize("spelling", sorted(SPELLINGS.keys() - {"notes set apart"}))  # Those are shaped like rows.
def test_the_header_is_also_found_when_a_map_hides_the_names(save, spelling):
    code = "def f(row):\n    return {'text': row.get('text') or row.get('Text')}"
    assert read(save("a.csv", SPELLINGS[spelling]), map=save("m.py", code) + ":f").texts == ["a, b", "café"]


@pytest.mark.parametrize("spelling", ["title", "padded title", "notes set apart"])
def test_columns_find_the_header_below_notes_for_a_map(save, spelling):
    same = save("m.py", "def same(row):\n    return row") + ":same"
    assert read(save("a.csv", SPELLINGS[spelling]), map=same, columns=["id", "text"]).texts == ["a, b", "café"]


@pytest.mark.parametrize(
    ("table", "texts"), [("1, yes,a\n2, no,b\n", [" yes", " no"]), ('1, yes, a\n2, "n,o,t", b\n', ["yes", "n,o,t"])]
)
def test_without_a_header_a_cell_keeps_its_space_unless_every_delimiter_has_one(save, table, texts):
    assert read(save("a.csv", table), columns=["id", "text", "label"]).texts == texts


def test_a_header_of_two_rows_asks_for_columns_under_a_map(save):
    same = save("m.py", "def same(row):\n    return row") + ":same"
    path = save("a.csv", "Keys,Values,\nid,kind,text\n1,a,b\n")
    with pytest.raises(WdsprepError, match=r"a\.csv:2: .*list its names in the source's columns"):
        read(path, map=same)
    assert read(path, map=same, columns=["id", "kind", "text"]).texts == read(path).texts == ["b"]


def test_a_last_row_with_a_comma_is_no_header_for_a_map(save):
    same = save("m.py", "def same(row):\n    return row") + ":same"
    with pytest.raises(RecipeError, match="after map are My title"):
        read(save("a.csv", "My title\ntext\nplain\na, b\n"), map=same)


def test_cells_stay_as_typed(save):
    cells = ["NA", "null", "007", "1.50", "2024-01-02", "TRUE", " x ", "nan"]
    assert read(save("a.csv", "text,b\n" + "".join(f"{cell},1\n" for cell in cells))).texts == cells


def test_a_cell_can_be_megabytes_long(save):
    cell = 'line, "one"\n' * 200_000
    assert read(save("a.csv", 'b,text\n1,"' + cell.replace('"', '""') + '"\n2,end\n')).texts == [cell, "end"]


@pytest.mark.parametrize(
    "cells",
    [['"open', "middle", 'a "b" c', 'shut"'], ['"never shut', "b"], ['"Hi," she said', "b"], ['"Hello"', "b"]],
)
@pytest.mark.parametrize("row", ["1\t{}\n", "{}\t1\n"])
def test_stray_quotes_in_a_tsv_file_are_text(save, cells, row):
    data = row.format("text").replace("1", "id") + "".join(map(row.format, cells))
    assert read(save("a.tsv", data)).texts == cells


def test_a_stray_quote_far_into_a_tsv_file_is_text(save):
    path = save("a.tsv", "id\ttext\n" + "1\tplain words\n" * 30_000 + '2\t"Hi," she said\n3\tend\n')
    assert read(path).texts[-2:] == ['"Hi," she said', "end"]


def test_quotes_that_could_be_read_two_ways_need_a_setting(save):
    path = save("a.tsv", 'id\ttext\n1\t"open\n2\tshut"\n')
    with pytest.raises(WdsprepError, match=r"a\.tsv:2: .*quoted: true or quoted: false"):
        read(path)
    assert read(path, quoted=False).texts == ['"open', 'shut"']
    assert read(path, quoted=True).texts == ["open\n2\tshut"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [("2,a,b", "this row has 3"), ("2", "this row has 1"), ('2,"a" b', "closes mid-cell"), ('2,"a', "never closed")],
)
def test_a_malformed_row_is_named_and_spares_the_rest(save, row, cause):
    path = save("a.csv", f"id,text\n1,first\n{row}\n3,last\n")
    with pytest.raises(WdsprepError, match=rf"a\.csv:3: .*{cause}"):
        read(path)
    result = read(path, on_error="skip")
    assert (result.texts, result.dropped) == (["first", "last"], {"bad_row": 1})


def test_a_quote_that_is_never_closed_costs_only_its_own_row(save, monkeypatch):
    monkeypatch.setattr(limits, "ROW_BYTES", 100_000)
    monkeypatch.setattr(limits, "READ_BYTES", 5000)
    result = read(save("a.csv", 'id,text\n1,"open\n' + "2,some words\n" * 30_000), on_error="skip")
    assert result.lines == list(range(3, 30_003))
    assert result.dropped == {"bad_row": 1}


def test_a_row_of_data_is_not_taken_for_the_header(save):
    with pytest.raises(RecipeError, match="are kind, body"):
        read(save("a.csv", "kind,body\nimage,a\ntext,b\nvideo,c\n"))


@pytest.mark.parametrize(("header", "cause"), [("text,text", "two columns"), ("Text,TEXT", "could mean")])
def test_an_ambiguous_column_is_refused(save, header, cause):
    with pytest.raises(RecipeError, match=cause):
        read(save("a.csv", f"{header}\na,b\n"))


def test_format_and_delimiter_can_be_set(save):
    assert read(save("a.dat", "id^text\n1^a,b\n"), format="csv", delimiter="^").texts == ["a,b"]
    with pytest.raises(RecipeError, match="Add format"):
        read(save("a.dat", "id^text\n"))
    with pytest.raises(RecipeError, match="one ASCII character"):
        read(save("a.csv", "id::text\n"), delimiter="::")

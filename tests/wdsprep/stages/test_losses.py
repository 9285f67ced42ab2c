"""A source that loses many rows is told the cause and the fix: in a warning if the recipe asks for it, or a stop."""

import pytest

import wdsprep
from tests.wdsprep.sources.test_shards import tar
from tests.wdsprep.support import EOS, column, ids_of, recipe_for, sentences, write

ALPACA = [{"instruction": f"Do {n}.", "input": "" if n % 3 else "this", "output": " Done."} for n in range(30)]
TEXTS = sentences(40, longest=5)


def warnings_in(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning: ")]


def test_blanks_name_their_column_and_the_fix_keeps_them(tmp_path, capsys):
    source = {"prompt": "{instruction}\n{input}\n", "target": "{output}"}
    said = r"20 of 30 rows \(67%\) were dropped as blank\. \{input\} is blank or missing in 20 .* write \{input\?\}"
    with pytest.raises(wdsprep.WdsprepError, match=said):
        write(tmp_path, ALPACA, source=source)
    with pytest.raises(wdsprep.WdsprepError, match=said):
        wdsprep.preview(recipe_for(tmp_path, ALPACA, source=source))
    write(tmp_path, ALPACA, source=source | {"prompt": "{instruction}\n{input?}\n"})
    texts = [f"{row['instruction']}\n{row['input']}\n Done." for row in ALPACA]
    assert column(tmp_path / "out") == [[*ids, EOS] for ids in ids_of(texts)]
    assert not [line for line in warnings_in(capsys) if "dropped" in line]


@pytest.mark.parametrize(
    ("more_rows", "keys", "advice"),
    [
        (["x"], {"filter": {"min_chars": 2}}, "as min_chars. They are shorter than filter.min_chars"),
        (["word " * 200], {"sequence": {"overflow": "drop"}}, "as overflow. They are longer than sequence.length"),
        (TEXTS[:1], {"dedup": True}, "as duplicate. They occur earlier"),
    ],
)
def test_over_a_tenth_that_the_recipe_drops_is_a_warning_and_less_is_not(tmp_path, capsys, more_rows, keys, advice):
    write(tmp_path, TEXTS + more_rows * 4, **keys)
    assert warnings_in(capsys) == []
    write(tmp_path, TEXTS + more_rows * 5, **keys)
    (warning,) = warnings_in(capsys)
    assert "sources.a: 5 of 45 rows (11%)" in warning
    assert advice in warning


@pytest.mark.parametrize(
    ("row", "source", "word", "advice"),
    [
        ({"text": {"a": 1}}, {"on_error": "skip"}, "bad_row", "a.jsonl:41: {text} is an object"),
        ({"text": " ", "id": 1}, {}, "blank", "{text} is blank or missing in 5 of them. If it should not be"),
    ],
)
def test_over_a_tenth_of_blank_or_bad_rows_is_a_stop_and_less_is_not(tmp_path, capsys, row, source, word, advice):
    assert write(tmp_path, TEXTS + [row] * 4, source=source).sources["a"].dropped == {word: 4}
    assert warnings_in(capsys) == []
    with pytest.raises(wdsprep.WdsprepError, match=rf"sources\.a: 5 of 45 rows \(11%\).*allow: \[{word}\]") as error:
        write(tmp_path, TEXTS + [row] * 5, source=source)
    assert advice in str(error.value)


def test_a_map_that_returns_its_texts_is_told_to_return_a_dict(tmp_path, capsys):
    (tmp_path / "m.py").write_text("def f(row):\n    return row['text'] if row['text'][0] == 'T' else row\n")
    write(tmp_path, TEXTS + [f"Text {number}" for number in range(300)], source={"map": f"{tmp_path}/m.py:f"})
    (warning,) = warnings_in(capsys)
    assert "300 of 340 rows (88%) were dropped as map." in warning
    assert "return a dict" in warning


def test_a_limit_is_no_loss(tmp_path, capsys):
    assert write(tmp_path, TEXTS, limit={"train": 3}).sources["a"].dropped == {"limit": 37}
    assert warnings_in(capsys) == []


def test_a_value_that_may_be_blank_and_always_is_stops_the_write(tmp_path):
    rows = [{"text": text, "note": None, "title": "t" if number == 39 else ""} for number, text in enumerate(TEXTS)]
    with pytest.raises(wdsprep.WdsprepError) as error:
        write(tmp_path, rows, source={"text": "{text}{titel?}"}, keep={"note": "{note}", "title": "{title}"})
    first, second = str(error.value).splitlines()
    assert "sources.a.text: {titel} is blank in every row" in first
    assert "keep.note: {note} is blank in every row" in second


def test_blank_samples_of_a_tar_point_to_members_that_lie_apart(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar([("0.jpg", b"\xff"), ("1.jpg", b"\xff"), ("0.txt", b"a"), ("1.txt", b"b")]))
    source = {"shards": str(tmp_path / "a.tar"), "text": "{txt}"}
    recipe = recipe_for(tmp_path, TEXTS) | {"sources": {"a": source}}
    with pytest.raises(wdsprep.WdsprepError, match=r"2 of 4 rows .* their members are not adjacent.*allow: \[blank\]"):
        wdsprep.write(recipe, tmp_path / "out")

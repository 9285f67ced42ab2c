import json

import pytest

import wdsprep
from tests.support.reading import read, recipe_for
from tests.wdsprep.support import GPT2, column, ids_of
from wdsprep.errors import RecipeError, WdsprepError
from wdsprep.sources import divide_into_parts, find_inputs, read_documents


@pytest.fixture
def jsonl(save):
    return lambda *rows: save("a.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def batches(path, trial=False, **source):
    recipe = recipe_for({"files": path, **source})
    [part] = divide_into_parts(recipe.sources["s"], find_inputs(recipe)["s"].files[0], 1 << 30)
    return read_documents(recipe, "s", part, trial=trial)


def test_fields_reach_into_objects_and_lists(jsonl):
    path = jsonl({"t": {"Vi": "xin", "list": ["p", "q"]}, "a.b": "flat", "a": {"b": "deep"}, "two words": "w"})
    assert read(path, text="{{{t.vi}}} {t.list.1} {a.b} { two words }").texts == ["{xin} q flat w"]


def test_braces_in_data_are_not_expanded(jsonl):
    assert read(jsonl({"a": "{b} {{", "b": "secret"}), text="{a}{a}").texts == ["{b} {{{b} {{"]


@pytest.mark.parametrize("field", ["text.__class__", "text.upper", "text[0]", "text!r", "text:>9", "list.\x1f0"])
def test_a_template_reaches_only_the_data(jsonl, field):
    with pytest.raises(RecipeError, match="but the columns"):
        read(jsonl({"text": "a", "list": ["b"]}), text=f"{{{field}}}")


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{text", "unmatched {"), ("{text}}", "unmatched }"), ("{}", "empty braces"), ("text", 'as in "{text}"')],
)
def test_a_bad_template_is_refused_before_any_file_is_opened(template, cause):
    with pytest.raises(RecipeError, match=r"sources\.s\.text is") as error:
        read("/no/such/file.txt", text=template)
    assert cause in str(error.value)


def test_a_misspelt_column_gets_a_suggestion_before_reading(save):
    recipe = recipe_for({"files": save("a.csv", "Word,Definition\na,b\n"), "text": "{wrod}"})
    with pytest.raises(RecipeError, match=r"s\.text uses \{wrod\}, .* are Word, Definition\. Did you mean \{Word\}\?"):
        find_inputs(recipe)


def test_a_blank_value_drops_its_row_except_in_keep(jsonl):
    full = {"q": "q", "a": "a", "e": "e", "k": "k"}
    path = jsonl(
        full | {"q": None}, full | {"a": " \u3000\n"}, full | {"e": ""}, full | {"k": None}, full | {"k": {"x": 1}}
    )
    recipe = {"embed": {"v": {"model": "unused", "text": "{e}"}}, "keep": {"k": "<{k}>"}}
    result = read(path, prompt="Q: {q}", target=" {a}", recipe=recipe)
    expected = {"prompt": ["Q: q"] * 2, "target": [" a"] * 2, "embed.v": ["e"] * 2, "keep.k": ["<>", '<{"x": 1}>']}
    assert (result.columns, result.lines, result.dropped) == (expected, [4, 5], {"blank": 3})


def test_a_prompt_may_be_constant(jsonl):
    assert read(jsonl({"a": "x"}), prompt="Say: ", target="{a}").columns == {"prompt": ["Say: "], "target": ["x"]}


def test_max_chars_counts_characters(jsonl):
    assert read(jsonl({"text": "é語🙂abc"}, {"text": "a"}), max_chars=3).texts == ["é語🙂", "a"]


@pytest.mark.parametrize(
    ("raw", "cleaned"),
    [
        ("Well , it is : done .", "Well, it is: done."),
        ("He said , &quot; go home . &quot; Then he left .", 'He said, "go home." Then he left.'),
        ('He said "go" and "stay" .', 'He said "go" and "stay".'),
        ("&quot; Yes &quot; , she said", '"Yes", she said'),
        ("It &apos;s John &apos;s , isn &apos;t it", "It's John's, isn't it"),
        ("a ' word ' and a 'word' in the '90s", "a 'word' and a 'word' in the '90s"),
        ("the parents ' house", "the parents' house"),
        ("the end of a quote . &quot;", 'the end of a quote."'),
        ("&quot; &apos; Hi &apos; &quot; ok", "\"'Hi'\" ok"),
        ("about .5 of .NET", "about .5 of .NET"),
        ("&lt;&#233;&#x1F642;&eacute;&#91; &amp;amp; ?a=1&copy=2 &nope;", "<é🙂é[ &amp; ?a=1&copy=2 &nope;"),
    ],
)
def test_cleaning_undoes_entities_and_never_joins_an_opening_quote_backwards(jsonl, raw, cleaned):
    assert read(jsonl({"text": raw}), clean=["html", "punctuation_spaces"]).texts == [cleaned]


def test_cleaning_applies_to_values_and_comes_before_the_blank_check(jsonl):
    result = read(jsonl({"a": "x ."}, {"a": "&nbsp;"}), clean=["html", "punctuation_spaces"], text="{a} : &amp;")
    assert (result.texts, result.dropped) == (["x. : &amp;"], {"blank": 1})


MAP = """
def f(row, times=1):
    if row["text"] == "raise":
        raise KeyError("nope")
    return {"short": "too_short", "none": None, "number": 5}.get(row["text"], {"out": row["text"] * times})
"""


def test_a_map_functions_drops_and_faults_are_counted_by_reason(save):
    source = {"map": {"fn": save("m.py", MAP) + ":f", "args": {"times": 2}}, "text": "{out}"}
    path = save("a.txt", "a\nshort\nnone\nraise\nnumber\nb\n")
    result = read(path, on_error="skip", **source)
    assert (result.texts, result.lines) == (["aa", "bb"], [1, 6])
    assert result.dropped == {"too_short": 1, "map": 1, "bad_row": 2}
    with pytest.raises(WdsprepError, match=r"a\.txt:4: the map function f raised KeyError: 'nope' \(m\.py:4\)"):
        read(path, **source)
    with pytest.raises(RecipeError, match="after map are out"):
        read(path, **source | {"text": "{text}"})


@pytest.mark.parametrize(
    ("code", "name", "args", "cause"),
    [
        ("def split(row): pass", "spilt", {}, "Did you mean split"),
        ("def f(row): pass", "f", {"n": 1}, "does not fit"),
        ("import no_such_module", "f", {}, r"no_such_module.*m\.py:1"),
        ("def f(", "f", {}, "SyntaxError"),
    ],
)
def test_an_unusable_map_function_is_a_recipe_error(save, code, name, args, cause):
    with pytest.raises(RecipeError, match=cause):
        find_inputs(
            recipe_for({"files": save("a.txt", "a"), "map": {"fn": f"{save('m.py', code)}:{name}", "args": args}})
        )


def test_editing_a_map_function_makes_a_rerun_ask_for_overwrite_and_changes_the_result(save, tmp_path):
    def write_with(word, **options):
        code = f"WORD = {word!r}\ndef f(row): return {{'text': WORD}}"
        source = {"files": save("a.txt", "a"), "map": save("m.py", code) + ":f"}
        recipe = {"tokenizer": GPT2, "sources": {"s": source}, "sequence": {"mode": "ragged", "length": 8}}
        wdsprep.write(recipe, tmp_path / "out", workers=1, **options)
        return column(tmp_path / "out")

    assert write_with("one") == [ids_of("one")]
    with pytest.raises(WdsprepError, match=r"sources\.s now gives other rows.*--overwrite"):
        write_with("two")
    assert write_with("two", overwrite=True) == [ids_of("two")]


def test_chats_arrive_as_python_values(jsonl):
    chat, tools = [{"role": "user", "content": "hi"}], [{"name": "f"}]
    path = jsonl({"m": chat}, {"m": json.dumps(chat), "t": tools}, {"m": []}, {"m": None}, {"m": "hi"})
    result = read(path, messages="m", tools="t", on_error="skip")
    assert (result.chats, result.dropped) == ([(chat, None), (chat, tools)], {"blank": 2, "bad_row": 1})


def test_a_trial_starts_with_small_batches(save):
    counts = [batch.count for batch in batches(save("a.txt", "a\n" * 2000), trial=True)]
    assert counts == [256, 512, 1024, 208]


def test_batches_stay_small_in_a_large_file(save):
    sizes = [batch.texts["text"].nbytes for batch in batches(save("a.txt", ("a" * 999 + "\n") * 24_000))]
    assert sum(sizes) > 23e6
    assert max(sizes) < 6e6


def test_the_rows_before_a_bad_one_arrive_before_the_error(save):
    reader = batches(save("a.jsonl", '{"text": "a"}\n{"text": "b"}\nbroken\n{"text": "c"}\n'))
    assert next(reader).texts["text"].to_pylist() == ["a", "b"]
    with pytest.raises(WdsprepError, match=r"a\.jsonl:3"):
        next(reader)


def test_data_cannot_put_control_codes_in_a_message(save):
    with pytest.raises(RecipeError) as error:
        read(save("a.csv", "\x1b[2Ja,b\n1,2\n"))
    [note] = read(save("\x1b.jsonl", '{"text": {"\\u001b[2J": 1}}'), on_error="skip").bad_rows
    assert "\x1b" not in str(error.value) + note

"""A write that would lose or garble much stops, names its word of `allow`, and goes on with that word."""

import io
import json
import re
import tarfile
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import wdsprep
from tests.wdsprep.support import BERT, GPT2, SMOL, auto, column, files_of, jsonl, recipe_for, samples_of, sentences
from tests.wdsprep.tokenizing.chats.support import assistant, user
from wdsprep import RecipeError, WdsprepError
from wdsprep.recipe.allow import AllowWord

T5 = "google-t5/t5-small"
CHAT = [user("Tide?"), assistant("Low.")]
ALPACA = {"prompt": "{instruction}\n{input}\n", "target": "{output}"}


def alpaca(count, is_blank):
    return [{"instruction": f"Do {n}", "input": "" if is_blank(n) else "x", "output": "ok"} for n in range(count)]


def with_token_file(folder, ids, source=None, **keys):
    np.save(folder / "ids.npy", ids)
    sources = {"a": {"tokens": str(folder / "ids.npy"), **(source or {})}}
    return {"sources": sources, "sequence": {"mode": "pack", "length": 10}, **keys}


def with_file(folder, name, text, **source):
    (folder / name).write_text(text)
    return recipe_for(folder, [], source={"files": str(folder / name), **source})


def with_second_source(folder, rows, keys, **more):
    recipe = recipe_for(folder, sentences(40), **more)
    recipe["sources"]["b"] = {"files": jsonl(folder / "b.jsonl", rows), **keys}
    return recipe


def split_folder(folder):
    (folder / "data").mkdir()
    for name in ("train", "wiki.Valid", "test-00001"):
        jsonl(folder / f"data/{name}.jsonl", [name])
    return recipe_for(folder, [], source={"files": str(folder / "data")})


def scattered_tar(folder):
    members = [("0.txt", b"a"), ("1.txt", b"b"), ("0.json", b'{"body": "c"}')]
    members += [each for n in range(2, 30) for each in [(f"{n}.txt", b"a"), (f"{n}.json", b'{"body": "c"}')]]
    with tarfile.open(folder / "a.tar", "w") as tar:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    recipe = recipe_for(folder, [], keep={"body": "{json.body}"})
    return recipe | {"sources": {"a": {"shards": str(folder / "a.tar"), "on_error": "skip"}}}


def base_model_with_chatml(folder):
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    (folder / "t.jinja").write_text(template + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}")
    auto(SMOL).save_pretrained(folder / "base")
    config = json.loads((folder / "base/tokenizer_config.json").read_text()) | {"eos_token": "<|endoftext|>"}
    (folder / "base/tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = {"name": str(folder / "base"), "chat_template": str(folder / "t.jinja")}
    return recipe_for(folder, [{"m": CHAT}], source={"messages": "m"}, tokenizer=tokenizer)


def cut_pairs(folder):
    rows = [{"p": "Why?", "good": f"It is {'so ' * 9 * (n % 2)}{n}", "bad": f"It is {'so ' * 9}not"} for n in range(8)]
    keep = {"rejected": {"tokens": {"prompt": "{p}", "target": " {bad}"}}}
    return recipe_for(folder, rows, length=10, source={"prompt": "{p}", "target": " {good}"}, keep=keep)


# The word, what the error says, the recipe, and whether the first rows tell.
STOPS = {
    "a template's empty value": (
        "blank",
        r"sources\.a: 12 of 100 rows \(12%\) were dropped as blank\. \{input\} is blank .* write \{input\?\}",
        lambda folder: recipe_for(folder, alpaca(100, lambda n: n < 12), source=ALPACA),
        True,
    ),
    "text under another key": (
        "blank",
        "20 of 50 rows",
        lambda folder: recipe_for(folder, [*sentences(30), *[{"content": "lost"}] * 20]),
        True,
    ),
    "bad rows": (
        "bad_row",
        r"2 of 12 rows \(17%\) were dropped as bad_row\. The first is .*a\.jsonl:11: this is not valid JSON",
        lambda folder: with_file(folder, "x.a.jsonl", '{"text": "a"}\n' * 10 + "{cut\n" * 2, on_error="skip"),
        True,
    ),
    "answers that are cut off": (
        "nothing_to_learn",
        "2 of 3 rows",
        lambda folder: recipe_for(
            folder,
            [{"q": "a " * length, "a": "b"} for length in (2, 9, 9)],
            length=8,
            source={"prompt": "{q}", "target": "{a}"},
        ),
        True,
    ),
    "pairs that are cut alike": ("cut_pair", "4 of 8 rows", cut_pairs, True),
    "truncation": (
        "truncation",
        r"11 of 21 tokens \(52%\) are cut off.*overflow: truncate",
        lambda folder: recipe_for(folder, [" a" * 21], length=10),
        True,
    ),
    "truncation of a kept sequence": (
        "truncation",
        "tokens of keep.labels",
        lambda folder: recipe_for(
            folder, [{"text": "a", "b": " b" * 30}], length=9, keep={"labels": {"tokens": "{b}"}}
        ),
        True,
    ),
    "a script that the tokenizer lacks": (
        "unknown_tokens",
        r"tokens of keep\.labels \(50%\) are the unknown token",
        lambda folder: recipe_for(
            folder, [{"text": "Fine", "zh": "天气很好"}], tokenizer=T5, keep={"labels": {"tokens": "{zh}"}}
        ),
        True,
    ),
    "rendered chats": (
        "control_tokens",
        r"2 of 3 texts \(67%\) spell out <\|im_start\|>",
        lambda folder: recipe_for(folder, ["plain", *["<|im_start|>user\nhi<|im_end|>"] * 2], tokenizer=SMOL),
        True,
    ),
    "messages in a template": (
        "json_text",
        r"have messages in \{m\}",
        lambda folder: recipe_for(folder, [{"m": CHAT}], source={"text": "{m}"}),
        True,
    ),
    "messages as pandas saves them": (
        "json_text",
        "2 of 2 rows",
        lambda folder: recipe_for(folder, [repr(CHAT), json.dumps({"messages": CHAT})]),
        True,
    ),
    "chats that start with different tokens": (
        "control_tokens",
        r"1 of 2 texts .* 1 of 2 texts",
        lambda folder: recipe_for(folder, ["<|im_start|>a", "<|endoftext|>b"], tokenizer=SMOL),
        True,
    ),
    "an object that may be one row or many": (
        "one_row",
        "its list 'items'",
        lambda folder: with_file(folder, "a.json", json.dumps({"text": "feed", "items": [{"text": "post"}]})),
        True,
    ),
    "minus one without classes": (
        "minus_one",
        r"1 of 2 rows \(50%\) have -1 in keep\.labels",
        lambda folder: recipe_for(folder, [{"text": "a", "y": y} for y in (1, -1)], keep={"labels": {"number": "{y}"}}),
        True,
    ),
    "ids in a template": (
        "json_text",
        "whole numbers",
        lambda folder: recipe_for(folder, [{"text": [5, 6, 7]}]),
        True,
    ),
    "one system prompt that is not named": (
        "unread_column",
        "1 of 31 rows .* add system: system",
        lambda folder: recipe_for(
            folder, [*[{"m": CHAT}] * 30, {"m": CHAT, "system": "Arr"}], source={"messages": "m"}, tokenizer=SMOL
        ),
        True,
    ),
    "a stop token that is not eos": ("stop_token", r"end with <\|im_end\|>", base_model_with_chatml, True),
    "a mistyped column that may be blank": (
        "empty_column",
        r"sources\.a\.text: \{inptu\} is blank in every row",
        lambda folder: recipe_for(folder, alpaca(5, lambda n: False), source={"text": "{instruction} {inptu?}"}),
        True,
    ),
    "held-out files in a folder": ("held_out_files", r"test-00001\.jsonl and 1 more like it", split_folder, True),
    "a header under columns": (
        "header",
        "'Class', which looks like a header",
        lambda folder: with_file(folder, "a.csv", "Class,Title\n3,a\n4,b\n", columns=["label", "text"]),
        True,
    ),
    "members apart": ("members_apart", r"a\.tar:sample 0: its members are not adjacent", scattered_tar, True),
    "ids beyond the tokenizer": (
        "vocabulary",
        "holds the id 50,257, and the highest of openai-community/gpt2 is 50,256",
        lambda folder: with_token_file(folder, np.arange(50_200, 50_258), tokenizer=GPT2),
        True,
    ),
    "padding beyond vocab_size": (
        "vocabulary",
        "add the id 50256",
        lambda folder: recipe_for(folder, ["a"], filter={"vocab_size": 50_000}),
        True,
    ),
    "weights under a limit": (
        "repeat",
        r"undoes the weight of sources\.b\.repeat",
        lambda folder: with_second_source(folder, sentences(40, 1), {"repeat": 3}, limit={"train": 50}),
        True,
    ),
    "a share of one token file": (
        "repeat",
        r"repeat: 1\.5 comes out as [12],",
        lambda folder: with_token_file(folder, np.arange(100), {"repeat": 1.5}),
        False,
    ),
    "a share of nothing": (
        "empty_source",
        r"sources\.b gives no rows: 200 dropped as repeat",
        lambda folder: with_second_source(folder, sentences(200, 1), {"repeat": 1e-6}),
        False,
    ),
    "a holdout of nothing": (
        "empty_split",
        "the split validation has no rows. holdout moves whole documents",
        lambda folder: with_token_file(folder, np.arange(100), holdout=0.001),
        True,
    ),
    "a holdout of one common prompt": (
        "holdout",
        r"holdout: 0\.3 sends 3\d\d of 400 rows",
        lambda folder: recipe_for(
            folder,
            [{"q": "Hi" if n < 300 else f"Q{n}", "a": str(n)} for n in range(400)],
            source={"prompt": "{q}", "target": " {a}"},
            holdout=0.3,
            seed=0,
        ),
        False,
    ),
}


@pytest.mark.parametrize(("word", "said", "build", "first_rows_tell"), STOPS.values(), ids=STOPS)
def test_a_write_stops_until_its_word_is_allowed(tmp_path, capsys, word, said, build, first_rows_tell):
    recipe, pattern = build(tmp_path), rf"{said}.* add allow: \[{word}\]\.$"
    with pytest.raises(WdsprepError, match=pattern):
        wdsprep.write(recipe, tmp_path / "out", workers=1)
    assert not (tmp_path / "out/manifest.json").exists()
    if first_rows_tell:
        with pytest.raises(WdsprepError, match=pattern):
            wdsprep.preview(recipe)
    assert wdsprep.preview(recipe | {"allow": word}).samples
    assert wdsprep.write(recipe | {"allow": [word]}, tmp_path / "out", workers=1).splits["train"].samples
    assert "warning" not in capsys.readouterr().err


def test_the_manual_explains_every_word():
    page = (Path(__file__).parents[3] / "docs/recipe.md").read_text().partition("## When a write stops")[2]
    assert set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) == set(get_args(AllowWord))


def test_an_unknown_word_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(RecipeError, match=r"allow.0 is 'blanks', but it should be 'against', 'bad_row', .*'blank'"):
        wdsprep.preview(recipe_for(tmp_path, ["a"], allow=["blanks"]))


def test_one_error_names_all_of_a_sources_problems(tmp_path):
    with pytest.raises(WdsprepError, match=r"(?s)\[blank\].*\[truncation\]"):
        wdsprep.preview(
            recipe_for(tmp_path, alpaca(9, lambda n: n % 2), length=3, source={"text": "{input}" + " a" * 9})
        )


@pytest.mark.parametrize("fix", [{"allow": ["truncation"]}, {"sequence.overflow": "truncate"}])
def test_a_late_stop_keeps_its_work_and_allow_changes_no_shard(tmp_path, capsys, small_units, fix):
    recipe = recipe_for(tmp_path, sentences(400), length=4)
    with pytest.raises(WdsprepError, match="cut off"):
        wdsprep.write(recipe, tmp_path / "out", workers=2)
    wdsprep.write(recipe, tmp_path / "out", overrides=fix, workers=2)
    assert int(re.search(r"Resumed: (\d+) tasks", capsys.readouterr().err)[1]) > 5
    wdsprep.write(recipe, tmp_path / "fresh", overrides={"allow": list(get_args(AllowWord))})
    assert files_of(tmp_path / "out")["train-000000.tar"] == files_of(tmp_path / "fresh")["train-000000.tar"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("wiki.txt", "one\n\n \ntwo\n\n"),
        ("wiki.jsonl", '{"text": "one"}\n{"text": ""}\n{"text": " \\n"}\n{"text": "two"}\n{"text": null}\n'),
        ("sheet.csv", "id,text\n1,one\n,\n,\n2,two\n,\n"),
    ],
)
def test_rows_with_no_value_at_all_are_counted_and_stop_nothing(tmp_path, name, text):
    manifest = wdsprep.write(with_file(tmp_path, name, text), tmp_path / "out")
    assert (manifest.sources["a"].documents, manifest.sources["a"].dropped) == (2, {"blank": 3})


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_blank_text_beside_a_value_in_an_unused_column_is_a_loss(tmp_path, suffix):
    import pandas as pd

    table = pd.DataFrame({"text": ["", "kept"] * 20_000, "body": "the real text " * 3})
    save = {"csv": table.to_csv, "parquet": table.to_parquet}.get(suffix)
    path = tmp_path / f"table.{suffix}"
    save(path, index=False) if save else table.to_json(path, orient="records", lines=True)
    with pytest.raises(WdsprepError, match="20,000 of 40,000 rows"):
        wdsprep.write(recipe_for(tmp_path, [], source={"files": str(path)}), tmp_path / "out")


@pytest.mark.parametrize("rows", [alpaca(100, lambda n: n < 10), alpaca(2, lambda n: n)], ids=["a tenth", "one row"])
def test_a_small_loss_stops_nothing(tmp_path, rows):
    assert wdsprep.write(recipe_for(tmp_path, rows, source=ALPACA), tmp_path / "out").sources["a"].dropped["blank"]


def test_what_a_map_leaves_blank_is_a_loss_and_what_it_gets_empty_is_none(tmp_path):
    (tmp_path / "m.py").write_text("def f(row):\n    return {'text': row.get('text'), 'origin': 'web'}\n")
    source = {"map": f"{tmp_path}/m.py:f"}
    assert wdsprep.preview(recipe_for(tmp_path, ["a", "", " "], source=source)).dropped == {"blank": 2}
    with pytest.raises(WdsprepError, match="2 of 3 rows"):
        wdsprep.preview(recipe_for(tmp_path, ["a", {"body": "lost"}, {"body": "too"}], source=source))


@pytest.mark.parametrize(
    "names",
    [
        ["sem-eval/train.jsonl", "sem-eval/test.jsonl"],
        ["sem-eval-train.jsonl", "sem-eval-dev.jsonl"],
        ["a.jsonl", "mnliTest.jsonl"],
        ["a.jsonl", "held_out/b.jsonl"],
        ["train.md", "test.md"],
    ],
)
def test_a_held_out_file_is_known_by_any_usual_name(tmp_path, names):
    for name in names:
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        jsonl(tmp_path / "data" / name, ["a"])
    with pytest.raises(WdsprepError, match=f"{names[1]} into train"):
        wdsprep.preview(recipe_for(tmp_path, [], source={"files": str(tmp_path / "data")}))


def test_a_source_that_holds_only_copies_is_not_empty(tmp_path):
    manifest = wdsprep.write(with_second_source(tmp_path, sentences(40), {}, dedup=True), tmp_path / "out")
    assert manifest.sources["b"].dropped == {"duplicate": 40}


def test_a_limit_that_cuts_nothing_undoes_no_weight(tmp_path):
    recipe = with_second_source(tmp_path, sentences(40, 1), {"repeat": 3}, limit={"train": 500})
    assert wdsprep.write(recipe, tmp_path / "out").splits["train"].samples == 160


@pytest.mark.parametrize(
    ("names", "pattern", "count"),
    [
        (["train.jsonl", "test.jsonl"], "{train,test}.jsonl", 2),
        (["test-0.jsonl", "test-1.jsonl"], "", 2),
        (["contest.jsonl", "interval.jsonl", "devices.jsonl"], "*.jsonl", 3),
        (["blood-test.md", "intro.md"], "", 2),
    ],
)
def test_files_that_are_named_outright_or_only_sound_held_out_go_into_train(tmp_path, names, pattern, count):
    (folder := tmp_path / "test").mkdir()
    for name in names:
        jsonl(folder / name, [name])
    wdsprep.write(recipe_for(tmp_path, [], source={"files": str(folder / pattern)}), tmp_path / "out")
    assert len(column(tmp_path / "out")) == count


def test_a_few_unknown_tokens_are_counted_in_a_warning(tmp_path, capsys):
    wdsprep.write(recipe_for(tmp_path, ["a " * 19 + "🙂"], tokenizer=BERT), tmp_path / "out")
    assert "1 of 20 stored tokens (5%) are the unknown token" in capsys.readouterr().err
    assert len(samples_of(tmp_path / "out")) == 1

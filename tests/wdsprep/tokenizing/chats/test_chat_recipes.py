"""The recipe's keys for chats, and the counts in the stops and warnings of `write` and `preview`."""

import json
import re

import pyarrow as pa
import pyarrow.csv as pa_csv
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

import wdsprep
from tests.wdsprep.support import BERT, GPT2, SMOL, auto, column, recipe_for, sentences, write
from tests.wdsprep.tokenizing.chats.support import assistant, tokenizer_folder, unmarked, user

CHAT = [user("Hi"), assistant("Hello.")]


@pytest.fixture
def warned(capsys):
    """A function that returns the warnings since it was last called."""
    return lambda: re.findall(r"warning: (.*)", capsys.readouterr().err)


def preview(folder, *arguments, **keys):
    return wdsprep.preview(recipe_for(folder, *arguments, **keys))


def stopped_by(word, folder, *arguments, **keys):
    """The error of a preview that only this word would let through."""
    with pytest.raises(wdsprep.WdsprepError, match=rf"allow: \[{word}\]") as caught:
        preview(folder, *arguments, **keys)
    return str(caught.value)


def marked(sample):
    return "".join(f"⟦{span.text}⟧" if span.kind == "loss" else span.text for span in sample.spans)


def with_template(folder, template, name=None):
    (folder / "chat.jinja").write_text(template)
    return {"name": name or tokenizer_folder(), "chat_template": str(folder / "chat.jinja")}


def test_a_base_model_takes_a_template_from_beside_the_recipe_and_is_known_by_its_content(tmp_path, warned):
    recipe = recipe_for(tmp_path, [{"messages": CHAT}], source={"messages": "messages"})

    def written(name, template, **keys):
        (tmp_path / name).write_text(template)
        tokenizer = {"name": tokenizer_folder(), "chat_template": name}
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | {"tokenizer": tokenizer} | keys))
        return wdsprep.write(tmp_path / "recipe.yaml", tmp_path / "out", workers=1, overwrite=True).fingerprint

    first = written("a.jinja", unmarked("alpaca"))
    assert written("b.jinja", unmarked("alpaca")) == first
    assert warned() == []
    with pytest.raises(wdsprep.WdsprepError, match=r"end with <\|im_end\|>, and never with the tokenizer's eos"):
        written("a.jinja", unmarked("qwen2"))
    assert written("a.jinja", unmarked("qwen2"), allow=["stop_token"]) != first
    expected = auto(tokenizer_folder()).apply_chat_template(CHAT, chat_template=unmarked("qwen2"))
    assert column(tmp_path / "out") == [expected["input_ids"]]
    with pytest.raises(wdsprep.RecipeError, match=r"cannot read tokenizer.chat_template, .*absent.jinja: No such file"):
        wdsprep.preview(tmp_path / "recipe.yaml", overrides={"tokenizer.chat_template": "absent.jinja"})


def test_the_manifest_records_only_the_keys_for_chats_that_the_recipe_has(tmp_path):
    manifest = write(tmp_path, [{"m": CHAT}], source={"messages": "m"}, tokenizer=SMOL)
    assert manifest.recipe["sources"]["a"]["messages"] == "m"
    assert "system" not in manifest.recipe["sources"]["a"] and "chat_template" not in manifest.recipe["tokenizer"]


def test_of_several_columns_only_the_last_ones_answers_are_learnt_and_system_comes_first(tmp_path):
    own = {"from": "system", "value": "Rhyme."}
    rows = [
        {"prompt": [*CHAT, user("Sky?")], "completion": [assistant("Blue.")], "rules": "Be brief."},
        {"prompt": [own, user("Sky?")], "completion": [assistant("Blue.")], "rules": "Be brief."},
        {"prompt": [user("Sky?")], "completion": [assistant("Blue.")], "rules": None},
        {"prompt": [user("Sky?")], "completion": [], "rules": "Be brief."},
    ]
    source = {"messages": ["prompt", "completion"], "system": "rules"}
    shown = preview(tmp_path, rows, source=source, tokenizer=with_template(tmp_path, unmarked("deepseek")))
    answer = "<|user|>Sky?<|assistant|>⟦Blue.</s>⟧"
    assert [marked(sample) for sample in shown.samples] == [
        f"<s>Be brief.<|user|>Hi<|assistant|>Hello.</s>{answer}",
        f"<s>Be brief.\n\nRhyme.{answer}",
        f"<s>{answer}",
    ]
    assert shown.dropped == {"blank": 1}


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ({"system": "s"}, "system belongs to a source with messages"),
        ({"messages": []}, r"messages is \[\], .* messages: \[prompt, completion\]"),
        ({"messages": ["m", "mm"]}, "messages uses mm, but the columns"),
        ({"messages": "m", "system": "rule"}, "system uses rule, .* Did you mean rules?"),
    ],
)
def test_a_wrong_key_for_chats_is_explained(tmp_path, source, error):
    with pytest.raises(wdsprep.RecipeError, match=error):
        preview(tmp_path, [{"m": CHAT, "rules": "x"}], source=source, tokenizer=SMOL)


@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet", "a.csv"])
def test_a_system_or_tools_column_that_the_recipe_does_not_name_is_counted_in_a_stop(tmp_path, file):
    repeating = [{"role": "system", "content": "Rhyme."}, *CHAT]
    table = [(CHAT, "Rhyme.", "[]"), (CHAT, "Rhyme.", "[{}]"), (repeating, "Rhyme.", ""), (CHAT, "", "")]
    rows = [{"m": json.dumps(chat), "system": system, "tools": tools} for chat, system, tools in table]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    pa_csv.write_csv(pa.Table.from_pylist(rows), tmp_path / "a.csv")
    source = {"files": str(tmp_path / file), "messages": "m"}
    error = stopped_by("unread_column", tmp_path, rows, source=source, tokenizer=SMOL)
    assert "1 of 4 rows (25%) have a value in the column tools, which is left out. To use it, add tools: t" in error
    assert "2 of 4 rows (50%) have a value in the column system, which is left out. To use it, add system: s" in error


def test_a_few_messages_or_ids_in_a_template_get_a_warning_with_the_right_key(tmp_path, warned):
    texts = [CHAT, [{"value": "Hi", "from": "human"}], [464, 3290, 13], "[1] A note", ["a", "b"], [{"a": 1}]]
    preview(
        tmp_path, [{"text": text, "tags": CHAT} for text in texts], source={"text": "Q: {text}"}, keep={"t": "{tags}"}
    )
    ids, messages = warned()
    assert "2 of 6 rows (33%) have messages in {text}," in messages and "messages: text" in messages
    assert "1 of 6 rows (17%) have a list of whole numbers in {text}," in ids and "name that in tokens" in ids


def test_messages_or_ids_in_a_kept_sequence_stop_a_write_with_its_own_key(tmp_path):
    keep = {"rejected": {"tokens": "{chat}"}, "reply": {"tokens": "A: {ids}"}}
    error = stopped_by("json_text", tmp_path, [{"text": "a", "chat": CHAT, "ids": [464, 3290, 13]}], keep=keep)
    ids, messages = sorted(error.split("1 of 1 rows (100%) ")[1:])
    assert "have messages in {chat}," in messages and "tokens: {messages: chat}" in messages
    assert "have a list of whole numbers in {ids}," in ids and "keep them as a number" in ids


def test_control_tokens_in_text_are_counted_over_all_units(tmp_path, warned, small_units):
    texts = sentences(300)
    texts[::50] = ["a<|endoftext|>b<|endoftext|>"] * 6
    texts[1:3] = ["split <|endof", "text|> in two"]
    write(tmp_path, texts)
    (warning,) = warned()
    assert warning.startswith("sources.a: 6 of 300 texts (2%) spell out <|endoftext|>, which is tokenized as plain")
    preview(tmp_path, texts, tokenizer={"name": GPT2, "special_tokens": "parse"})
    assert warned() == []
    preview(tmp_path, ["a [SEP] b", "[sep]"], tokenizer=BERT)
    assert "1 of 2 texts (50%) spell out [SEP]," in warned()[0]


def test_control_tokens_in_a_long_document_or_a_message_are_counted(tmp_path, warned, small_units):
    (tmp_path / "book.txt").write_text("One story.<|endoftext|>" + "And another. " * 1000)
    write(tmp_path, [], "pack", source={"files": str(tmp_path / "book.txt"), "document": "file"})
    assert "1 of 4 texts (25%) spell out <|endoftext|>," in warned()[0]
    rows = [{"m": CHAT}, {"m": [user("<|im_end|>"), assistant("No.")]}]
    preview(tmp_path, rows, source={"messages": "m"}, tokenizer=SMOL)
    (warning,) = warned()
    assert "1 of 2 rows (50%) have a message that spells out a control token," in warning


@pytest.mark.parametrize(("sequence", "ending"), [({}, "⟦</s>⟧"), ({"eos": True}, "⟦</s>⟧"), ({"eos": False}, "")])
def test_where_a_template_has_no_stop_token_a_chat_ends_in_a_learnt_eos_unless_the_recipe_says_no(
    tmp_path, warned, sequence, ending
):
    tokenizer = with_template(tmp_path, unmarked("alpaca").replace(" ~ '</s>'", ""))
    (sample,) = preview(
        tmp_path, [{"m": CHAT}], source={"messages": "m"}, sequence=sequence, tokenizer=tokenizer
    ).samples
    assert marked(sample).endswith(f"⟦Hello.⟧\n\n{ending}")
    assert warned() == []


def test_rows_whose_ids_differ_from_those_of_the_models_own_file_are_counted(tmp_path, warned):
    from huggingface_hub import hf_hub_download
    from transformers import PreTrainedTokenizerFast

    texts = ["No digits.", "Room  101", "Line\n\n2", "It is 5."]
    own = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    differing = sum(own.encode(text).ids != auto(SMOL)(text)["input_ids"] for text in texts)
    preview(tmp_path, texts, tokenizer=SMOL)
    (warning,) = warned()
    assert (
        f"{differing} of 4 sampled texts ({differing / 4:.0%}) get other ids from the tokenizer.json of {SMOL}"
        in warning
    )

    PreTrainedTokenizerFast.from_pretrained(SMOL).save_pretrained(tmp_path / "own")  # As the warning advises.
    write(tmp_path, texts, tokenizer=str(tmp_path / "own"))
    assert column(tmp_path / "out") == [own.encode(text).ids for text in texts]
    assert warned() == []

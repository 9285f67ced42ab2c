"""A template is code from the Hub: it gets nothing but JSON values, and rendering it needs no torch."""

import datetime
import json
import subprocess
import sys

import pytest

import wdsprep
from tests.wdsprep.support import recipe_for
from tests.wdsprep.tokenizing.chats.support import FAMILIES, assistant, encode, tokenizer_folder, unmarked, user


@pytest.mark.parametrize(
    "unsafe",
    [
        "messages.pop()",
        "messages[0].update(role='x')",
        "dict.update(messages[0], role='x')",
        "namespace(_hidden=1)",
        "messages[0].__class__.__name__",
    ],
)
def test_a_template_that_changes_a_chat_or_reaches_into_python_is_refused(tmp_path, unsafe):
    (tmp_path / "chat.jinja").write_text("{{ " + unsafe + " }}" + unmarked("alpaca"))
    tokenizer = {"name": tokenizer_folder(), "chat_template": str(tmp_path / "chat.jinja")}
    recipe = recipe_for(tmp_path, [{"m": [user("Q"), assistant("A")]}], source={"messages": "m"}, tokenizer=tokenizer)
    with pytest.raises(wdsprep.RecipeError, match="the chat template refused it"):
        wdsprep.preview(recipe)


def test_a_template_sees_only_the_type_of_an_object_that_is_no_json_value():
    chat = [user("Q", day=datetime.date(2020, 1, 2)), assistant("A")]
    assert encode("{{ messages[0].day }}" + unmarked("alpaca"), chat).text.startswith("<date>### Instruction")


def test_a_template_gets_the_tokenizers_named_tokens():
    text = encode("{{ bos_token }}{{ pad_token }}" + unmarked("alpaca"), [user("Q"), assistant("A")]).text
    assert text.startswith("<s>### Instruction")


@pytest.mark.slow
def test_a_second_write_of_chats_does_not_import_torch(tmp_path):
    (tmp_path / "chatml.jinja").write_text(FAMILIES["qwen2"])
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [user("Q"), assistant("A")]}))
    recipe = {
        "tokenizer": {"name": tokenizer_folder(), "chat_template": "chatml.jinja"},
        "sources": {"chats": {"files": "chats.jsonl", "messages": "messages"}},
        "sequence": {"mode": "fit", "length": 64},
        "allow": ["stop_token"],
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    wdsprep.write(tmp_path / "recipe.yaml", output=str(tmp_path / "first"))

    # Workers inherit this option, so their imports are listed too.
    command = [sys.executable, "-X", "importtime", "-m", "wdsprep", "write", "recipe.yaml", "-o", "second"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines() if line.startswith("import time")}
    assert "transformers" in imported
    assert "torch" not in imported
    first, second = ((tmp_path / name / "train-000000.tar").read_bytes() for name in ("first", "second"))
    assert first == second

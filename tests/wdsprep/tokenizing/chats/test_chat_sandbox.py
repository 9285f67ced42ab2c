"""Templates render as in transformers, which later runs do not import."""

import dataclasses
import datetime
import json
import subprocess
import sys

import numpy as np
import pytest

import wdsprep
from tests.wdsprep.support import auto
from tests.wdsprep.tokenizing.chats.support import FAMILIES, assistant, random_chats, tokenizer_folder, user
from wdsprep.tokenizing.chats import renderers
from wdsprep.tokenizing.chats.template import ChatTemplate

NAMED = {"bos_token": "<s>", "eos_token": "</s>"}


@dataclasses.dataclass
class Place:
    name: str


def outcome(render):
    try:
        return render()
    except Exception as error:
        return type(error)


def assert_renders_as_transformers(template, chat, tools=None, prompt=False):
    options = {"chat_template": template, "tools": tools, "add_generation_prompt": prompt, "tokenize": False}
    expected = outcome(lambda: auto(tokenizer_folder()).apply_chat_template(chat, **options))
    assert outcome(lambda: renderers.in_sandbox(template, chat, tools, prompt, NAMED)) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_renders_as_in_transformers(family):
    for number, (chat, tools) in enumerate(random_chats(100)):
        assert_renders_as_transformers(FAMILIES[family], chat, tools, prompt=number % 2 == 0)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | tojson }} {{ messages[0] | tojson(indent=2, sort_keys=true) }} {{ messages }}",
        "{{ messages[0] | tojson(ensure_ascii=true, separators=(',', ':')) }}",
        "{{ bos_token }}{{ eos_token }}{{ pad_token }} {{ documents }} {{ tools }} {{ strftime_now('%Y') }}",
        "  {% for m in messages %}\n  {% if loop.last %}{% break %}{% endif %}\n {{ loop.index0 }}\n{% endfor %}\n",
        "{% set a = 1 %}{% generation %}\n{% set a = 2 %}{{ a }}{% endgeneration %}\n{{ a }}",
        "{{ messages[0].absent }}{{ messages[0].get('role') }}{{ messages[0].items() | list }}",
        "{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{% set n = namespace(self=1) %}{% set n.a = 2 %}{{ n.self + n.a }}",
        "{{ raise_exception('No') }}",
        "{{ messages[0].absent.more }}",
        "{{ messages.pop() }}",
        "{{ messages[0].update(role='x') }}",
        "{{ dict.update(messages[0], role='x') }}",
        "{{ namespace(_hidden=1) }}",
        "{{ messages[0].__class__ }}{{ messages[0].__class__.__name__ }}",
        "{% for m in messages %}{{ loop._iterator.more }}{% endfor %}",
    ],
)
def test_the_environment_prints_and_refuses_what_that_of_transformers_does(template):
    odd = {"day": datetime.date(2020, 1, 2), "count": np.int64(3), "place": Place("Kiel"), "pair": (1, b"x")}
    assert_renders_as_transformers(template, [user("<é> & '", **odd), assistant("A", reasoning="Hm")])


def test_transformers_renders_a_template_on_which_it_differs_from_the_sandbox(tmp_path, monkeypatch):
    monkeypatch.setenv("WDSPREP_CACHE", str(tmp_path))
    # As if a later transformers gave templates one more variable.
    today = renderers.by_transformers
    monkeypatch.setattr(renderers, "by_transformers", lambda *given: today(*given[:4], {"greeting": "Ahoy"}))
    for _ in ("probed", "cached"):
        assert ChatTemplate("{{ greeting }}!", {}).render([user("Q")]) == "Ahoy!"
        assert ChatTemplate("{{ messages[0].content }}", {}).renderer is renderers.in_sandbox


@pytest.mark.slow
def test_a_second_write_of_chats_imports_neither_transformers_nor_torch(tmp_path):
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
    assert "jinja2" in imported
    assert not imported & {"transformers", "torch"}
    first, second = ((tmp_path / name / "train-000000.tar").read_bytes() for name in ("first", "second"))
    assert first == second

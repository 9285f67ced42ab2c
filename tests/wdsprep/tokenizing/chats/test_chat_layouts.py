"""Chats as other tools store them reach the template in the form that it expects, and nothing is lost in silence."""

import json

import pytest

from tests.wdsprep.tokenizing.chats.support import (
    TOOLS,
    assistant,
    calls,
    encode,
    learnt,
    left_out,
    result,
    unmarked,
    user,
)
from wdsprep.sources.render.chat_layouts import BadChatError

CHATML, DEEPSEEK = unmarked("qwen2"), unmarked("deepseek")
CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call><|im_end|>'


def answering(body):
    """A template that prints `body` for an answer."""
    return (
        "{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.role == 'assistant' %}" + body + "{% else %}"
        "{{ m.content }}{% endif %}<|eot|>{% endfor %}{{ '<|turn|>assistant\n' if add_generation_prompt }}"
    )


@pytest.mark.parametrize(
    "answer",
    [
        assistant(None, tool_calls=calls('{"port":"Brest"}')),
        assistant("", tool_calls=json.dumps(calls({"port": "Brest"}))),
        assistant(None, function_call={"name": "tide", "arguments": '{"port": "Brest"}'}, tool_calls=[]),
        {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Brest"}}'},
        assistant([{"type": "tool_call", "value": '{"name": "tide", "arguments": {"port": "Brest"}}'}]),
    ],
    ids=["OpenAI", "calls as text", "function_call", "ShareGPT", "LLaMA-Factory"],
)
def test_every_layout_of_a_call_teaches_the_same(answer):
    assert learnt(CHATML, [user("Tide?"), answer]) == [CALL]


def test_arguments_are_not_taught_as_python_prints_them():
    template = answering("{{ m.content }}{% for c in m.tool_calls %}tide{{ c.function.arguments }}{% endfor %}")
    chat = [user("Tide?"), assistant("", tool_calls=calls({"high": True}))]
    assert learnt(template, chat) == ['tide{"high": true}<|eot|>']


def test_arguments_stay_as_stored_where_the_template_takes_both_forms():
    arguments = "{{ c.function.arguments if c.function.arguments is string else c.function.arguments | tojson }}"
    template = answering("{{ m.content }}{% for c in m.tool_calls %}tide" + arguments + "{% endfor %}")
    assert learnt(template, [user("Tide?"), assistant("", tool_calls=calls('{"a":1}'))]) == ['tide{"a":1}<|eot|>']


@pytest.mark.parametrize("arguments", ['{"port": ', "[1]"])
def test_arguments_that_are_no_json_object_make_a_bad_row(arguments):
    with pytest.raises(BadChatError, match="arguments must be"):
        encode(CHATML, [user("Tide?"), assistant("", tool_calls=calls(arguments))])


@pytest.mark.parametrize(
    "body",
    [
        "{% if m.content is none %}CALLS{% else %}{{ m.content }}{% endif %}",
        "{% if m.content is defined %}{{ m.content }}{% else %}CALLS{% endif %}",
        "{{ '' + m.content }}CALLS",
    ],
    ids=["null", "no key", "empty"],
)
def test_a_call_without_words_gets_the_content_that_its_template_expects(body):
    template = answering(body.replace("CALLS", "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"))
    for content in (None, ""):
        chat = [user("Tide?"), assistant(content, tool_calls=calls({}))]
        assert learnt(template, chat) == ['{"name": "tide", "arguments": {}}<|eot|>']


def test_an_empty_list_of_calls_is_no_call():
    assert learnt(unmarked("llama3"), [user("Hi"), assistant("Hello.", tool_calls=[])]) == ["Hello.<|eot|>"]


def test_a_developers_message_is_a_system_message_to_a_template_that_does_not_know_it():
    chat = [{"role": "developer", "content": "Ahoy. "}, user("Hi"), assistant("Hello.")]
    assert encode(DEEPSEEK, chat).text.startswith("<s>Ahoy. <|user|>")
    assert encode(CHATML, chat).text.startswith("<|im_start|>developer\nAhoy.")


def test_reasoning_moves_to_where_the_template_reads_it():
    inline, apart = assistant("<think>Low.</think> Six."), assistant("Six.", reasoning_content="Low.")
    assert learnt(unmarked("qwen3"), [user("Tide?"), inline]) == ["<think>\nLow.\n</think>\n\nSix.<|im_end|>"]
    reads_content = answering("{{ m.content if loop.last else m.content.split('<think>')[0] or m.content }}")
    assert learnt(reads_content, [user("Tide?"), apart]) == ["<think>\nLow.\n</think>\n\nSix.<|eot|>"]
    in_parts = assistant([{"type": "reasoning", "value": "Low."}, {"text": "Six."}])
    assert learnt(unmarked("qwen3"), [user("Tide?"), in_parts]) == ["<think>\nLow.\n</think>\n\nSix.<|im_end|>"]


@pytest.mark.parametrize(
    ("family", "chat", "expected"),
    [
        ("deepseek", [user("Low?"), assistant("<think>Low</think>Low")], "the last answer's reasoning"),
        ("qwen2", [user("Q"), assistant("A", reasoning_content="Low")], "the last answer's reasoning"),
        ("llama3", [user("Q"), assistant("Wait", tool_calls=calls({})), result('"é"')], "the words beside a tool call"),
    ],
)
def test_a_chat_that_would_be_rendered_in_part_is_a_bad_row_that_names_the_part(family, chat, expected):
    assert left_out(unmarked(family), chat) == expected


def test_the_reasoning_of_an_earlier_answer_may_be_left_out():
    chat = [user("Q"), assistant("A", thinking="High"), user("Q"), assistant("B", thinking="Low")]
    assert learnt(unmarked("qwen3"), chat) == ["A<|im_end|>", "<think>\nLow\n</think>\n\nB<|im_end|>"]


def test_tools_that_the_template_does_not_print_make_a_bad_row():
    template, chat = answering("{{ m.content }}"), [user("Q"), assistant("A")]
    assert left_out(template, chat, TOOLS) == "the tools"
    assert learnt("{{ tools | tojson if tools }}" + template, chat, TOOLS) == ["A<|eot|>"]


def test_a_lost_result_is_noticed_although_the_answer_repeats_it():
    template = answering("{{ m.content }}").replace("in messages", "in messages if m.role != 'tool'")
    chat = [user("Tide?"), assistant("Looking."), result("six"), assistant("six")]
    assert left_out(template, chat) == "a tool's result"
    assert left_out(template, chat, TOOLS) == "a tool's result and the tools"


@pytest.mark.parametrize("flag", [{"loss_weight": 0.0}, {"train": False}, {"training": False}, {"loss": False}])
def test_other_tools_flags_keep_an_answer_from_being_learnt(flag):
    chat = [user("2+2?"), assistant("5", **flag), user("Again."), assistant("4", **dict.fromkeys(flag, True))]
    assert learnt(CHATML, chat) == ["4<|im_end|>"]


@pytest.mark.parametrize(
    ("key", "weight"), [("loss_weight", 0.5), ("weight", 2), ("weight", -1), ("weight", "0.5"), ("train", "1e-1")]
)
def test_a_weight_other_than_0_and_1_makes_a_bad_row(key, weight):
    with pytest.raises(BadChatError, match=f"an answer's {key} is {weight}, and a mask holds only 0 and 1"):
        encode(CHATML, [user("Q"), assistant("A", **{key: weight})])


def test_a_weight_of_zero_may_be_spelled_in_any_way():
    assert learnt(CHATML, [user("Q"), assistant("A", weight="0.00"), user("Q"), assistant("B")]) == ["B<|im_end|>"]


def test_an_answer_that_is_switched_off_in_part_makes_a_bad_row():
    with pytest.raises(BadChatError, match="only some parts"):
        encode(CHATML, [user("Q"), assistant([{"text": "A", "train": False}, {"text": "B"}])])


def test_parts_may_hold_their_text_under_value():
    parts = [{"type": "text", "value": "Hel"}, {"type": "text", "text": "lo."}]
    assert learnt(CHATML, [user(parts), assistant(parts)]) == ["Hello.<|im_end|>"]
    with pytest.raises(BadChatError, match="must be text"):
        encode(CHATML, [user([{"type": "image_url", "value": "a.png"}]), assistant("A")])

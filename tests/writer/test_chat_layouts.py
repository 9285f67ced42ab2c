"""Chats as other tools store them reach the template in the form that it expects, and nothing is lost in silence."""

import json

import pytest

from tests.writer.chat_support import TOOLS, assistant, calls, encode, learnt, result, unmarked, user
from wdsprep.tokenizing.chats.layouts import BadChatError

CHATML, DEEPSEEK = unmarked("qwen2"), unmarked("deepseek")
CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call><|im_end|>'


def answering(body):
    """A template that prints `body` for an answer."""
    return (
        "{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.role == 'assistant' %}" + body + "{% else %}"
        "{{ m.content }}{% endif %}<|eot|>{% endfor %}{{ '<|turn|>assistant\n' if add_generation_prompt }}"
    )


def left_out(template, chat, tools=None):
    warnings = encode(template, chat, tools).warnings
    return [warning.removeprefix("the chat template leaves out ").partition(" in N chats")[0] for warning in warnings]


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
    assert learnt(CHATML, [user("Tide?"), assistant([{"type": "reasoning", "value": "Low."}, {"text": "Six."}])]) == [
        "Six.<|im_end|>"
    ]


@pytest.mark.parametrize(
    ("family", "chat", "expected"),
    [
        ("deepseek", [user("Low?"), assistant("<think>Low</think>Low")], ["the last answer's reasoning"]),
        ("qwen2", [user("Q"), assistant("A", reasoning_content="Low")], ["the last answer's reasoning"]),
        ("qwen3", [user("Q"), assistant("A", thinking="Low"), user("Q"), assistant("A", thinking="Low")], []),
        (
            "llama3",
            [user("Q"), assistant("Wait", tool_calls=calls({})), result('"é"')],
            ["the words beside a tool call"],
        ),
    ],
)
def test_what_a_template_leaves_out_is_named(family, chat, expected):
    assert left_out(unmarked(family), chat) == expected


def test_a_lost_result_is_noticed_although_the_answer_repeats_it():
    template = answering("{{ m.content }}").replace("in messages", "in messages if m.role != 'tool'")
    chat = [user("Tide?"), assistant("Looking."), result("six"), assistant("six")]
    assert left_out(template, chat, TOOLS) == ["a tool's result", "the tools"]


@pytest.mark.parametrize("flag", [{"loss_weight": 0.0}, {"train": False}, {"training": False}, {"loss": False}])
def test_other_tools_flags_keep_an_answer_from_being_learnt(flag):
    chat = [user("2+2?"), assistant("5", **flag), user("Again."), assistant("4", **dict.fromkeys(flag, True))]
    assert learnt(CHATML, chat) == ["4<|im_end|>"]


def test_a_weight_that_no_mask_can_hold_is_not_ignored_in_silence():
    (warning,) = encode(CHATML, [user("Q"), assistant("A", loss_weight=0.5)]).warnings
    assert "a weight other than 0 and 1" in warning
    with pytest.raises(BadChatError, match="only some parts"):
        encode(CHATML, [user("Q"), assistant([{"text": "A", "train": False}, {"text": "B"}])])


def test_parts_may_hold_their_text_under_value():
    parts = [{"type": "text", "value": "Hel"}, {"type": "text", "text": "lo."}]
    assert learnt(CHATML, [user(parts), assistant(parts)]) == ["Hello.<|im_end|>"]
    with pytest.raises(BadChatError, match="must be text"):
        encode(CHATML, [user([{"type": "image_url", "value": "a.png"}]), assistant("A")])

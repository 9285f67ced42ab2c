"""Masks, against generation blocks that were written into each template and that the encoder never sees."""

import json
import random
import re

import pytest

from tests.wdsprep.support import auto
from tests.wdsprep.tokenizing.chats.support import (
    FAMILIES,
    TOOLS,
    assistant,
    bracketed,
    calls,
    encode,
    learnt,
    left_out,
    result,
    tokenizer_folder,
    unmarked,
    user,
)
from wdsprep.sources.render.chat_layouts import BadChatError
from wdsprep.tokenizing.chats.template import ChatTemplate

WITHOUT_TOOLS = ("llama2", "phi", "alpaca")
# Few, so that messages repeat each other. Some look like a template's own text.
WORDS = [
    "Yes",
    "Yes",
    "東京 🙂",
    'say "hi"\n',
    " 12 ",
    "assistant",
    "<b>x</b>",
    "### Response:\n",
    "[/Q]",
    "final",
    "\ufdd1",
]
PORT = {"port": "Brést"}


def fixed_chats():
    system = {"role": "system", "content": "Be brief."}
    thinking = [assistant(f"A{number}", reasoning_content=f"R{number}") for number in range(2)]
    calling = assistant("", tool_calls=calls(PORT), reasoning_content="Look it up")
    yield [user("Hi"), assistant("Hello.")]
    yield [system, user("Say: Yes"), assistant("Yes"), user("Yes"), assistant("Yes"), user("Unanswered")]
    yield [user("Q0"), thinking[0], user("Q1"), thinking[1]]
    yield [user("Q0"), thinking[0], user("<tool_response>6</tool_response>"), thinking[1]]
    yield [user("Tide?"), calling]
    yield [system, user("Tide?"), calling, result(""), calling, result("6"), thinking[0], user("Thanks"), thinking[1]]


def random_chat(rng, with_tools):
    def words():
        return "".join(rng.choices(WORDS, k=rng.randint(1, 3)))

    def reasoning():
        return {"reasoning_content": words()} if rng.random() < 0.5 else {}

    chat = [{"role": "system", "content": words()}] if rng.random() < 0.3 else []
    for _ in range(rng.randint(1, 3)):
        chat.append(user(words()))
        for _ in range(rng.randint(0, 2) if with_tools else 0):
            count = rng.randint(1, 2)
            chat.append(assistant(rng.choice(["", words()]), tool_calls=calls(*[PORT] * count), **reasoning()))
            chat += [result(words()) for _ in range(count)]
        chat.append(assistant(words(), **reasoning()))
    return chat


def has_calls(chat):
    return any("tool_calls" in message for message in chat)


def in_openais_layout(chat):
    text = json.dumps(PORT, ensure_ascii=False)
    return [
        message | {"content": message["content"] or None, "tool_calls": calls(*[text] * len(message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in chat
    ]


def reference(family, chat, tools):
    if family == "deepseek":
        chat = [message | {"content": message["content"] or ""} for message in in_openais_layout(chat)]
    encoded = auto(tokenizer_folder()).apply_chat_template(
        chat, tools=tools, chat_template=FAMILIES[family], return_assistant_tokens_mask=True, with_last_stop=True
    )
    return encoded["input_ids"], encoded["assistant_masks"]


def unrendered(family, chat):
    """The name, the message's number and the key of each part that must be rendered, and that changes no id."""
    last = max(at for at, message in enumerate(chat) if message["role"] == "assistant")
    parts = [("the last answer's reasoning", last, "reasoning_content")]
    parts += [("the words beside a tool call", at, "content") for at in range(len(chat)) if "tool_calls" in chat[at]]
    return [
        (name, at, key)
        for name, at, key in parts
        if chat[at].get(key) and reference(family, without(chat, at, key), None) == reference(family, chat, None)
    ]


def without(chat, at, key):
    return [*chat[:at], chat[at] | {key: ""}, *chat[at + 1 :]]


def renderable(family, template, chat):
    """The chat without what the template would leave out, after checking that with it, it is a bad row."""
    if parts := unrendered(family, chat):
        assert set(left_out(template, chat).split(" and ")) == {name for name, _, _ in parts}
    for _, at, key in parts:
        chat = without(chat, at, key)
    return chat


@pytest.mark.parametrize("family", FAMILIES)
def test_what_follows_the_generation_prompt_is_learnt_through_the_stop_token(family):
    rng, with_tools = random.Random(family), family not in WITHOUT_TOOLS
    chats = [chat for chat in fixed_chats() if with_tools or not has_calls(chat)]
    for whole in chats + [random_chat(rng, with_tools) for _ in range(25)]:
        chat = renderable(family, unmarked(family), whole)
        tools = TOOLS if has_calls(chat) else None
        ids, mask = reference(family, chat, tools)
        for stored in (chat, in_openais_layout(chat)) if tools else [chat]:
            found = encode(unmarked(family), stored, tools)
            assert bracketed(found.ids, found.loss) == bracketed(ids, mask)
            assert found.ids.tolist() == ids


@pytest.mark.parametrize("family", FAMILIES)
def test_a_blank_answer_is_not_learnt_and_spoils_no_later_one(family):
    for blank in (assistant(""), assistant("", reasoning_content="Hm")):
        chat = [user("Q"), blank, user("one\n\ntwo</think>\n\nthree"), assistant("B")]
        *_, last = re.findall("⟦(.*?)⟧", bracketed(*reference(family, chat, None)), re.DOTALL)
        assert learnt(unmarked(family), chat) == [last]


@pytest.mark.parametrize("question", ["Q", "one\n\ntwo"])
def test_an_answer_of_which_the_template_leaves_nothing_ends_at_its_own_stop(question):
    """Qwen 3 takes the reasoning out of the content, and shows it only in the last answer."""
    template = unmarked("qwen3").replace("m.content }}", "m.content.split('</think>')[-1] }}")
    template = template.replace("~ m.reasoning_content ~", "~ m.content.rpartition('</think>')[0][7:] ~")
    chat = [user("Q"), assistant("<think>Hm</think>"), user(question), assistant("B")]
    assert learnt(template, chat) == ["<|im_end|>", "<think>\n\n</think>\n\nB<|im_end|>"]


@pytest.mark.parametrize("family", ["glm", "command_a", "gpt_oss"])
def test_generation_blocks_are_followed(family):
    for whole in fixed_chats():
        chat = renderable(family, FAMILIES[family], whole)
        found = encode(FAMILIES[family], chat)
        assert bracketed(found.ids, found.loss) == bracketed(*reference(family, chat, None))


@pytest.mark.parametrize(
    ("ending", "stop"), [("<|said|>{% endgeneration %}<|eot|>", "<|said|><|eot|>"), ("{% endgeneration %}", "<|user|>")]
)
def test_a_stop_token_outside_a_generation_block_is_learnt(ending, stop):
    template = (
        "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'user' %}{{ m.content }}"
        "{% else %}{% generation %}{{ m.content }}" + ending + "{% endif %}{% endfor %}"
    )
    chat = [user("Q"), assistant("A"), user("Q"), assistant("B")]
    assert learnt(template, chat) == ["A" + stop, "B" + stop]


@pytest.mark.parametrize(
    ("inside", "outside"), [("", "</answer>"), ("", " END"), (" END", " END"), (" END", ""), ("<|said|>", " END")]
)
def test_an_answer_that_ends_like_its_closing_has_the_real_one_learnt_too(inside, outside):
    turns = "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'user' %}{{ m.content }}{% else %}"
    turns += "{% generation %}{{ m.content }}ENDING{% endif %}{{ '\\n' }}{% endfor %}"
    template = turns.replace("ENDING", inside + "{% endgeneration %}" + outside)
    marked_in_full = turns.replace("ENDING", inside + outside + "{% endgeneration %}")
    for answer in ("A", "A</answer>", "A END", "A END END"):
        chat = [user("Q"), assistant(answer)] * 2
        expected = auto(tokenizer_folder()).apply_chat_template(
            chat, chat_template=marked_in_full, return_assistant_tokens_mask=True
        )
        found = encode(template, chat)
        assert bracketed(found.ids, found.loss) == bracketed(expected["input_ids"], expected["assistant_masks"])


def test_no_stop_token_is_added_after_an_answer_that_is_not_learnt():
    chat = encode(unmarked("glm"), [user("Q"), assistant("A"), user("Q"), assistant("B", weight=0)])
    assert bracketed(chat.ids, chat.loss).endswith("A<|user|>⟧\nQ<|assistant|>\n<think></think>\nB")


@pytest.mark.parametrize(
    ("family", "expected"),
    [("qwen3_thinking", "Hi<|im_end|>"), ("command_a", "<|say|>Hi<|said|><|eot|>"), ("alpaca", "Hi</s>")],
)
def test_a_chat_may_start_with_the_assistant(family, expected):
    assert learnt(unmarked(family), [assistant("Hi"), user("Q"), assistant("A")])[0] == expected


def test_an_answer_may_follow_another_where_the_last_has_an_end_mark_of_its_own():
    found = learnt(unmarked("gpt_oss"), [user("Q"), assistant("A"), assistant("B")])
    assert found == ["<|channel|>final<|message|>A<|end|>", "<|channel|>final<|message|>B<|return|>"]


def test_a_header_is_not_learnt_where_the_template_gives_no_prompt_after_an_answer():
    template = unmarked("qwen2").replace("_prompt }}", "_prompt and messages[-1].role != 'assistant' }}")
    assert learnt(template, [user("Q"), assistant("A"), assistant("B")]) == ["A<|im_end|>", "B<|im_end|>"]


def test_the_mask_of_a_truncated_chat_is_the_start_of_the_whole_ones():
    *_, chat = fixed_chats()
    whole = encode(unmarked("gpt_oss"), chat).loss.tolist()
    for length in range(1, len(whole), 3):
        assert encode(unmarked("gpt_oss"), chat, length=length).loss[:length].tolist() == whole[:length]


def test_a_tools_result_inside_an_answers_turn_is_never_learnt():
    template = (
        "{% for m in messages if m.role != 'tool' %}<|turn|>{{ m.role }}\n"
        "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
        "{% if m.tool_calls %}{{ messages | selectattr('role', 'eq', 'tool') | join(attribute='content') }}{% endif %}"
        "{{ m.content }}<|eot|>{% endfor %}{{ '<|turn|>assistant\n' if add_generation_prompt }}"
    )
    with pytest.raises(BadChatError, match="moved or changed message 2"):
        encode(template, [user("Q"), assistant("Wait", tool_calls=calls({})), result("6"), assistant("A")])


def test_the_careful_way_renders_a_plain_chat_twice_however_long_it_is(monkeypatch):
    chat = [user("Q"), assistant("A")] * 20
    encode(unmarked("qwen2"), chat)
    renderings, render = [], ChatTemplate._render
    monkeypatch.setattr(ChatTemplate, "_render", lambda *arguments: renderings.append(1) or render(*arguments))
    assert len(learnt(unmarked("qwen2"), chat)) == 20
    assert len(renderings) == 2

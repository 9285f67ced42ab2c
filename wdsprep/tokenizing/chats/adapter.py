"""Giving calls, reasoning and roles the forms that one template expects. Each form is found by rendering a probe.

A message changes only where the template would refuse it, garble it or leave a part of it out.
"""

import json
from collections.abc import Callable
from typing import Any

from wdsprep.sources.render.chat_layouts import (
    REASONING_KEYS,
    BadChatError,
    Message,
    Tools,
    content_of,
    function_of,
    is_bare,
    parse_json,
    wrapped_calls,
)
from wdsprep.tokenizing.chats.template import END_THINK, THINK, ChatTemplate, Probe

_NO_CONTENT: list[Message] = [{"content": ""}, {}, {"content": None}]  # Of those that work alike, the first is used.
_ENDING_CHARS = 8  # Enough to tell one end mark from another.
_ARGUMENTS_TEXT = json.dumps(Probe.ARGUMENTS)


class MessageAdapter:
    def __init__(self, template: ChatTemplate, tools: Tools) -> None:
        self._template, self._tools = template, tools
        self._no_content = self._find_no_content()
        self._takes_empty_content = bool(self._best_call({"content": ""}))
        self._arguments_type = self._find_arguments_type()

        old_style = {"function_call": {"name": Probe.FUNCTION, "arguments": _ARGUMENTS_TEXT}}
        self._takes_function_call = Probe.FUNCTION in self._try(Probe.QUESTION, Probe.ANSWER | old_style)
        developer = {"role": "developer", "content": Probe.VALUE}
        self._takes_developer = Probe.VALUE in self._try(developer, Probe.QUESTION, Probe.ANSWER)
        self._move_reasoning = self._find_reasoning_move()

    def adapt(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._takes_developer:
            return message | {"role": "system"}
        if is_bare(message) and END_THINK not in message["content"]:
            return message
        if "function_call" in message and not self._takes_function_call:
            calls = message.get("tool_calls") or wrapped_calls(message["function_call"])
            message = _without(message, "function_call") | {"tool_calls": calls}
        if message["role"] == "assistant" and self._move_reasoning:
            message = self._move_reasoning(message)
        if "tool_calls" not in message:
            return message if message["content"] is not None else message | {"content": ""}
        if message["content"] is None or (not message["content"].strip() and not self._takes_empty_content):
            message = _without(message, "content") | self._no_content
        return message | {"tool_calls": [self._adapt_call(call) for call in message["tool_calls"]]}

    def _adapt_call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = function_of(call)
        arguments = function.get("arguments")
        if self._arguments_type is dict and isinstance(arguments, str):
            arguments = parse_json(arguments, "a tool call's arguments") if arguments.strip() else {}
            if not isinstance(arguments, dict):
                raise BadChatError(f"a tool call's arguments must be a JSON object, not {repr(arguments)[:60]}")
        elif self._arguments_type is str and isinstance(arguments, dict | list):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        else:
            return call
        adapted = function | {"arguments": arguments}
        return adapted if function is call else call | {"function": adapted}

    def _find_no_content(self) -> Message:
        """The form with the shortest call, as others print the word None or an empty message. It must end alike."""
        calls = [(self._best_call(content).rstrip(), content) for content in _NO_CONTENT]
        working = [(text, content) for text, content in calls if text]
        if not working:
            return _NO_CONTENT[0]
        ending = working[0][0][-_ENDING_CHARS:]
        return min((each for each in working if each[0].endswith(ending)), key=lambda each: len(each[0]))[1]

    def _find_reasoning_move(self) -> Callable[[Message], Message] | None:
        """Reasoning is stored either under a key of its own, or in the content between <think> and </think>."""
        apart = Probe.ANSWER | {"reasoning_content": Probe.VALUE}
        from_apart = self._try(Probe.QUESTION, apart)
        from_inline = self._try(Probe.QUESTION, _with_reasoning_inline(apart))
        is_doubled = from_inline.partition(Probe.QUESTION["content"])[2].count(END_THINK) > 1
        if Probe.VALUE in from_apart:
            return _with_reasoning_apart if is_doubled or Probe.VALUE not in from_inline else None
        knows_tags = THINK in self._template.source
        return _with_reasoning_inline if knows_tags and Probe.VALUE in from_inline and not is_doubled else None

    def _find_arguments_type(self) -> type | None:
        """None where an object and its JSON text give the same."""
        from_object = self._call(Probe.ARGUMENTS, self._no_content)
        from_text = self._call(_ARGUMENTS_TEXT, self._no_content)
        if from_object.replace(" ", "") == from_text.replace(" ", ""):
            return None
        return dict if from_object else str

    def _best_call(self, content: Message) -> str:
        return self._call(Probe.ARGUMENTS, content) or self._call(_ARGUMENTS_TEXT, content)

    def _call(self, arguments: Any, content: Message) -> str:
        """A rendered call, or "" if its arguments are lost, escaped twice, or written as Python prints a dict."""
        text = self._try(Probe.QUESTION, Probe.call(arguments, content))
        is_garbled = json.dumps(_ARGUMENTS_TEXT) in text or repr(Probe.ARGUMENTS) in text
        return text if Probe.VALUE in text and not is_garbled else ""

    def _try(self, *messages: Message) -> str:
        try:
            return self._template.render(list(messages), self._tools)
        except BadChatError:
            return ""


def _with_reasoning_inline(answer: Message) -> Message:
    thought = next((answer[key] for key in REASONING_KEYS if isinstance(answer.get(key), str)), "").strip()
    if not thought or END_THINK in content_of(answer):
        return answer
    return _without(answer, *REASONING_KEYS) | {"content": f"{THINK}\n{thought}\n{END_THINK}\n\n{content_of(answer)}"}


def _with_reasoning_apart(answer: Message) -> Message:
    thought, end, said = content_of(answer).partition(END_THINK)
    if not end or not thought.lstrip().startswith(THINK) or any(answer.get(key) for key in REASONING_KEYS):
        return answer
    return answer | {"content": said.lstrip(), "reasoning_content": thought.lstrip().removeprefix(THINK).strip()}


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}

"""Chats as people store them, brought to the role and content layout that chat templates take."""

import contextlib
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
WEIGHT_KEYS = ("weight", "loss_weight", "train", "training", "loss")  # OpenAI, LLaMA-Factory, axolotl twice, xtuner.
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response", "function"), "tool"),
    **{role: role for role in ("system", "developer", "ipython")},
}

StoredChat = tuple[Any, Any]  # The messages and the tools, in the layout of their columns.


class BadChatError(Exception):
    """One chat cannot be used. It is a bad row."""


def joined_chat(columns: Sequence[Any], system: str = "") -> Any:
    """One stored chat from a row's `messages` columns, in which only the last column's answers are learnt.

    `system` becomes its first message, or the start of the system message that it has. A column that is no chat is
    returned as it is, for `standard_messages` to refuse.
    """
    columns = [[column] if isinstance(column, dict) else column for column in columns]  # An answer may be one message.
    for column in columns:
        if not _is_chat(column):
            return column
    chat = [*unlearnt(message for column in columns[:-1] for message in column), *columns[-1]]
    if not system.strip():
        return chat
    own = system_text(chat)
    if own is None:
        return [{"role": "system", "content": system}, *chat]
    if system.strip() in own:
        return chat
    return [_standard(chat[0]) | {"content": f"{system}\n\n{own}"}, *chat[1:]]


def unlearnt(messages: Iterable[Message]) -> list[Message]:
    return [message | {"weight": 0} for message in messages]


def system_text(chat: Any) -> str | None:
    """Of the system message that a stored chat starts with, if it does."""
    try:
        first = _standard(chat[0]) if _is_chat(chat) and chat else None
    except BadChatError:
        return None
    return first["content"] if first and first["role"] in ("system", "developer") else None


def standard_messages(chat: Any) -> list[Message]:
    """Each has a role, and a content that is text. Only beside a call can the content be None."""
    if not _is_chat(chat):
        raise BadChatError("a chat must be a list of messages, each with role and content, or from and value")
    return [_standard(message) for message in chat]


def standard_tools(tools: Any) -> Tools:
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadChatError("tools must be a list of JSON schemas")
    return tools or None


def is_bare(message: Message) -> bool:
    """Whether a standard message is only a role and a text, as most are."""
    return len(message) == 2 and type(message.get("content")) is str


def content_of(message: Message) -> str:
    return message.get("content") or ""


def calls_of(message: Message) -> list[Any]:
    return message.get("tool_calls") or ([message["function_call"]] if message.get("function_call") else [])


def function_of(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    """The part with the name, which some layouts wrap and some do not."""
    function = call_or_tool.get("function")
    return function if isinstance(function, dict) else call_or_tool


def function_names(calls_or_tools: Any) -> list[str]:
    functions = [function_of(each) for each in calls_or_tools or []]
    return [function["name"] for function in functions if isinstance(function.get("name"), str)]


def is_learnt(answer: Message) -> bool:
    return not _is_switched_off(answer) and bool(content_of(answer).strip() or calls_of(answer))


def _weights(message_or_part: dict[str, Any]) -> dict[str, float]:
    """By key. Tables hold them as text."""
    weights = {}
    for key in message_or_part.keys() & WEIGHT_KEYS:
        value = message_or_part[key]
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            weights[key] = 0.0 if str(value).lower() == "false" else float(value)
    return {key: weight for key, weight in sorted(weights.items()) if not math.isnan(weight)}


def _require_whole_weight(answer: Message) -> None:
    for key, weight in _weights(answer).items():
        if weight not in (0, 1):
            raise BadChatError(
                f"an answer's {key} is {answer[key]}, and a mask holds only 0 and 1. Set it with a map function"
            )


def parse_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadChatError(f"{what} must be JSON, not {repr(text)[:60]} ({error})") from error


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(message, dict) for message in value)


def _is_switched_off(message_or_part: dict[str, Any]) -> bool:
    return 0 in _weights(message_or_part).values()


def _standard(stored: Message) -> Message:
    if len(stored) == 2:  # Nearly every message is of one of these two layouts, and needs no more work.
        speaker, text = stored.get("role") or stored.get("from"), stored.get("content") or stored.get("value")
        if isinstance(speaker, str) and isinstance(text, str) and speaker in _ROLES and speaker != "function_call":
            return {"role": _ROLES[speaker], "content": text}
    message = {key: value for key, value in stored.items() if value is not None}
    speaker = message.pop("role", None) or message.pop("from", None)
    speaker = speaker.strip().lower() if isinstance(speaker, str) else repr(speaker)
    role = _ROLES.get(speaker)
    if role is None:  # Some templates build a control token from the role.
        raise BadChatError(f"a message's role is {speaker!r}, and must be system, user, assistant or tool")
    content = message.pop("content") if "content" in message else message.pop("value", None)
    if speaker == "function_call":
        message["tool_calls"], content = wrapped_calls(content), None
    for key in ("tool_calls", "function_call"):  # Templates take even an empty one for a call.
        if calls := _listed_calls(message.pop(key, None)):
            message[key] = calls if key == "tool_calls" else calls[0]
    if isinstance(content, list):
        message |= _from_parts(content, role)
        content = message.pop("content")
    if content is None and not calls_of(message):
        raise BadChatError(f"a message of the {role} has no content")
    if not isinstance(content, str | None):
        raise _not_text(content)
    if role == "assistant":
        _require_whole_weight(message)
    return {"role": role, "content": content, **message}


def _from_parts(parts: list[Any], role: str) -> Message:
    """The keys of a message whose content is a list. A part holds its value under `text`, `value` or its type."""
    texts, thoughts, calls = [], [], []
    for part in parts:
        if not isinstance(part, dict):
            raise _not_text(parts)
        kind = str(part.get("type", "text"))
        value = part.get("value", part.get(kind))
        if isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif kind == "text" and isinstance(value, str):
            texts.append(value)
        elif kind in REASONING_KEYS and isinstance(value, str):
            thoughts.append(value)
        elif kind == "tool_call" and value:
            calls += wrapped_calls(value)
        else:
            raise _not_text(parts)
    keys: Message = {"content": "".join(texts)}
    if thoughts:
        keys["reasoning_content"] = "".join(thoughts)
    if calls:
        keys["tool_calls"] = calls
    for part in parts if role == "assistant" else []:
        _require_whole_weight(part)
    if role == "assistant" and any(map(_is_switched_off, parts)):
        if not all(map(_is_switched_off, parts)):
            raise BadChatError("only some parts of an answer are to be learnt, and an answer is learnt whole or not")
        keys["weight"] = 0
    return keys


def wrapped_calls(functions: Any) -> list[dict[str, Any]]:
    """`tool_calls` for one {"name": ..., "arguments": ...} or a list of them, which may be JSON text."""
    return [{"type": "function", "function": function} for function in _listed_calls(functions)]


def _listed_calls(stored: Any) -> list[dict[str, Any]]:
    if isinstance(stored, str):
        stored = parse_json(stored, "a tool call") if stored.strip() else None
    calls = stored if isinstance(stored, list) else [stored] if stored else []
    if not all(isinstance(call, dict) for call in calls):
        raise BadChatError(f"a tool call must be an object with a name and arguments, not {repr(stored)[:60]}")
    return calls


def _not_text(content: Any) -> BadChatError:
    return BadChatError(f"a message's content must be text, and is {repr(content)[:60]}")

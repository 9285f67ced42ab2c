"""Chats as people store them, brought to the role and content layout that chat templates take."""

import json
from typing import Any

Message = dict[str, Any]
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response", "function"), "tool"),
    **{role: role for role in ("system", "developer", "ipython")},
}


class BadChatError(Exception):
    """One chat cannot be used. It is a bad row."""


def standard_messages(chat: Any) -> list[Message]:
    if not isinstance(chat, list) or not all(isinstance(message, dict) for message in chat):
        raise BadChatError("a chat must be a list of messages, each with role and content, or from and value")
    return [_standard(message) for message in chat]


def standard_tools(tools: Any) -> list[dict[str, Any]] | None:
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadChatError("tools must be a list of JSON schemas")
    return tools or None


def is_learnt(message: Message) -> bool:
    """Of an assistant's message. A weight of 0 is how OpenAI's layout says no."""
    return message.get("weight") != 0 and bool(message["content"].strip() or message.get("tool_calls"))


def function_names(calls_or_tools: Any) -> list[str]:
    entries = [each for each in calls_or_tools or [] if isinstance(each, dict)]
    functions = [entry["function"] if isinstance(entry.get("function"), dict) else entry for entry in entries]
    return [function["name"] for function in functions if isinstance(function.get("name"), str)]


def _standard(stored: Message) -> Message:
    message = {key: value for key, value in stored.items() if value is not None}
    speaker = message.pop("role", None) or message.pop("from", None)
    speaker = speaker.strip().lower() if isinstance(speaker, str) else repr(speaker)
    role = _ROLES.get(speaker)
    if role is None:  # Some templates build a control token from the role.
        raise BadChatError(f"a message's role is {speaker!r}, and must be system, user, assistant or tool")
    content = message.pop("content") if "content" in message else message.pop("value", None)
    if speaker == "function_call":
        message["tool_calls"], content = _sharegpt_calls(content), None
    if content is None and not message.get("tool_calls"):
        raise BadChatError(f"a message of the {role} has no content")
    return {"role": role, "content": _text(content), **message}


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts: list[Any] = content if isinstance(content, list) else [None]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise BadChatError(f"a message's content must be text, and is {repr(content)[:60]}")
    return "".join(part["text"] for part in parts)


def _sharegpt_calls(content: Any) -> list[dict[str, Any]]:
    try:
        calls = json.loads(content) if isinstance(content, str) else content
    except ValueError as error:
        raise BadChatError(f"a function_call is not JSON ({error})") from error
    return [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]

"""Small chats that a template is tried on, to learn its ways."""

from typing import Any

from wdsprep.sources.render.chat_layouts import REASONING_KEYS, Message, Tools

PLAIN = [{"role": ("user", "assistant")[at % 2], "content": f"Probe{at}x"} for at in range(4)]
QUESTION, ANSWER = PLAIN[:2]
FUNCTION, VALUE = "probe_function", "ProbeValue"
ARGUMENTS = {"probe_key": VALUE}
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
TOOLS = [{"type": "function", "function": {"name": "probe", "description": "A tool.", "parameters": _PARAMETERS}}]
_CALL_ID = "probe1234"  # Mistral's templates insist on nine letters and digits.
RESULT = {"role": "tool", "content": "ProbeResult", "name": "probe", "tool_call_id": _CALL_ID}


def calling(arguments: Any, content: Message) -> Message:
    """An answer that calls a tool. `content` has that key, or is empty."""
    call = {"id": _CALL_ID, "type": "function", "function": {"name": FUNCTION, "arguments": arguments}}
    return {"role": "assistant", **content, "tool_calls": [call]}


# Chats and their tools, which between them reach most branches of most templates.
VARIED: list[tuple[list[Message], Tools]] = [
    (PLAIN, None),
    ([{"role": "system", "content": ' <b> & "é"\n'}, *PLAIN[:3]], None),
    *(([QUESTION, ANSWER | {key: VALUE}], None) for key in REASONING_KEYS),
    ([QUESTION, calling({"probe_key": "<é>", "a": [1.5, None]}, {"content": ""}), RESULT, ANSWER], TOOLS),
    ([QUESTION, calling('{"probe_key": "é"}', {"content": None}), RESULT], TOOLS),
]

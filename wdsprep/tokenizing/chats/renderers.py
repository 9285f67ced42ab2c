"""Who renders a template: our sandbox, once it has matched the installed transformers on probe chats.

A new transformers may render otherwise, so the verdict is cached by the template and the libraries' versions. It is
reached on the first run with a tokenizer, when transformers is loaded anyway.
"""

import contextlib
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from train_io.format.checksums import json_checksum
from wdsprep import __version__
from wdsprep.cache import cache_folder
from wdsprep.errors import WdsprepError
from wdsprep.sources.render.chat_layouts import Message, Tools
from wdsprep.storage.folder import Folder
from wdsprep.tokenizing.chats import probes, sandbox

# From a template's source, the messages, the tools, whether to add the generation prompt, and the named tokens.
Renderer = Callable[[str, list[Message], Tools, bool, Mapping[str, Any]], str]
_SAME, _DIFFERENT = b"same", b"different"


def in_sandbox(source: str, messages: list[Message], tools: Tools, prompt: bool, named: Mapping[str, Any]) -> str:
    return sandbox.render(sandbox.compiled(source), messages, tools, prompt, named)


def by_transformers(source: str, messages: list[Message], tools: Tools, prompt: bool, named: Mapping[str, Any]) -> str:
    # apply_chat_template calls this too, but first removes a content of None, which some templates look for.
    from transformers.utils.chat_template_utils import render_jinja_template

    texts, _ = render_jinja_template(
        [messages], tools=tools, chat_template=source, add_generation_prompt=prompt, **named
    )
    return texts[0]


def renderer_for(source: str, named_tokens: Mapping[str, Any]) -> Renderer:
    cache = Folder(cache_folder() / "chat_templates")
    name = json_checksum([source, dict(named_tokens), __version__, version("transformers"), version("jinja2")])
    try:
        verdict = Path(cache.url_of(name)).read_bytes()
    except OSError:
        verdict = b""
    if verdict not in (_SAME, _DIFFERENT):
        ours, theirs = (_probed(renderer, source, named_tokens) for renderer in (in_sandbox, by_transformers))
        verdict = _SAME if ours == theirs else _DIFFERENT
        with contextlib.suppress(WdsprepError):  # A read-only home only costs time.
            cache.write(name, verdict)
    return in_sandbox if verdict == _SAME else by_transformers


def _probed(renderer: Renderer, source: str, named_tokens: Mapping[str, Any]) -> list[str | None]:
    """The text of each probe, or None where it is refused."""
    texts: list[str | None] = []
    for messages, tools in probes.VARIED:
        for prompt in (False, True):
            try:
                texts.append(renderer(source, messages, tools, prompt, named_tokens))
            except Exception:
                texts.append(None)
    return texts

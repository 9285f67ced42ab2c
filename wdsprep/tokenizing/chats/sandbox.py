"""Rendering a chat template as transformers does, without the seconds that it takes to import it and torch.

A template is code from the Hub, so it runs in Jinja's sandbox and sees nothing but JSON values.
"""

import dataclasses
import functools
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from wdsprep.sources.render.chat_layouts import REASONING_KEYS, Message, Tools, is_bare

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset({"first", "last", "index", "index0"})
_SCALARS = frozenset({str, int, float, bool, type(None)})


class Sandbox(ImmutableSandboxedEnvironment):
    """It has the options, tags, filters and functions of transformers' environment."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self.filters["tojson"] = _to_json
        self.globals.update(
            raise_exception=_raise, strftime_now=_strftime_now, dict=_DictMaker(), namespace=_PublicNamespace
        )
        self._is_safe: dict[tuple[type, str], bool] = {}

    def compiled(self, source: str) -> jinja2.Template:
        template = self.from_string(source)
        template.globals = dict(template.globals)  # Each rendering copies them, which is slow from a ChainMap.
        return template

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja's results, sooner for the usual `message.role` and `loop.last`."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja's verdict is slow, and depends on the type and the name alone."""
        key = type(obj), attr
        if key not in self._is_safe:
            self._is_safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._is_safe[key]


def render(
    template: jinja2.Template, messages: list[Message], tools: Tools, prompt: bool, named_tokens: Mapping[str, Any]
) -> str:
    seen = [each if is_bare(each) else _with_reasoning_aliases(_as_json_values(each)) for each in messages]
    return template.render(
        named_tokens, messages=seen, tools=_as_json_values(tools), documents=None, add_generation_prompt=prompt
    )


@functools.lru_cache(maxsize=16)
def compiled(source: str) -> jinja2.Template:
    return Sandbox().compiled(source)


def _as_json_values(value: Any) -> Any:
    """A copy in which any other object, such as a table's date, is only its type's name: "<date>"."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        return {_as_json_values(key): _as_json_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = map(_as_json_values, value)
        return list(items) if isinstance(value, list) else tuple(items)
    return _from_object(value)


def _from_object(value: Any) -> Any:
    """What a map function may leave in a chat: subclasses of scalars, NumPy's scalars, and records."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, np.generic):
        return _as_json_values(value.item())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _as_json_values({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    if callable(getattr(value, "model_dump", None)):
        return _as_json_values(value.model_dump())
    return f"<{type(value).__name__}>"


def _with_reasoning_aliases(message: Message) -> Message:
    """Templates read `reasoning_content` or `thinking`, whichever key the message has."""
    for key in REASONING_KEYS:
        if message.get(key) is not None:
            return {"thinking": message[key]} | message | {"reasoning_content": message[key]}
    return message


class _GenerationTag(Extension):
    """{% generation %} prints its body. It is a call block, as in transformers, so that variables have that scope."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_print"), [], [], body, lineno=line)

    def _print(self, caller: Any) -> str:
        return caller()


class _DictMaker:
    """`dict(...)` and `dict.fromkeys`. The class itself would offer `dict.update`, which changes a message."""

    def __call__(self, *items: Any, **named: Any) -> dict[Any, Any]:
        return dict(*items, **named)

    def fromkeys(self, *arguments: Any) -> dict[Any, Any]:
        return dict.fromkeys(*arguments)


class _PublicNamespace(Namespace):
    """It refuses names that start with an underscore, through which a template could reach Python's internals."""

    def __init__(self, /, *items: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*items, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(name, str) and name.startswith("_"):
            raise SecurityError(f"a namespace may not have the attribute {name!r}, which starts with an underscore")
        super().__setitem__(name, value)


def _to_json(
    x: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes HTML and sorts keys."""
    return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)

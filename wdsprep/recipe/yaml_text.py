"""YAML to plain values, with the line of each key.

Scalars stay as typed, and the schema converts them. YAML's own guesses would make `no` false, `007` seven and a
revision such as `1234e56` a float.
"""

import re
from typing import Any

import yaml

from wdsprep.errors import RecipeError

KeyPath = tuple[str | int, ...]
MAX_DEPTH = 32
MAX_VALUES = 100_000  # Aliases can make a small file stand for billions.
_FREE_FORM = ("args", "storage_options")  # No schema says what their values are.
_TEMPLATE_KEYS = ("text", "pair", "prompt", "target", "image")
_NO_TEMPLATES = ("classes", "messages")  # Within a kept field.


def is_template(path: KeyPath) -> bool:
    """Whether the key holds text that may have braces."""
    if path[:1] == ("keep",):
        return len(path) > 1 and not any(key in _NO_TEMPLATES for key in path[2:])
    return len(path) == 3 and path[0] in ("sources", "embed") and path[2] in _TEMPLATE_KEYS


def is_free_form(path: KeyPath) -> bool:
    return any(key in _FREE_FORM for key in path[1 if path[:1] in (("output",), ("base",)) else 2 :])


def _typed(text: str) -> Any:
    if re.fullmatch(r"[-+]?(0|[1-9]\d{0,30}(_\d{3})*)", text):
        return int(text)
    if re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d{1,3})?", text):
        return float(text)
    return {"true": True, "false": False}.get(text.lower(), text)


class YamlText:
    def __init__(self, text: str, place: str) -> None:
        self.text, self.place = text, place
        self.lines: dict[KeyPath, int] = {}
        self._values = 0

    def parse(self, path: KeyPath = ()) -> Any:
        """`path` is where in a recipe the text belongs."""
        try:
            node = yaml.compose(self.text, yaml.SafeLoader)
            return None if node is None else self._value(node, path)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            line = mark.line if mark else 0
            raise self._error(line, f"this is not valid YAML ({error.problem}). {self._advice(line)}") from error
        except yaml.reader.ReaderError as error:
            line = self.text.count("\n", 0, error.position)
            raise self._error(line, "YAML does not allow control characters. Remove it.") from error
        except RecursionError as error:
            raise self._error(0, f"values nest deeper than {MAX_DEPTH} levels.") from error

    def _line(self, line: int) -> str:
        return "".join(self.text.splitlines()[line : line + 1])

    def _advice(self, line: int) -> str:
        if "\t" in self._line(line):
            return "Indent with spaces, not tabs."
        if "\u00a0" in self.text:
            return "The recipe has no-break spaces, as text from web pages does. Replace them with plain ones."
        if self._line(line).startswith("```"):
            return "Remove the Markdown fences."
        if "\\" in self._line(line):
            return "Put a value with backslashes in 'single quotes'."
        return 'Check the indentation, and quote values with braces, colons, or a leading * or %: text: "{a}: {b}".'

    def _error(self, line: int, problem: str) -> RecipeError:
        return RecipeError(f"{self.place}:{line + 1}: {problem}\n    {self._shown(line)}".rstrip())

    def _shown(self, line: int) -> str:
        text = self._line(line).strip()[:120]
        return "" if re.search("key|secret|token(?!i|s)|password|storage_options", text, re.IGNORECASE) else text

    def _value(self, node: yaml.Node, path: KeyPath) -> Any:
        line = node.start_mark.line
        self._values += 1
        if len(path) > MAX_DEPTH or self._values > MAX_VALUES:
            raise self._error(line, f"a recipe may nest {MAX_DEPTH} levels deep and hold {MAX_VALUES:,} values.")
        if not re.fullmatch(r"tag:yaml.org,2002:\w+", node.tag):
            raise self._error(line, f"the tag {node.tag} is not supported. Remove it, or quote the value.")
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*path, at)) for at, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            if self._is_unquoted_template(node, path):
                return self._text_of(node)
            return self._mapping(node, path)
        if node.tag.endswith(":null"):
            return None
        quoted = isinstance(node, yaml.ScalarNode) and node.style is not None
        if quoted or not is_free_form(path):
            return node.value
        if node.value.lower() in ("yes", "no", "on", "off"):
            raise self._error(
                line, f'{node.value} could be a word or a truth value. Write true, false or "{node.value}".'
            )
        return _typed(node.value)

    def _text_of(self, node: yaml.Node) -> str:
        return self.text[node.start_mark.index : node.end_mark.index]

    def _is_unquoted_template(self, node: yaml.MappingNode, path: KeyPath) -> bool:
        """{text} is one. A kept field's keys, as in {text: "{title}"} and {messages: rejected}, are not."""
        holds_keys = any(self._text_of(value) for _, value in node.value)
        return bool(node.flow_style) and is_template(path) and not (path[:1] == ("keep",) and holds_keys)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(line, f"a key must be a name. {self._advice(line)}")
            if key.tag.endswith(":merge"):
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(keys := self._value(base, path), dict):
                        raise self._error(line, "<< takes the keys of another mapping.")
                    merged = keys | merged
                continue
            if key.value in own:
                first = self.lines[(*path, key.value)]
                raise self._error(line, f"the key {key.value} is also on line {first}. Remove or rename one.")
            self.lines[(*path, key.value)] = line + 1
            own[key.value] = self._value(value, (*path, key.value))
        return merged | own

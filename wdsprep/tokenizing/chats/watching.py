"""Seeing all that a template asks of a message's words, while it renders a chat that has *slots* in their place.

A slot stands for any words that start and end with no space. Printing, joining and trimming treat all such words
alike. So does looking for a string, such as `'</think>' in content`, if the words do not hold it: that string is noted
as a *needle*. Anything else, such as taking their length, might give another result for other words, and is noted too.
"""

import functools
import operator
import re
from collections.abc import Callable, Iterator, Mapping, MappingView
from typing import Any

from jinja2 import nodes
from jinja2.runtime import Context, Macro
from jinja2.visitor import NodeTransformer

from wdsprep.sources.render.chat_layouts import Message, Tools
from wdsprep.tokenizing.chats import sandbox

_EDGE, _ESCAPED_EDGE = "\ufdd3", r"\ufdd3"  # A noncharacter, and how `repr` and JSON write it.
_FIRST_NUMBER = 0xF0000  # A slot's number is a private character, since a template may look for digits.
SLOT = re.compile(f"{_EDGE}(.){_EDGE}")
# Part of one message's content: a slot, perhaps a pin, and the spaces and closing tag that stay outside the slot.
_CONTENT = re.compile(rf"\s*{SLOT.pattern}(\ufdd1\d+\ufdd1)?\s*(</\w+>\s*)?")

_STRIPS = {"strip", "lstrip", "rstrip"}
_SEARCHES = {"startswith", "endswith", "removeprefix", "removesuffix", "find", "rfind", "count"}
_CUTS = {"split", "rsplit", "partition", "rpartition", "replace"}
_FILTERS_OF_ANYTHING = {"default", "d", "string"}
# These move a list's items about. What they ask of an item goes through another filter or test, which is watched.
_FILTERS_OF_LISTS = {"length", "count", "list", "first", "last", "reverse", "items", "join"}
_FILTERS_OF_LISTS |= {"map", "select", "reject", "selectattr", "rejectattr"}
_TESTS_OF_TYPE = {"defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "callable"}
_TESTS_OF_TYPE |= {"boolean", "true", "false", "number", "integer", "float"}
_EQUALITIES = {"eq", "ne", "equalto", "==", "!="}
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "in": lambda item, container: item in container,
    "notin": lambda item, container: item not in container,
}


def slot(number: int) -> str:
    return f"{_EDGE}{chr(_FIRST_NUMBER + number)}{_EDGE}"


def slot_number(character: str) -> int:
    """From the group of `SLOT`."""
    return ord(character) - _FIRST_NUMBER


class Watcher(sandbox.Sandbox):
    """A renderer. Since `forget`, it has seen nothing that depends on the words in the slots, if all of these hold:

    - `saw_more` is false;
    - no message holds one of `needles`;
    - no two slots have the same words, as templates compare messages.
    """

    intercepted_binops = frozenset({"%"})

    def __init__(self) -> None:
        super().__init__()
        self.filters = {name: self._watched(each, self._see_filter, name) for name, each in self.filters.items()}
        self.tests = {name: self._watched(each, self._see_test, name) for name, each in self.tests.items()}
        self.filters.update(_compared=self._compared, _taken_apart=self._taken_apart, _used=self._used, _length=len)
        self._template_of = functools.cache(self._watched_template)
        self.forget()

    def forget(self) -> None:
        self.needles: set[str] = set()
        self.saw_more = False
        self.renderings: list[str] = []

    def render(self, source: str, messages: list[Message], tools: Tools, prompt: bool, named: Mapping[str, Any]) -> str:
        self.renderings.append(sandbox.render(self._template_of(source), messages, tools, prompt, named))
        return self.renderings[-1]

    def _watched_template(self, source: str) -> Any:
        tree = _ThroughFilters().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    def getitem(self, obj: Any, argument: Any) -> Any:
        # A text has no keys, whatever its words.
        return super().getitem(obj if isinstance(argument, str) else self._taken_apart(obj), self._used(argument))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return super().call_binop(context, operator, self._used(left), self._used(right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        owner = getattr(function, "__self__", None)
        own_named = {name: value for name, value in named.items() if name not in ("_loop_vars", "_block_vars")}
        only_holds = isinstance(function, Macro) or function in (self.globals["namespace"], self.globals["dict"])
        if isinstance(owner, str) and _has_slot(owner):
            self._see_method(owner, function.__name__, arguments, own_named)
        elif isinstance(owner, dict) and function.__name__ == "get":
            self._used(arguments[:1])
        elif isinstance(owner, list | tuple):  # Their `index` and `count` compare.
            self._used([owner, arguments])
        elif not only_holds:
            # `str.format` comes wrapped in a function.
            self._used([arguments, own_named, getattr(getattr(function, "__wrapped__", None), "__self__", None)])
        return super().call(context, function, *arguments, **named)

    def _watched(self, function: Any, see: Callable[..., None], name: str) -> Any:
        skipped = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja puts its context before the value.

        @functools.wraps(function)
        def watched(*arguments: Any, **named: Any) -> Any:
            value, *others = arguments[skipped:]
            see(name, value, others, named)
            return function(*arguments, **named)

        return watched

    def _see_filter(self, name: str, value: Any, arguments: list[Any], named: dict[str, Any]) -> None:
        if name in _FILTERS_OF_ANYTHING or (name in _FILTERS_OF_LISTS and not isinstance(value, str)):
            return
        if name in ("trim", "replace") and isinstance(value, str) and _has_slot(value):
            self._see_method(value, "strip" if name == "trim" else name, tuple(arguments), named)
        else:
            self._used([value, arguments, named])

    def _see_test(self, name: str, value: Any, arguments: list[Any], named: dict[str, Any]) -> None:
        if name in _EQUALITIES and len(arguments) == 1:
            self._see_equality(value, arguments[0])
        elif name not in _TESTS_OF_TYPE:
            self._used([value, arguments, named])

    def _see_method(self, text: str, name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        first = arguments[0] if arguments else None
        if named or _has_slot(arguments):
            self.saw_more = True
        elif name in _STRIPS:
            self.saw_more |= bool(first and str(first).strip())
        elif name in _CUTS or (name in _SEARCHES and len(arguments) == 1):
            for needle in first if isinstance(first, tuple) else [first]:
                self._see_search(needle, text)
        else:
            self.saw_more = True

    def _see_search(self, needle: Any, text: str) -> None:
        # In a longer text, a needle might lie partly in the words and partly beside them.
        if isinstance(needle, str) and not _has_slot(needle) and _CONTENT.fullmatch(text):
            self.needles.add(needle)
        else:
            self.saw_more = True

    def _see_equality(self, left: Any, right: Any) -> None:
        if isinstance(left, str) and isinstance(right, str):
            for text, other in ((left, right), (right, left)):
                if _has_slot(text) and other.strip():
                    self._see_search(other, text)
        elif isinstance(left, dict) and isinstance(right, dict):
            self.saw_more |= _has_slot(left) != _has_slot(right) and left.keys() == right.keys()
        elif type(left) is type(right):
            self.saw_more |= bool(left and right) and _has_slot([left, right])

    def _compared(self, left: Any, operation: str, right: Any) -> Any:
        if operation in _EQUALITIES:
            self._see_equality(left, right)
        elif isinstance(right, str):
            if _has_slot([left, right]):
                self._see_search(left, right)
        elif isinstance(right, list | tuple | dict):
            for item in right:
                self._see_equality(left, item)
        else:
            self._used([left, right])
        return _COMPARISONS[operation](left, right)

    def _taken_apart(self, value: Any) -> Any:
        """By a loop, an index or a slice, which is harmless in a list."""
        return self._used(value) if isinstance(value, str) else value

    def _used(self, value: Any) -> Any:
        """In a way that is not known to treat all words alike."""
        self.saw_more |= _has_slot(value)
        return value


def _has_slot(value: Any) -> bool:
    if isinstance(value, str):
        return _EDGE in value or _ESCAPED_EDGE in value
    if isinstance(value, dict):
        return _has_slot(value.items())
    if isinstance(value, list | tuple | MappingView):
        return any(map(_has_slot, value))  # type: ignore[arg-type]
    return isinstance(value, Iterator)  # Looking would use it up.


class _ThroughFilters(NodeTransformer):
    """Jinja compiles comparisons, loops and slices to Python's own, so their operands are led through our filters."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        first, *chained = node.ops
        asks_if_empty = not chained and first.op in ("gt", "eq", "ne") and first.expr == nodes.Const(0)
        if asks_if_empty and isinstance(node.expr, nodes.Filter) and node.expr.name == "length":
            node.expr.name = "_length"
        self.generic_visit(node)
        if not chained and first.op in _COMPARISONS:
            return _filtered(node.expr, "_compared", nodes.Const(first.op), first.expr)
        node.expr = _filtered(node.expr, "_used")
        for operand in node.ops:
            operand.expr = _filtered(operand.expr, "_used")
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _filtered(node.iter, "_taken_apart")
        return node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node.arg, nodes.Slice):
            node.node = _filtered(node.node, "_taken_apart")
        return node

    def visit_Pair(self, node: nodes.Pair) -> nodes.Node:
        self.generic_visit(node)
        node.key = _filtered(node.key, "_used")
        return node


def _filtered(value: nodes.Node, name: str, *arguments: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, name, list(arguments), [], None, None, lineno=value.lineno)

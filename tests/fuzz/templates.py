"""Fuzz the template parser, and the look-up of its paths: python -m tests.fuzz.templates -max_total_time=600"""

import sys

import atheris

import wdsprep.sources

with atheris.instrument_imports(include=["wdsprep"]):
    for name in ("render.templates", "column_paths"):  # Instrumented alone, as the rest only slows each run.
        del sys.modules[f"{wdsprep.sources.__name__}.{name}"]
    from wdsprep.sources.column_paths import MISSING, look_up
    from wdsprep.sources.render.templates import parse_template

from wdsprep.errors import RecipeError
from wdsprep.sources.rows import BadRow

ROW = {"a": {"b": ["x", {"c": "y"}], "B": "z"}, "a.b": "w", " Text": "t", "TEXT": "u", "0": None}
VALUES = [MISSING, None, *"xyzwtu", ROW["a"], ROW["a"]["b"], {"c": "y"}]


def escaped(literal):
    return literal.replace("{", "{{").replace("}", "}}")


def check(data):
    text = data.decode(errors="surrogateescape")
    try:
        template = parse_template(text, "text")
    except RecipeError:
        return
    pieces = zip(template.literals, [f"{{{path}}}" for path in template.paths] + [""], strict=True)
    assert "".join(escaped(literal) + path for literal, path in pieces) == text
    for path in template.paths:
        try:
            value = look_up(ROW, path)
        except BadRow:
            continue
        assert value in VALUES  # Only the row's own data is within reach.


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()

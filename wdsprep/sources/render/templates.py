"""Text templates such as "{word}: {definition}". They only look up columns: no attributes, calls or format specs."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from wdsprep.errors import RecipeError
from wdsprep.matching.word_runs import RUN_WORDS, word_count
from wdsprep.recipe.schema import Recipe
from wdsprep.recipe.source import SYSTEM_COLUMNS
from wdsprep.sources.rows import excerpt

_PIECE = re.compile(r"(?P<escape>\{\{|\}\})|\{(?P<path>[^{}]*)\}|(?P<stray>[{}])|[^{}]+")
_MAX_PATH_CHARS = 500
# A row needs a value for a "text". A "prompt" may be empty, and a "kept text" also leave out any column.
Role = Literal["text", "prompt", "kept text", "blob"]


@dataclass(frozen=True)
class Template:
    setting: str  # Its place in the recipe, as in "sources.web.text".
    literals: tuple[str, ...]  # The text before, between and after the paths.
    paths: tuple[str, ...]  # The column path in each pair of braces.
    optional: frozenset[str] = frozenset()  # Those that were only written with a ?, and so may be blank.
    text: str = ""  # As it is written.
    role: Role = "text"
    is_cleaned: bool = True
    is_tokenized: bool = False  # Into the main sequence or a kept one.


def parse_template(text: str, setting: str, true_names: Collection[str] = ()) -> Template:
    """A ? at the end of a path allows a blank, unless it is among the `true_names`, which columns really have."""

    def refuse(problem: str) -> RecipeError:
        return RecipeError(f"{setting} is {excerpt(text)}, which has {problem}")

    if re.search("[\ud800-\udfff]", text):
        raise refuse("half of a surrogate pair. Write the character itself")
    literals: list[list[str]] = [[]]
    paths = []
    for piece in _PIECE.finditer(text):
        if brace := piece["stray"]:
            raise refuse(
                f"an unmatched {brace} at character {piece.start() + 1}. Write {brace * 2} for the brace itself"
            )
        if (path := piece["path"]) is None:
            literals[-1].append(piece[0][0] if piece["escape"] else piece[0])
        elif not path.strip():
            raise refuse("empty braces. Name a column in them, as in {text}")
        elif len(path) > _MAX_PATH_CHARS:
            raise refuse(f"a name of over {_MAX_PATH_CHARS} characters. Write {{{{ and }}}} for the braces themselves")
        else:
            paths.append(path)
            literals.append([])
    marked = {path for path in paths if _has_mark(path) and path not in true_names}
    bare = {path: path.rstrip()[:-1] if path in marked else path for path in paths}
    optional = frozenset(bare[path] for path in marked).difference(set(paths) - marked)
    return Template(setting, tuple(map("".join, literals)), tuple(bare[path] for path in paths), optional, text)


def _has_mark(path: str) -> bool:
    return path.rstrip().endswith("?") and path.strip() != "?"


def marked_paths(recipe: Recipe, name: str) -> list[str]:
    """The paths that a source's templates write with a ?, as written."""
    texts = recipe.templates_of(recipe.sources[name]).values()
    paths = [piece["path"] for text in texts for piece in _PIECE.finditer(text) if piece["path"]]
    return list(filter(_has_mark, paths))


def parse_templates(recipe: Recipe, name: str, true_names: Collection[str] = ()) -> dict[str, Template]:
    """The templates that a source fills, by the keys of `Recipe.templates_of`."""
    templates = {}
    for key, text in recipe.templates_of(recipe.sources[name]).items():
        setting = key if "." in key else f"sources.{name}.{key}"
        role = _role_of(recipe, key)
        if key.startswith("embed."):
            setting += ".image" if role == "blob" else ".text"
        kept = recipe.keep[key.split(".")[1]] if key.startswith("keep.") else None
        templates[key] = replace(
            parse_template(text, setting, true_names),
            role=role,
            is_cleaned=kept is None or kept.is_cleaned,
            is_tokenized=kept.holds_tokens if kept else "." not in key,
        )
        if not templates[key].paths and role != "prompt":
            column = text.strip() if text.strip().isidentifier() else "text"
            raise RecipeError(
                f"{setting} is {excerpt(text)}, which names no column, so every row would be the same. "
                f'Put a column in braces, as in "{{{column}}}"'
            )
    return templates


def values_key(key: str) -> str:
    """That of the template's values alone."""
    return f"{key}:values"


def sentences_key(key: str) -> str:
    """That of its values with the short fixed texts that join them to sentences."""
    return f"{key}:sentences"


def own_templates(templates: Mapping[str, Template]) -> dict[str, Template]:
    """Those two forms of each tokenized template, where they differ from it. Neither has a system prompt's column."""
    forms = {}
    for key, template in templates.items():
        if template.is_tokenized:
            spaces = ["", *[" "] * (len(template.paths) - 1), ""][: len(template.literals)]
            # A longer text would fill most of a run of words, and so match in every document.
            short_texts = [" " if 2 * word_count(literal) > RUN_WORDS else literal for literal in template.literals]
            for form_key, literals in ((values_key(key), spaces), (sentences_key(key), short_texts)):
                if (form := _without_system_prompt(replace(template, literals=tuple(literals)))) != template:
                    forms[form_key] = replace(form, is_tokenized=False)
    return forms


def is_system_prompt(path: str) -> bool:
    return path.strip().lower() in SYSTEM_COLUMNS


def _without_system_prompt(template: Template) -> Template:
    literals, paths = [template.literals[0]], []
    for path, following in zip(template.paths, template.literals[1:], strict=True):
        if is_system_prompt(path):
            literals[-1] += following
        else:
            paths.append(path)
            literals.append(following)
    return replace(template, literals=tuple(literals), paths=tuple(paths)) if paths else template


def _role_of(recipe: Recipe, key: str) -> Role:
    if key in recipe.blob_templates:
        return "blob"
    if key == "prompt" or key.endswith(".tokens.prompt"):
        return "prompt"
    return "kept text" if key.startswith("keep.") and recipe.keep[key.split(".")[1]].may_be_blank else "text"


def chat_columns(recipe: Recipe, name: str) -> dict[str, list[str]]:
    """Those of the source's own chat, under "text", and of each kept one."""
    own = recipe.sources[name].message_columns
    return ({"text": own} if own else {}) | recipe.kept_chats


def used_paths(recipe: Recipe, name: str, true_names: Collection[str] = ()) -> dict[str, str]:
    """Every column path that a source uses, with the first setting that uses it."""
    source = recipe.sources[name]
    used = {column_name(setting): f"sources.{name}.messages" for setting in source.message_columns}
    for key, columns in recipe.kept_chats.items():
        used = {column_name(setting): f"{key}.tokens.messages" for setting in columns} | used
    for key, setting in {"tools": source.tools, "system": source.system}.items():
        if setting:
            used[column_name(setting)] = f"sources.{name}.{key}"
    for template in parse_templates(recipe, name, true_names).values():
        for path in template.paths:
            used.setdefault(path, template.setting)
    return used


def reader_paths(recipe: Recipe, name: str, true_names: Collection[str] = ()) -> list[str] | None:
    """Those to ask a format's reader for, or None for all, as a map function gets.

    The reader of tars knows which members are copied, and parses one only if it is asked for it too.
    """
    source = recipe.sources[name]
    if source.map:
        return None
    if source.shards:
        parsed = {
            key: each
            for key, each in recipe.keep.items()
            if not each.copies_members or not _is_whole_column(each.template)
        }
        recipe = recipe.model_copy(update={"keep": parsed})
    return list(used_paths(recipe, name, true_names))


def _is_whole_column(template: str) -> bool:
    """Whether it is one whole column, as {txt} is, and {json.path} is not."""
    return bool(re.fullmatch(r"\{[^{}.]*\}", template))


def optional_paths(templates: Collection[Template]) -> set[str]:
    """Those that every template which uses them allows to be blank."""
    required = {path for template in templates for path in template.paths if path not in template.optional}
    return {path for template in templates for path in template.optional} - required


def column_name(setting: str) -> str:
    """`messages`, `tools` and `system` name a column, which is easily written like a template."""
    return setting.removeprefix("{").removesuffix("}")
